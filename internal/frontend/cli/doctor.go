//go:build !thin

package cli

import (
	"context"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/internal/api/wire"
	"github.com/kosa8-vmm/kosa8/internal/base/termtext"
	"github.com/kosa8-vmm/kosa8/internal/frontend/doctor"
	"github.com/kosa8-vmm/kosa8/sandbox"
)

type doctorCommand struct {
	*app
	selfTest bool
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

Without --self-test it changes nothing, and starts no daemon.`
	cmd.Flags().BoolVar(&c.selfTest, "self-test", false,
		"also boot a guest, fork it, check the copies' isolation, and print timings")
	return cmd
}

func (c *doctorCommand) run(ctx context.Context, daemon *client.Client, _ []string) error {
	home, err := sandbox.DefaultHome()
	if err != nil {
		return err
	}
	for _, check := range doctor.Examine(ctx, daemon, home, os.Getenv("KOSA8_HOST") != "") {
		c.add(check)
	}
	if c.selfTest && c.report.Error != nil {
		c.notice("the self-test was not run, since a check failed")
	} else if c.selfTest {
		doctor.SelfTest(ctx, daemon, c.add)
	}
	if ctx.Err() != nil {
		return ctx.Err()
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
