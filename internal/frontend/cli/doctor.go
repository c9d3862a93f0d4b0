//go:build !thin

package cli

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/internal/api/wire"
	"github.com/kosa8-vmm/kosa8/internal/base/atomicfile"
	"github.com/kosa8-vmm/kosa8/internal/base/termtext"
	"github.com/kosa8-vmm/kosa8/internal/frontend/doctor"
	"github.com/kosa8-vmm/kosa8/sandbox"
)

type doctorCommand struct {
	*app
	selfTest bool
	reportTo string
	report   struct {
		OK     bool           `json:"ok"`
		Checks []doctor.Check `json:"checks"`
		Error  *wire.Cause    `json:"error,omitempty"` // of the first check that failed
	}
}

func (a *app) doctorCommand() *cobra.Command {
	c := &doctorCommand{app: a}
	cmd := a.remote("doctor", "Check that sandboxes can run here, and say what to do if not", c.run)
	cmd.Long = `Check the hypervisor, the guest bundle, the kernel's settings, disk space and the daemon,
and say what to do about each problem. The exit status is 1 if sandboxes cannot run.

Without --self-test or --report it changes nothing, and starts no daemon.`
	cmd.Flags().BoolVar(&c.selfTest, "self-test", false,
		"also boot a guest, fork it, check the copies' isolation, and print timings")
	valueFlag(cmd.Flags(), &c.reportTo, "report", "",
		"run the self-test with more timings, and write all findings to `FILE`, as JSON", parseText)
	return cmd
}

func (c *doctorCommand) run(ctx context.Context, daemon *client.Client, _ []string) error {
	home, err := sandbox.DefaultHome()
	if err != nil {
		return err
	}
	var file *atomicfile.File
	if c.reportTo != "" {
		if file, err = atomicfile.Create(c.reportTo); err != nil {
			return fmt.Errorf("--report: %w", fileError(err))
		}
		defer file.Close()
		c.selfTest = true
	}
	for _, check := range doctor.Examine(ctx, daemon, home, os.Getenv("KOSA8_HOST") != "") {
		c.add(check)
	}
	if c.selfTest && c.report.Error != nil {
		c.notice("the self-test was not run, since a check failed")
	} else if c.selfTest {
		doctor.SelfTest(ctx, daemon, file != nil, c.add)
	}
	if ctx.Err() != nil {
		return ctx.Err()
	}
	if file != nil {
		status, _ := daemon.Status(ctx) // a check has said why not
		out := json.NewEncoder(file)
		out.SetIndent("", "  ")
		if err := cmp.Or(out.Encode(doctor.NewReport(c.report.Checks, status.Lab)), file.Commit()); err != nil {
			return fmt.Errorf("--report: %w", fileError(err))
		}
	}
	c.report.OK = c.report.Error == nil
	if err := c.print(c.report, ""); err != nil || c.report.OK {
		return err
	}
	return exitStatus(statusFailure)
}

// add shows each check as it comes, since the self-test takes a while.
func (c *doctorCommand) add(check doctor.Check) {
	c.report.Checks = append(c.report.Checks, check)
	if check.Err != nil && c.report.Error == nil {
		c.report.Error = new(wire.Fail(check.Err).Error)
	}
	if c.json {
		return
	}
	detail, more, _ := strings.Cut(check.Detail, "\n")
	if check.DurationMS > 0 {
		detail = fmt.Sprintf("%.0fms: %s", check.DurationMS, detail)
	}
	fmt.Fprintf(c.Stdout, "%-7s  %-12s  %s\n%s", check.Status, check.Name, termtext.Line(detail), indent(more))
}
