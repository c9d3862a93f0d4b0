package client

import (
	"context"
	"io"
	"sync"

	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/api/wire"
)

// Exec runs a command to its end. A command that fails is not an error: see Exit. Ending ctx, or this process,
// kills the command's process tree.
func (s *Sandbox) Exec(ctx context.Context, command Command) (Exit, error) {
	process, err := s.Spawn(ctx, command)
	if err != nil {
		return Exit{}, err
	}
	return process.Wait()
}

// A Process is a command that has been started.
type Process struct {
	stream *stream
	wait   func() (Exit, error)
}

// Spawn starts a command, which ctx governs to its end. Wait must be called, since it copies the output.
func (s *Sandbox) Spawn(ctx context.Context, command Command) (*Process, error) {
	request := wire.ExecRequest{Command: command, TimeoutMillis: wire.ToMillis(command.Timeout)}
	with := streams{stdout: command.Stdout, stderr: command.Stderr, progress: command.Registry.Progress}
	if request.HasStdin = command.Stdin != nil && !command.Detach; request.HasStdin {
		with.inputs = []producer{from(command.Stdin)}
	}
	return withImage(ctx, s.client, &request.Image, &request.Registry, func() (*Process, error) {
		stream, err := open(ctx, s.client, wire.Exec, s.Name(), request, with)
		if err != nil {
			return nil, err
		}
		var exit Exit
		ended, err := stream.receive(wire.KindStarted, &exit)
		if err != nil {
			return nil, err
		}
		if ended {
			return &Process{stream, func() (Exit, error) { return exit, nil }}, nil
		}
		stream.sendInputs()
		return &Process{stream, sync.OnceValues(func() (Exit, error) {
			err := stream.wait(&exit)
			return exit, typed(err)
		})}, nil
	})
}

// Wait copies the command's output until it ends, and may be called more than once. A Read of Stdin may still be in
// progress when it returns.
func (p *Process) Wait() (Exit, error) { return p.wait() }

// Signal sends a signal, in Linux's numbering, to the command and all its descendants. It does nothing once the
// command or the connection has ended.
func (p *Process) Signal(signal int) error {
	if err := types.CheckSignal(signal); err != nil {
		return typed(err)
	}
	_ = p.stream.frames.SendJSON(wire.KindSignal, wire.Signal{Signal: signal})
	return nil
}

// Resize changes the size of the command's terminal. It does nothing once the command or the connection has ended.
func (p *Process) Resize(size TerminalSize) error {
	_ = p.stream.frames.SendJSON(wire.KindResize, size)
	return nil
}

// Containers lists the sandbox's containers, oldest first.
func (s *Sandbox) Containers(ctx context.Context) ([]Container, error) {
	return ask(ctx, s, wire.Containers)
}

// Logs writes the last few MiB of a detached container's output. With follow, it goes on until the container ends.
func (s *Sandbox) Logs(ctx context.Context, id string, follow bool, stdout, stderr io.Writer) error {
	request := wire.LogsRequest{ID: id, Follow: follow}
	return only(transfer(ctx, s.client, wire.Logs, s.Name(), request, streams{stdout: stdout, stderr: stderr}))
}

// Kill sends a signal, in Linux's numbering, to every process of a container. Signal 0 means SIGKILL.
func (s *Sandbox) Kill(ctx context.Context, id string, signal int) error {
	return only(call(ctx, s.client, wire.Kill, s.Name(), wire.KillRequest{ID: id, Signal: signal}))
}
