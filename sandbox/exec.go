package sandbox

import (
	"cmp"
	"context"
	"errors"
	"io"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/guest"
	"github.com/kosa8-vmm/kosa8/internal/storage/image"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/registry"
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
	return waitFor(s.Spawn(ctx, command))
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
	if command = s.withDefaults(command); command.Detach {
		return s.spawnDetached(ctx, inst, command)
	}
	return inst.spawn(ctx, s.Name(), command, guest.Task{}, func() {})
}

// withDefaults adds what the main container lacks: it comes from a template, which knows nothing of this sandbox.
func (s *sandbox) withDefaults(c Command) Command {
	if c.Container == "" || c.Container == guest.MainContainer {
		r := s.record()
		c.Env, c.Dir = slices.Concat(r.environment(), c.Env), cmp.Or(c.Dir, r.Dir)
	}
	return c
}

// spawn calls cleanUp when the command has ended, or could not start.
func (i *instance) spawn(ctx context.Context, name string, c Command, task guest.Task,
	cleanUp func()) (*Process, error) {
	request := guest.Command{
		Container: c.Container, Args: c.Args, Env: c.Env, User: c.User, Dir: c.Dir, Detach: c.Detach,
		Timeout: min(c.Timeout, types.LongestTimeout), Stdin: c.Stdin, Stdout: c.Stdout, Stderr: c.Stderr, Task: task,
		Main: c.Image != "",
	}
	if c.Terminal != nil {
		request.Terminal = &guest.WindowSize{Rows: c.Terminal.Rows, Columns: c.Terminal.Cols}
	}
	ctx, leave := join(ctx, i.ctx)
	if !c.Detach { // a server is mostly idle, and may be paused for any time
		context.AfterFunc(ctx, i.m.pacer.Work())
	}
	stopTimer := func() {}
	if c.Timeout > 0 && !c.Detach {
		ctx, stopTimer = context.WithTimeoutCause(ctx, request.Timeout+timeoutSlack, types.ErrNoAnswer)
	}
	finish := func() { stopTimer(); leave(); cleanUp() }
	refused, _ := i.vm.DiskRefusals(dataDisk)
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
		if task.From == nil {
			result.Duration = min(result.Duration, time.Since(start))
		}
		if result.Restarted {
			i.m.log.Warn(restartedWarning, "sandbox", name)
		}
		return Exit{
			Code:       result.ExitCode,
			TimedOut:   result.TimedOut,
			Error:      result.StartError,
			DurationMS: types.Milliseconds(result.Duration),
			Warning:    i.warning(result, refused),
			Refused:    i.refusedSince(start),
		}, nil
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

func containerOf(img image.Image, id string, slot int) guest.Container {
	c := guest.Container{ID: id, Slot: slot, Env: img.Config.Env, User: img.Config.User, StopSignal: img.StopSignal}
	if img.Config.WorkingDir != "/" {
		c.Dir = img.Config.WorkingDir
	}
	return c
}

// spawnContainer is Spawn for a command with an image.
func (s *sandbox) spawnContainer(ctx context.Context, c Command) (*Process, error) {
	var inst *instance
	err := s.m.do(ctx, func(ctx context.Context) error {
		img, err := s.m.fetch(ctx, c.Image, c.Registry)
		if err != nil {
			return err
		}
		defer img.unpin()
		if len(c.Args) == 0 {
			c.Args = img.Config.Cmd
		}
		if c.Args = slices.Concat(img.Config.Entrypoint, c.Args); len(c.Args) == 0 {
			return fault.New(fault.Invalid, "no command was given, and the image %s has none", img.shown)
		}
		inst, c.Container, err = s.startContainer(ctx, img, c)
		return err
	})
	if err != nil {
		return nil, err
	}
	if c.Detach {
		return types.NewProcess(&process{wait: func() (Exit, error) { return Exit{ID: c.Container}, nil }}), nil
	}
	return inst.spawn(ctx, s.Name(), c, guest.Task{}, func() { inst.removeContainer(c.Container) })
}

// startContainer starts a container with c's settings, which runs c's arguments if c is detached.
func (s *sandbox) startContainer(ctx context.Context, img fetched, c Command) (inst *instance, id string, err error) {
	var slot int
	err = s.transition(ctx, func(_ context.Context, current *instance) (err error) {
		inst = current
		slot, err = s.attach(inst, img.Digest)
		return err
	}, Running)
	if err != nil {
		return nil, "", err
	}
	container := containerOf(img.Image, registry.NewID(), slot)
	container.Image = img.shown
	container.Env = slices.Concat(container.Env, s.record().environment(), c.Env)
	container.User, container.Dir = cmp.Or(c.User, container.User), cmp.Or(c.Dir, container.Dir)
	if c.Detach {
		container.Args = c.Args
	}
	err = inst.ask(ctx, func(ctx context.Context) error { return inst.agent.StartContainer(ctx, container) })
	if err != nil && ctx.Err() != nil {
		go inst.removeContainer(container.ID) // the request may have got through
	}
	return inst, container.ID, err
}

// attach returns an image's slot, giving it one if need be. The record learns of it before the guest can use it,
// since the guest's disk will refer to the slot. The caller holds the state lock.
func (s *sandbox) attach(inst *instance, digest string) (int, error) {
	if slot := slices.Index(inst.slots, digest); slot >= 0 {
		return slot, nil
	}
	slots, err := withSlot(inst.slots, digest)
	if err != nil {
		return 0, err
	}
	if err := s.update(func(r *record) { r.Slots = slots }); err != nil {
		return 0, err
	}
	return len(slots) - 1, inst.setImages(slots)
}

// withSlot returns slots that have an image, and leaves the given ones as they are.
func withSlot(slots []string, digest string) ([]string, error) {
	switch {
	case slices.Contains(slots, digest):
		return slots, nil
	case len(slots) == guest.MaxImages:
		return nil, fault.New(fault.Exhausted, "a sandbox can use at most %d images in its life", guest.MaxImages)
	}
	return append(slices.Clip(slots), digest), nil
}

func (i *instance) removeContainer(id string) {
	err := i.ask(context.Background(), func(ctx context.Context) error { return i.agent.RemoveContainer(ctx, id) })
	if i.ctx.Err() == nil && fault.CodeOf(err) != fault.NotFound {
		i.m.logErr("remove a container", err)
	}
}

func (s *sandbox) Containers(ctx context.Context) ([]Container, error) {
	list := []Container{}
	err := s.ask(ctx, func(ctx context.Context, agent *guest.Client) error {
		statuses, err := agent.Containers(ctx)
		for _, status := range statuses {
			c := Container{
				ID: status.ID, Image: status.Image, State: "exited", Args: append([]string{}, status.Args...),
				ExitCode: status.ExitCode, Created: time.Unix(0, status.Created.UnixNano),
			}
			if status.Running {
				c.State = "running"
			}
			if c.ID == guest.MainContainer {
				r := s.record()
				c.Image, c.Created = r.Image, r.Created
			}
			list = append(list, c)
		}
		return err
	})
	return list, err
}

func (s *sandbox) Logs(ctx context.Context, id string, follow bool, stdout, stderr io.Writer) error {
	return s.stream(ctx, func(ctx context.Context, agent *guest.Client) error {
		return agent.Logs(ctx, id, follow, stdout, stderr)
	})
}

func (s *sandbox) Kill(ctx context.Context, id string, signal int) error {
	signal = cmp.Or(signal, linuxSIGKILL)
	if err := types.CheckSignal(signal); err != nil {
		return err
	}
	return s.ask(ctx, func(ctx context.Context, agent *guest.Client) error {
		return agent.KillContainer(ctx, id, syscall.Signal(signal))
	})
}
