package cli

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/termtext"
)

func (a *app) jobCommand() *cobra.Command {
	remove := a.removal("rm ID...", "Delete what is kept of jobs that have ended", (*client.Client).RemoveJob)
	onBranch := func(use, short string, run func(context.Context, *client.Client, []string) error) *cobra.Command {
		return completing(a.remote(use, short, run), jobIDs, branchNames)
	}
	cmd := group("job", "Follow, cancel and look up explores and detached commands",
		a.listJobsCommand(), a.jobLogsCommand(),
		a.jobResultCommand("wait ID", "Wait for a job, and print and exit as it would have if attached", true),
		a.jobResultCommand("result ID", "Print the result of a job that has ended", false),
		onBranch("diff ID [BRANCH]", "Print a branch's changes as a patch", a.jobDiff),
		onBranch("cancel ID [BRANCH]", "Kill a job or one branch, and keep the output and patches", a.cancelJob),
		onBranch("keep ID [BRANCH]", "Have a running explore keep a branch, whoever wins", a.keepBranch),
		completing(remove, jobIDs))
	cmd.Long = `Every explore and every 'sandbox exec -d' is a job. The start of its ID will do, and
BRANCH is a name, a label or an index from 1.`
	return cmd
}

func (a *app) listJobsCommand() *cobra.Command {
	var quiet bool
	cmd := a.remote("ls", "List jobs, oldest first", func(ctx context.Context, c *client.Client, _ []string) error {
		jobs, err := c.Jobs(ctx)
		if err != nil {
			return err
		}
		if quiet {
			return a.print(list(jobs), lines("%s", mapped(jobs, func(j client.Job) string { return j.ID })))
		}
		rows := table{{"ID", "KIND", "SANDBOX", "STATE", "CREATED", "TIME", "DETAIL"}}
		for _, j := range jobs {
			state := j.State
			if j.Exit != nil {
				state = fmt.Sprintf("%s (%d)", state, j.Exit.Code)
			}
			rows.add(
				j.ID,
				j.Kind,
				j.Sandbox,
				state,
				age(j.Created),
				roughly(cmp.Or(j.Finished, time.Now()).Sub(j.Created)),
				termtext.Cell(cmp.Or(j.Command, tally(j.Branches)), maxCellWidth),
			)
		}
		return a.print(list(jobs), rows.String())
	})
	cmd.Flags().BoolVarP(&quiet, "quiet", "q", false, "print only the ids")
	return cmd
}

// tally counts branches by how they stand, as in "2 running, 1 ok".
func tally(branches []client.JobBranch) string {
	var words []string
	counts := map[string]int{}
	for _, b := range branches {
		word := cmp.Or(b.Verdict, b.State)
		if counts[word]++; counts[word] == 1 {
			words = append(words, word)
		}
	}
	return strings.Join(mapped(words, func(word string) string { return fmt.Sprint(counts[word], " ", word) }), ", ")
}

func (a *app) jobResultCommand(use, short string, wait bool) *cobra.Command {
	var logDir string
	cmd := a.remote(use, short, func(ctx context.Context, c *client.Client, args []string) error {
		get := c.Job
		if wait {
			get = c.WaitJob
		}
		job, err := get(ctx, args[0])
		switch {
		case err != nil:
			return err
		case job.State == types.JobRunning:
			return fault.New(fault.WrongState, "job %s is still running; 'kosa8 job wait %[1]s' waits for it", job.ID)
		case logDir != "":
			if err := saveLogs(ctx, c, job, logDir); err != nil {
				return fmt.Errorf("--log-dir: %w", err)
			}
		}
		status, err := a.showJob(ctx, c, job)
		if err == nil && wait {
			return status
		}
		return err
	})
	valueFlag(cmd.Flags(), &logDir, "log-dir", "", "write every branch's output and patch to `DIR`", parseText)
	return completing(cmd, jobIDs)
}

// showJob prints a job that has ended, and returns the status that it would have had if attached.
func (a *app) showJob(ctx context.Context, c *client.Client, job client.Job) (exitStatus, error) {
	switch {
	case job.Exit != nil:
		stdout, stderr, output := a.guestOutput()
		if err := c.JobLogs(ctx, job.ID, client.JobLogOptions{Stdout: stdout, Stderr: stderr}); err != nil {
			return 0, err
		}
		if job.Exit.TimedOut && !a.json {
			a.notice("kosa8: the command timed out")
		}
		return a.showExit(*job.Exit, output(), "")
	case job.Result == nil && job.State == types.JobCanceled:
		return 0, fault.New(fault.Canceled, "job %s was canceled; 'kosa8 job logs %[1]s' has its output", job.ID)
	case job.Result == nil:
		return 0, fault.New(fault.Unavailable, "job %s has no result: %s", job.ID, job.Error)
	}
	if !a.json {
		a.showFork(len(job.Branches), job.Result.ForkMS)
	}
	status, err := a.showResult(job.Result, job.Promote)
	if job.State != types.JobDone {
		a.notice("kosa8: job %s was %s", job.ID, strings.TrimSuffix(job.State+": "+job.Error, ": "))
		status = statusFailure
	}
	return status, err
}

func branchArg(args []string) string { return strings.Join(args[1:], "") }

func (a *app) jobDiff(ctx context.Context, c *client.Client, args []string) error {
	if _, onTerminal := terminalOf(a.Stdout); !onTerminal && !a.json {
		return c.JobPatch(ctx, args[0], branchArg(args), a.Stdout)
	}
	var patch boundedText
	if err := c.JobPatch(ctx, args[0], branchArg(args), &patch); err != nil {
		return err
	}
	if err := a.checkPatchText(patch.text.String()); err != nil {
		return err
	}
	return a.print(map[string]string{"patch": patch.text.String()}, termtext.Block(patch.text.String()))
}

func (a *app) cancelJob(ctx context.Context, c *client.Client, args []string) error {
	if len(args) > 1 && args[1] == "" { // an unset variable must not cancel them all
		return usagef("BRANCH is empty")
	}
	job, err := c.CancelJob(ctx, args[0], branchArg(args))
	if err != nil {
		return err
	}
	name, state := job.ID, job.State
	if branch, err := job.Branch(branchArg(args)); err == nil && len(args) > 1 {
		name, state = branch.Name, branch.Verdict
	}
	if state != types.JobCanceled {
		return a.print(job, line("%s had already ended: %s", name, state))
	}
	return a.print(job, line("canceled %s", name))
}

func (a *app) keepBranch(ctx context.Context, c *client.Client, args []string) error {
	job, err := c.KeepBranch(ctx, args[0], branchArg(args))
	if err != nil {
		return err
	}
	branch, err := job.Branch(branchArg(args))
	return cmp.Or(err, a.print(job, line("%s will be kept", branch.Name)))
}

func jobIDs(ctx context.Context, c *client.Client, _ []string) []string {
	jobs, _ := c.Jobs(ctx)
	return mapped(jobs, func(job client.Job) string { return job.ID })
}

func branchNames(ctx context.Context, c *client.Client, args []string) []string {
	job, _ := c.Job(ctx, args[0])
	return mapped(job.Branches, func(b client.JobBranch) string { return b.Name })
}
