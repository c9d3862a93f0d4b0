package sandbox

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/guest"
)

const (
	timeoutStatus = 124
	// timeoutSlack is how long after a command's timeout the host stops relying on the guest to enforce it.
	timeoutSlack = 30 * time.Second

	linuxSIGKILL = 9
)

// Shell returns the command sh -c script.
func Shell(script string) Command { return types.Shell(script) }

func (s *sandbox) Exec(ctx context.Context, command Command) (Exit, error) {
	process, err := s.Spawn(ctx, command)
	if err != nil {
		return Exit{}, err
	}
	return process.Wait()
}

// A process implements Process.
type process struct {
	guest *guest.Process // nil for a detached container
	wait  func() (Exit, error)
}

func (s *sandbox) Spawn(ctx context.Context, command Command) (*Process, error) {
	if err := types.CheckCommand(command); err != nil {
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
		Timeout: min(c.Timeout, types.LongestTimeout), Stdin: c.Stdin, Stdout: c.Stdout, Stderr: c.Stderr,
	}
	if c.Terminal != nil {
		request.Terminal = &guest.WindowSize{Rows: c.Terminal.Rows, Columns: c.Terminal.Cols}
	}
	ctx, leave := join(ctx, i.ctx)
	stopTimer := func() {}
	if c.Timeout > 0 {
		ctx, stopTimer = context.WithTimeoutCause(ctx, request.Timeout+timeoutSlack, types.ErrNoAnswer)
	}
	finish := func() { stopTimer(); leave(); cleanUp() }
	start := time.Now()
	started, err := i.agent.Start(ctx, request)
	if err != nil {
		defer finish()
		return nil, i.explain(ctx, err)
	}
	return types.NewProcess(&process{started, sync.OnceValues(func() (Exit, error) {
		defer finish()
		result, err := started.Wait()
		if err = i.explain(ctx, err); c.Timeout > 0 && errors.Is(err, types.ErrNoAnswer) {
			return Exit{Code: timeoutStatus, TimedOut: true, DurationMS: types.Milliseconds(time.Since(start))}, nil
		}
		if err != nil {
			return Exit{}, err
		}
		// The guest's figure leaves out the transport, but is believed only as far as it is possible.
		duration := max(min(result.Duration, time.Since(start)), 0)
		return Exit{Code: result.ExitCode, TimedOut: result.TimedOut, Error: result.StartError, DurationMS: types.Milliseconds(duration)}, nil
	})}), nil
}

func (p *process) Wait() (Exit, error) { return p.wait() }

var errDetached = fault.New(fault.WrongState, "the container is detached; signal it by its id")

func (p *process) Signal(signal int) error {
	if err := types.CheckSignal(signal); err != nil {
		return err
	}
	if p.guest == nil {
		return errDetached
	}
	return p.guest.Signal(syscall.Signal(signal))
}

func (p *process) Resize(size TerminalSize) error {
	if p.guest == nil {
		return errDetached
	}
	return p.guest.Resize(guest.WindowSize{Rows: size.Rows, Columns: size.Cols})
}
