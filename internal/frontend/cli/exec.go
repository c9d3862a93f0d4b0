package cli

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"syscall"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"
	"golang.org/x/term"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/internal/base/termtext"
)

const (
	guestCommandMark = "guest-command"
	maxCaptured      = 4 << 20

	guestCommandHelp = `Flags go before NAME; those after CMD are the command's own. No shell is involved, so
use sh -c for pipes and variables.

The exit status is the command's. It is 124 for a timeout, 125 if kosa8 itself failed,
126 if the command could not be run, and 127 if it was not found.`
)

// An execCommand is sandbox exec or sandbox run.
type execCommand struct {
	*app
	command          client.Command
	env              environment
	interactive, tty bool
	newContainer     bool
}

func (a *app) execCommand() *cobra.Command {
	c := &execCommand{app: a}
	cmd := c.define("exec [flags] NAME [--] CMD [ARG...]", "Run a command in a sandbox")
	cmd.Long = `Run a command in a sandbox's main container. What it installs or leaves running stays,
and is part of every later fork.` + "\n\n" + guestCommandHelp
	cmd.Example = `  kosa8 sandbox exec web npm install
  kosa8 sandbox exec -d web npm run dev
  kosa8 sandbox exec -it web sh`
	cmd.Flags().BoolVarP(&c.command.Detach, "detach", "d", false,
		"return once the command has started; 'kosa8 job' then has its output and exit")
	valueFlag(cmd.Flags(), &c.command.Container, "container", "",
		"run in container `ID` instead of the main one", parseText)
	return cmd
}

func (a *app) runCommand() *cobra.Command {
	c := &execCommand{app: a, newContainer: true}
	cmd := c.define("run [flags] NAME [--] [CMD [ARG...]]", "Run another container in a sandbox")
	cmd.Long = `Run another container in a sandbox, from the image that --image names. It shares /workspace
and localhost with the others. CMD follows the image's Entrypoint, and defaults to its Cmd.` + "\n\n" + guestCommandHelp
	cmd.Example = `  kosa8 sandbox run -d --image redis:7 web
  kosa8 sandbox run --image python:3.13 web python -m unittest`
	cmd.Flags().BoolVarP(&c.command.Detach, "detach", "d", false, "print the container's id, and leave it running")
	valueFlag(cmd.Flags(), &c.command.Image, "image", "",
		"make the container from `REF` (required): "+imageForms, parseText)
	completeFlag(cmd, "image", completeWith(imageNames))
	return cmd
}

func (c *execCommand) define(use, short string) *cobra.Command {
	cmd := c.onSandbox(use, short, c.run)
	cmd.Annotations = map[string]string{guestCommandMark: "yes"}
	cmd.Args = c.takeCommand
	flags := cmd.Flags()
	flags.SetInterspersed(false)
	flags.BoolVarP(&c.interactive, "interactive", "i", false, "pass standard input on")
	flags.BoolVarP(&c.tty, "tty", "t", false, "run the command on a terminal")
	c.env.register(flags, "for the command")
	valueFlag(flags, &c.command.Dir, "workdir", "w", "start in `DIR` (default /workspace, or the image's)", parseText)
	valueFlag(flags, &c.command.User, "user", "u", "run as `USER`: a name or uid, with an optional :GROUP", parseText)
	valueFlag(flags, &c.command.Timeout, "timeout", "",
		"kill the command and its descendants after `DURATION`", parseDuration)
	return cmd
}

func runsGuestCommand(cmd *cobra.Command) bool { return cmd.Annotations[guestCommandMark] != "" }

// takeCommand finds the guest's command among the words that follow NAME.
func (c *execCommand) takeCommand(cmd *cobra.Command, args []string) error {
	if len(args) == 0 {
		return checkArgs(cmd, args)
	}
	words := args[1:]
	if len(words) > 0 && strings.HasPrefix(words[0], "-") {
		// No program has been named yet, so flags that "--" closes can only be ours.
		end := slices.Index(words, "--")
		if end < 0 {
			return usagef("%q is not a command; put kosa8's flags before NAME", words[0])
		}
		if err := cmd.Flags().Parse(words[:end]); err != nil {
			return usagef("%w", err)
		}
		if stray := cmd.Flags().Args(); len(stray) > 0 {
			return usagef("unexpected argument %q before --; put kosa8's flags before NAME", stray[0])
		}
		words = words[end+1:]
	}
	c.command.Args = words
	switch {
	case c.newContainer && c.command.Image == "":
		return usagef("missing --image; to run a command in the main container, use 'kosa8 sandbox exec'")
	case !c.newContainer && len(words) == 0:
		return usagef("missing CMD")
	case c.command.Detach && (c.interactive || c.tty):
		return usagef("-d cannot be used with -i or -t")
	case c.json && c.tty:
		return usagef("--json cannot be used with -t")
	}
	return nil
}

func (c *execCommand) run(ctx context.Context, s *client.Sandbox, _ []string) (err error) {
	if c.command.Env, err = c.env.resolve(); err != nil {
		return err
	}
	stdout, stderr, output := c.guestOutput()
	c.command.Stdout, c.command.Stderr = stdout, stderr
	if c.interactive {
		c.command.Stdin = c.Stdin
	}
	if c.tty {
		c.command.Terminal = new(c.terminalSize())
	}
	bars := c.transfers()
	c.command.Registry = bars.registry()
	process, err := s.Spawn(ctx, c.command)
	bars.close()
	if err != nil {
		return err
	}
	exit, err := c.attend(process)
	if err != nil {
		return err
	}

	text := ""
	if exit.ID != "" {
		text = line("%s", exit.ID)
	}
	if _, isTerminal := terminalOf(c.Stderr); isTerminal && exit.Job != "" && !c.json {
		c.notice("job %s", exit.Job) // a script may expect no output, and has --json
	}
	if exit.TimedOut && !c.json {
		c.notice("kosa8: the command timed out after %s", c.command.Timeout)
	}
	status, err := c.showExit(exit, output(), text)
	return cmp.Or(err, error(status))
}

// showExit prints how a command ended, and returns the status to exit with.
func (a *app) showExit(exit client.Exit, output captured, text string) (exitStatus, error) {
	if a.warn(exit.Warning); exit.Code != 0 {
		a.warn(exit.Refused)
	}
	err := a.print(struct {
		client.Exit
		captured
	}{exit, output}, text)
	if exit.Code < 0 || exit.Code > 255 { // the host would keep only the low byte, which may be 0
		return 255, err
	}
	return exitStatus(exit.Code), err
}

type captured struct {
	Stdout    string `json:"stdout"`
	Stderr    string `json:"stderr"`
	Truncated bool   `json:"truncated"`
}

// guestOutput returns where a guest's streams go: to ours untouched, or with --json into the result.
func (a *app) guestOutput() (stdout, stderr io.Writer, result func() captured) {
	if !a.json {
		return a.Stdout, a.Stderr, func() captured { return captured{} }
	}
	out, errs := termtext.NewTail(maxCaptured), termtext.NewTail(maxCaptured)
	return out, errs, func() captured {
		return captured{out.String(), errs.String(), out.Truncated() || errs.Truncated()}
	}
}

// maxInterrupts is how many SIGINTs and SIGTERMs a guest command may survive before the next one kills it.
const maxInterrupts = 2

// attend lends our terminal and signals to a guest command until it ends.
func (c *execCommand) attend(process *client.Process) (client.Exit, error) {
	if c.command.Detach {
		return process.Wait()
	}
	extra := []os.Signal{syscall.SIGQUIT, syscall.SIGUSR1, syscall.SIGUSR2}
	if c.tty {
		// With SIGPIPE caught, a closed pipe is an error, and the terminal is restored on the way out.
		extra = append(extra, syscall.SIGWINCH, syscall.SIGPIPE)
	}
	defer c.relaySignals(process, extra)()
	if fd, isTerminal := terminalOf(c.Stdin); isTerminal && c.tty && c.interactive {
		before, err := term.MakeRaw(fd)
		if err != nil {
			return client.Exit{}, fmt.Errorf("put the terminal in raw mode: %w", err)
		}
		defer func() { _ = term.Restore(fd, before) }() // fails only if the terminal is gone
	}
	return process.Wait()
}

func (c *execCommand) relaySignals(process *client.Process, extra []os.Signal) (stop func()) {
	queue, done := make(chan syscall.Signal, 16), make(chan struct{})
	if c.tty {
		queue <- syscall.SIGWINCH // the size may have changed while the command was starting
	}
	interrupts := 0
	c.signals.divert(func(signal syscall.Signal) bool {
		if signal == syscall.SIGINT || signal == syscall.SIGTERM {
			if interrupts++; interrupts > maxInterrupts {
				return false
			}
		}
		select {
		case queue <- signal:
		default: // signals merge when they come faster than they are taken
		}
		return true
	}, extra...)

	go func() {
		for {
			// These calls fail only once the command or the connection has ended, which Wait reports.
			select {
			case <-done:
				return
			case signal := <-queue:
				if signal == syscall.SIGWINCH {
					_ = process.Resize(c.terminalSize())
				} else if signal != syscall.SIGPIPE {
					_ = process.Signal(linuxSignal(unix.SignalName(signal)))
				}
			}
		}
	}()
	return func() { close(done) }
}

func (a *app) terminalSize() client.TerminalSize {
	for _, stream := range []any{a.Stdout, a.Stdin, a.Stderr} {
		if fd, isTerminal := terminalOf(stream); isTerminal {
			if cols, rows, err := term.GetSize(fd); err == nil && cols > 0 && rows > 0 {
				return client.TerminalSize{Rows: uint16(rows), Cols: uint16(cols)}
			}
		}
	}
	return client.TerminalSize{Rows: 24, Cols: 80}
}
