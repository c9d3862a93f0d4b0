// Package cli is the kosa8 command. It turns arguments into calls on the daemon's client, and their results into
// text or JSON; it holds no sandbox logic. Its locks are leaves.
package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/internal/api/wire"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/termtext"
	"github.com/kosa8-vmm/kosa8/internal/frontend/cluster"
)

// Streams are a command's standard streams. One that is an *os.File may be a terminal.
type Streams struct {
	Stdin          io.Reader
	Stdout, Stderr io.Writer
}

// An app is one run of the command line. Every command embeds it.
type app struct {
	Streams
	json    bool
	signals *signals

	args        []string
	ownsProcess bool             // so a daemon may confine it
	explorer    cluster.Explorer // only kosa8-cluster has one
}

// Main is Run for the kosa8 program, with the process's own arguments and streams.
func Main() int { return MainWith(nil) }

// MainWith is Main for a program that can explore on a cluster.
func MainWith(explorer cluster.Explorer) int {
	streams := Streams{Stdin: os.Stdin, Stdout: os.Stdout, Stderr: os.Stderr}
	return (&app{Streams: streams, ownsProcess: true, explorer: explorer}).execute(context.Background(), os.Args[1:])
}

// Run runs the command that args name, and returns its exit status. It handles the process's signals meanwhile.
func Run(ctx context.Context, args []string, streams Streams) int {
	return (&app{Streams: streams}).execute(ctx, args)
}

func (a *app) execute(ctx context.Context, args []string) int {
	a.args = args
	root := a.root()
	if err := handOver(root, args); err != nil {
		return a.conclude(ctx, root, args, err)
	}
	ctx, a.signals = watchSignals(ctx)
	defer a.signals.stop()
	root.SetArgs(append([]string{}, args...)) // given nil, cobra would read os.Args
	cmd, err := root.ExecuteContextC(ctx)
	return a.conclude(ctx, cmd, args, err)
}

func (a *app) root() *cobra.Command {
	root := group("kosa8", "Linux microVMs that fork")
	root.Long = `kosa8 runs Linux microVMs that fork. Set a sandbox up once, copy it with its memory,
processes and disk, try one approach in each copy, and keep the winner.

State lives under KOSA8_HOME (default ~/.kosa8). The first command that needs the
daemon starts it. KOSA8_HOST and KOSA8_TOKEN name a daemon elsewhere.

The exit status is 0, 1 for a failure, or 2 for wrong usage.`
	root.Example = `  kosa8 sandbox create web --image node:22 --copy .
  kosa8 sandbox exec web npm install
  kosa8 explore web --variant "npm test" --variant "npm test -- --babel"`
	root.SilenceErrors, root.SilenceUsage, root.DisableAutoGenTag = true, true, true
	root.SetIn(a.Stdin)
	root.SetOut(a.Stdout)
	root.SetErr(a.Stderr)
	root.PersistentFlags().BoolVar(&a.json, "json", false, "print the result, or the failure, as JSON")
	showVersion := root.Flags().Bool("version", false, "print the version")
	needsCommand := root.RunE
	root.RunE = func(cmd *cobra.Command, args []string) error {
		if *showVersion {
			return a.printVersion(cmd.Context(), args)
		}
		return needsCommand(cmd, args)
	}

	section(root, "Sandboxes:",
		a.sandboxCommand(), a.forkCommand(), a.exploreCommand(), a.jobCommand(),
		a.diffCommand(), a.applyCommand(), a.syncCommand())
	section(root, "Saved state:",
		a.checkpointCommand(), a.rewindCommand(), a.snapshotCommand(), a.imageCommand(), a.pruneCommand())
	daemon := a.daemonCommand()
	section(root, "This machine:", a.secretCommand(), daemon)
	a.addHeavyCommands(root, daemon)
	root.AddCommand(command("version", "Print the version", a.printVersion), a.completionCommand(), a.packCommand())
	root.SetHelpCommand(helpCommand())
	root.SetUsageFunc(plainUsage)
	root.SetFlagErrorFunc(flagError)
	return root
}

func section(root *cobra.Command, title string, commands ...*cobra.Command) {
	root.AddGroup(&cobra.Group{ID: title, Title: title})
	for _, cmd := range commands {
		cmd.GroupID = title
	}
	root.AddCommand(commands...)
}

// remote makes a command that calls the daemon, which the client starts when a call needs it.
func (a *app) remote(use, short string, run func(context.Context, *client.Client, []string) error) *cobra.Command {
	return command(use, short, func(ctx context.Context, args []string) error {
		c, err := client.New(client.Options{Notice: func(text string) { a.warn(text) }})
		if err != nil {
			return err
		}
		return run(ctx, c, args)
	})
}

// onSandbox makes a command whose first argument names a sandbox. Run gets the arguments after that.
func (a *app) onSandbox(use, short string, run func(context.Context, *client.Sandbox, []string) error) *cobra.Command {
	return completing(a.remote(use, short, func(ctx context.Context, c *client.Client, args []string) error {
		return run(ctx, c.Sandbox(args[0]), args[1:])
	}), sandboxNames)
}

const (
	statusFailure    = 1
	statusUsage      = 2
	statusExecFailed = 125 // kosa8's own failure, where other statuses belong to a guest command
	statusSignalled  = 128 // plus the signal
)

// exitStatus ends a command that has already said all it has to say.
type exitStatus int

func (s exitStatus) Error() string { return "exit status " + strconv.Itoa(int(s)) }

// conclude reports a command's error, and returns the exit status.
func (a *app) conclude(ctx context.Context, cmd *cobra.Command, args []string, err error) int {
	if status, reported := errors.AsType[exitStatus](err); reported || err == nil {
		return int(status)
	}
	status := statusFailure
	_, wrongUsage := errors.AsType[usageError](err)
	switch signal, interrupted := errors.AsType[interruption](context.Cause(ctx)); {
	case interrupted && fault.CodeOf(err) == fault.Canceled:
		status, err, wrongUsage = statusSignalled+int(signal), fault.New(fault.Canceled, "%w", signal), false
	case wrongUsage:
		status, a.json = statusUsage, asksForJSON(cmd, args)
	case runsGuestCommand(cmd):
		status = statusExecFailed
	}

	if a.json && a.printJSON(wire.Fail(err)) == nil {
		return status
	}
	fmt.Fprintln(a.Stderr, "kosa8:", termtext.Block(err.Error()))
	if wrongUsage {
		fmt.Fprintln(a.Stderr, usageHint(cmd))
	}
	return status
}
