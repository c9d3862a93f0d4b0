package sandbox

import (
	"cmp"
	"context"
	"errors"
	"io"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/guest"
)

const (
	timeoutStatus = 124
	// timeoutSlack is how long after a command's timeout the host stops relying on the guest to enforce it.
	timeoutSlack = 30 * time.Second
	// longestTimeout stands in for any longer one, so that sums of timeouts cannot overflow.
	longestTimeout = 1000 * time.Hour

	linuxSIGKILL = 9
	maxSignal    = 64
)

// Command is a program to run in a sandbox.
type Command struct {
	Args []string `json:"args"`
	Env  []string `json:"env,omitempty"`  // KEY=VALUE, added to the image's and the sandbox's
	Dir  string   `json:"dir,omitempty"`  // default /workspace, or the image's WorkingDir if nothing was copied there
	User string   `json:"user,omitempty"` // NAME or UID, with an optional :GROUP; default the image's

	// Container is the id of the container to run in. The default is the main one.
	Container string `json:"container,omitempty"`
	// Image runs the command in a new container instead, as docker run does: Args follow the image's Entrypoint,
	// and default to its Cmd. The container is removed afterwards, unless Detach is set.
	Image    string          `json:"image,omitempty"`
	Registry RegistryOptions `json:"registry,omitzero"`
	// Detach returns once the command has started. With Image its output goes to Logs; otherwise it is dropped.
	Detach bool `json:"detach,omitempty"`

	Terminal *TerminalSize `json:"terminal,omitempty"` // run on a terminal, with all output on Stdout
	Timeout  time.Duration `json:"-"`                  // kill the process tree after this long; 0 is never
	Stdin    io.Reader     `json:"-"`                  // nil is empty
	Stdout   io.Writer     `json:"-"`                  // nil discards
	Stderr   io.Writer     `json:"-"`
}

// TerminalSize is in characters.
type TerminalSize struct {
	Rows uint16 `json:"rows"`
	Cols uint16 `json:"cols"`
}

// Exit says how a command ended.
type Exit struct {
	// Code is the command's status, or as in a shell 124 (timed out), 126 or 127 (not started) or 128 plus a signal.
	Code       int     `json:"exit_code"`
	TimedOut   bool    `json:"timed_out"`
	Error      string  `json:"error,omitempty"` // why it could not start; also written to Stderr
	ID         string  `json:"id,omitempty"`    // of a detached container
	DurationMS float64 `json:"duration_ms"`
}

// Shell returns the command sh -c script.
func Shell(script string) Command { return Command{Args: []string{"sh", "-c", script}} }

func (c Command) check() error {
	switch {
	case len(c.Args) == 0 && c.Image == "":
		return fault.New(fault.Invalid, "no command was given")
	case c.Image != "" && c.Container != "":
		return fault.New(fault.Invalid, "a command runs either in a given container or in a new one from an image, not both")
	case c.Image != "" && c.Detach && (c.Timeout != 0 || c.Terminal != nil):
		return fault.New(fault.Invalid, "a detached container can have neither a timeout nor a terminal")
	case strings.ContainsRune(strings.Join(c.Args, "")+c.Dir+c.User, 0):
		return fault.New(fault.Invalid, "a command cannot contain NUL")
	}
	return cmp.Or(checkEnv(c.Env), checkDuration("timeout", c.Timeout))
}

// Exec runs a command to its end. A command that fails is not an error: see Exit. Ending ctx kills its process
// tree. If the sandbox is forked meanwhile, the command also goes on in each child, where its output is dropped.
func (s *Sandbox) Exec(ctx context.Context, command Command) (Exit, error) {
	process, err := s.Spawn(ctx, command)
	if err != nil {
		return Exit{}, err
	}
	return process.Wait()
}

// A Process is a command that has been started.
type Process struct {
	guest *guest.Process // nil for a detached container
	wait  func() (Exit, error)
}

// Spawn starts a command, which ctx governs to its end. Wait must be called, since it copies the output.
func (s *Sandbox) Spawn(ctx context.Context, command Command) (*Process, error) {
	if err := command.check(); err != nil {
		return nil, err
	}
	inst, err := s.running(ctx)
	if err != nil {
		return nil, err
	}
	if command.Image != "" {
		return s.spawnContainer(ctx, command)
	}
	if command.Container == "" || command.Container == guest.MainContainer {
		// The main container comes from a template, which knows nothing of this sandbox.
		r := s.record()
		command.Env, command.Dir = slices.Concat(r.Env, command.Env), cmp.Or(command.Dir, r.Dir)
	}
	return inst.spawn(ctx, command, func() {})
}

// spawn calls cleanUp when the command has ended, or could not start.
func (i *instance) spawn(ctx context.Context, c Command, cleanUp func()) (*Process, error) {
	request := guest.Command{
		Container: c.Container, Args: c.Args, Env: c.Env, User: c.User, Dir: c.Dir, Detach: c.Detach,
		Timeout: min(c.Timeout, longestTimeout), Stdin: c.Stdin, Stdout: c.Stdout, Stderr: c.Stderr,
	}
	if c.Terminal != nil {
		request.Terminal = &guest.WindowSize{Rows: c.Terminal.Rows, Columns: c.Terminal.Cols}
	}
	ctx, leave := join(ctx, i.ctx)
	disarm := func() {}
	if c.Timeout > 0 {
		ctx, disarm = context.WithTimeoutCause(ctx, request.Timeout+timeoutSlack, errSilent)
	}
	finish := func() { disarm(); leave(); cleanUp() }
	start := time.Now()
	process, err := i.agent.Start(ctx, request)
	if err != nil {
		defer finish()
		return nil, i.explain(ctx, err)
	}
	return &Process{process, sync.OnceValues(func() (Exit, error) {
		defer finish()
		result, err := process.Wait()
		if err = i.explain(ctx, err); c.Timeout > 0 && errors.Is(err, errSilent) {
			return Exit{Code: timeoutStatus, TimedOut: true, DurationMS: milliseconds(time.Since(start))}, nil
		}
		if err != nil {
			return Exit{}, err
		}
		// The guest's figure leaves out the transport, but is believed only as far as it is possible.
		duration := max(min(result.Duration, time.Since(start)), 0)
		return Exit{Code: result.ExitCode, TimedOut: result.TimedOut, Error: result.StartError, DurationMS: milliseconds(duration)}, nil
	})}, nil
}

// Wait copies the command's output until it ends. It may be called more than once.
func (p *Process) Wait() (Exit, error) { return p.wait() }

var errDetached = fault.New(fault.WrongState, "the container is detached; signal it by its id")

// Signal sends a signal, in Linux's numbering, to the command and all its descendants.
func (p *Process) Signal(signal int) error {
	if err := checkSignal(signal); err != nil {
		return err
	}
	if p.guest == nil {
		return errDetached
	}
	return p.guest.Signal(syscall.Signal(signal))
}

// Resize changes the size of the command's terminal.
func (p *Process) Resize(size TerminalSize) error {
	if p.guest == nil {
		return errDetached
	}
	return p.guest.Resize(guest.WindowSize{Rows: size.Rows, Columns: size.Cols})
}

func checkSignal(signal int) error {
	if signal < 1 || signal > maxSignal {
		return fault.New(fault.Invalid, "%d is not a signal; signals go from 1 to %d", signal, maxSignal)
	}
	return nil
}
