package cli

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"os"
	"sync"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/termtext"
)

// maxLogLine is where a line is broken when several branches share the output.
const maxLogLine = 16 << 10

func (a *app) jobLogsCommand() *cobra.Command {
	var follow bool
	run := func(ctx context.Context, c *client.Client, args []string) error {
		job, err := c.Job(ctx, args[0])
		if err != nil {
			return err
		}
		if len(args) == 1 && len(job.Branches) > 1 {
			return a.allLogs(ctx, c, job, follow)
		}
		stdout, stderr, output := a.guestOutput()
		options := client.JobLogOptions{Branch: branchArg(args), Follow: follow, Stdout: stdout, Stderr: stderr}
		if err := c.JobLogs(ctx, job.ID, options); err != nil {
			return err
		}
		return a.print(output(), "")
	}
	cmd := a.remote("logs ID [BRANCH]", "Print a job's output", run)
	cmd.Long = `Print the last few MiB of a command's or a branch's output, as it was written. Without
BRANCH, each line of an explore's branches has its label or name in front, and control
characters are spelt out.`
	cmd.Flags().BoolVarP(&follow, "follow", "f", false, "go on until the commands end")
	return completing(cmd, jobIDs, branchNames)
}

func (a *app) allLogs(ctx context.Context, c *client.Client, job client.Job, follow bool) error {
	type branchLog struct {
		Branch string `json:"branch"`
		Label  string `json:"label"`
		captured
	}
	logs := make([]branchLog, len(job.Branches))
	var screen sync.Mutex
	group, ctx := errgroup.WithContext(ctx)
	if group.SetLimit(1); follow {
		group.SetLimit(types.MaxChildren) // a cluster's job can have more branches than a process has descriptors
	}
	for i, b := range job.Branches {
		group.Go(func() error {
			stdout, stderr, output := a.guestOutput()
			if !a.json {
				out := &prefixed{to: stdout, screen: &screen, name: cmp.Or(b.Label, b.Name)}
				errs := &prefixed{to: stderr, screen: &screen, name: out.name}
				defer out.flush()
				defer errs.flush()
				stdout, stderr = out, errs
			}
			options := client.JobLogOptions{Branch: b.Name, Follow: follow, Stdout: stdout, Stderr: stderr}
			err := c.JobLogs(ctx, job.ID, options)
			logs[i] = branchLog{b.Name, b.Label, output()}
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return err
	}
	return a.print(logs, "")
}

// prefixed writes whole lines, each safe and with a name in front, so that no branch can speak as another.
type prefixed struct {
	to     io.Writer
	screen *sync.Mutex
	name   string
	rest   []byte
	err    error
}

func (p *prefixed) Write(data []byte) (int, error) {
	for part := range bytes.Lines(data) {
		if p.rest = append(p.rest, part...); part[len(part)-1] == '\n' || len(p.rest) > maxLogLine {
			p.flush()
		}
	}
	return len(data), p.err
}

func (p *prefixed) flush() {
	if len(p.rest) == 0 || p.err != nil {
		return
	}
	text := termtext.Line(string(bytes.ReplaceAll(bytes.TrimRight(p.rest, "\r\n"), []byte("\t"), []byte("    "))))
	p.screen.Lock()
	defer p.screen.Unlock()
	_, p.err = io.WriteString(p.to, termtext.Line(p.name)+" | "+text+"\n")
	p.rest = p.rest[:0]
}

// saveLogs writes the files that an attached explore's --log-dir would have.
func saveLogs(ctx context.Context, c *client.Client, job client.Job, dir string) error {
	logs, err := openLogDir(dir)
	if err != nil {
		return fileError(err)
	}
	defer logs.Close()
	save := func(name, branch string) error {
		stdout, outErr := createLog(logs, name, "stdout")
		stderr, errErr := createLog(logs, name, "stderr")
		err := errors.Join(outErr, errErr)
		if err == nil {
			err = c.JobLogs(ctx, job.ID, client.JobLogOptions{Branch: branch, Stdout: stdout, Stderr: stderr})
		}
		return cmp.Or(err, errors.Join(stdout.Close(), stderr.Close()))
	}
	if len(job.Branches) == 0 {
		return save(job.ID, "")
	}
	for _, b := range job.Branches {
		var patch bytes.Buffer
		err := c.JobPatch(ctx, job.ID, b.Name, &patch)
		if err == nil {
			err = logs.WriteFile(b.Name+".patch", patch.Bytes(), 0o600)
		} else if fault.CodeOf(err) == fault.NotFound {
			err = nil
		}
		if err = cmp.Or(err, save(b.Name, b.Name)); err != nil {
			return err
		}
	}
	return nil
}

func openLogDir(dir string) (*os.Root, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	return os.OpenRoot(dir)
}

func createLog(dir *os.Root, branch, stream string) (*os.File, error) {
	return dir.OpenFile(branch+"."+stream, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
}
