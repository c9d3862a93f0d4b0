package guest

import (
	"context"
	"io"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/guest/agentproto"
)

// killTimeout is how long the agent has to confirm the death of an abandoned command.
const killTimeout = 2 * time.Second

// Command says what to run, and where.
type Command struct {
	Container string // empty means MainContainer
	Args      []string
	Env       []string // added to the container's
	User, Dir string   // empty means the container's
	// Timeout kills the command and all that it started. Zero means none.
	Timeout time.Duration

	Stdin          io.Reader // nil means /dev/null
	Stdout, Stderr io.Writer // nil discards
	// Terminal gives the command a terminal of this size, all of whose output goes to Stdout.
	Terminal *WindowSize
	// Detach ends the call once the command has started. It gets no input, and its output is dropped.
	Detach bool
	// Task lets a later Start find the command. With Detach, the call then goes on and has the output, unless the agent
	// is too old for tasks.
	Task Task
	// Main makes the command PID 1 of a container that has no Args, which then ends with it.
	Main bool
}

// A Task is a command that outlasts its connection. The zero value is none.
type Task struct {
	ID uint64
	// From has Start attach to the command, and not run it. Only the streams of the Command count then.
	From *Position
	// Started is called before any output of a command that was detached or attached to.
	Started func(Start)
}

// Process is a command that has been sent to the guest.
type Process struct {
	link      *link
	started   func(Start)
	window    chan struct{} // holds a token for each Data frame that awaits its Credit
	done      chan struct{} // closed by Wait
	abandoned atomic.Pointer[error]
	wait      func() (Result, error)
}

// Exec runs a command, and returns when its first process ends; any that it left in the background run on.
func (c *Client) Exec(ctx context.Context, cmd Command) (Result, error) {
	p, err := c.Start(ctx, cmd)
	if err != nil {
		return Result{}, err
	}
	return p.Wait()
}

// Start sends a command to the guest without waiting for an answer. The caller must then call Wait. If ctx ends or one
// of the command's streams fails first, the command is killed with all that it started.
func (c *Client) Start(ctx context.Context, cmd Command) (*Process, error) {
	request := agentproto.Command{
		Container: cmd.Container, Args: cmd.Args, Env: cmd.Env, User: cmd.User, Dir: cmd.Dir, Timeout: cmd.Timeout,
		Stdin: cmd.Stdin != nil && !cmd.Detach, Terminal: cmd.Terminal != nil, Detach: cmd.Detach,
		Task: cmd.Task.ID, Main: cmd.Main,
	}
	if cmd.Terminal != nil {
		request.Window = *cmd.Terminal
	}
	l, err := c.connect(ctx)
	if err != nil {
		return nil, err
	}
	stop := l.closeWith(ctx)
	if from := cmd.Task.From; from != nil {
		err = l.request(agentproto.OpAttach, &agentproto.Attach{Task: cmd.Task.ID, Position: *from})
	} else {
		err = l.request(agentproto.OpExec, &request)
	}
	stop()
	if err != nil {
		return nil, l.close(err)
	}
	p := &Process{link: l, window: make(chan struct{}, agentproto.InputWindow), done: make(chan struct{})}
	p.started = cmd.Task.Started
	stopWatching := context.AfterFunc(ctx, func() { p.abandon(interrupted(ctx)) })
	p.wait = sync.OnceValues(func() (Result, error) { return p.finish(cmd.Stdout, cmd.Stderr, stopWatching) })
	if request.Stdin {
		go func() {
			if err := l.sendAll(cmd.Stdin, p.reserve); err != nil {
				p.abandon(err)
			}
		}()
	}
	return p, nil
}

// Wait copies the command's output until it ends. A Read of Stdin may still be in progress when Wait returns.
func (p *Process) Wait() (Result, error) { return p.wait() }

func (p *Process) finish(stdout, stderr io.Writer, stopWatching func() bool) (Result, error) {
	var exit Result
	e := exchange{reply: &exit, data: output{p, stdout}, stderr: output{p, stderr}, started: p.started}
	err := p.link.await(e, p.credit)
	stopWatching()
	close(p.done)
	err = p.link.close(err)
	switch cause := p.abandoned.Load(); {
	case cause != nil:
		return Result{}, *cause
	case err != nil:
		return Result{}, err
	case !validExitCode(exit.ExitCode) || exit.Duration < 0:
		return Result{}, violation("it reports exit code %d after %v", exit.ExitCode, exit.Duration)
	}
	exit.StartError = printable(exit.StartError)
	return exit, nil
}

// Signal sends a signal, in Linux's numbering, to the command and all that it started. It does nothing after Wait.
func (p *Process) Signal(sig syscall.Signal) error {
	return p.send(agentproto.Signal, &agentproto.Kill{Signal: int(sig)})
}

// Resize changes the size of the command's terminal. It does nothing after Wait.
func (p *Process) Resize(size WindowSize) error {
	return p.send(agentproto.Resize, &size)
}

func (p *Process) send(kind agentproto.Kind, m agentproto.Message) error {
	if err := p.link.frames.Send(kind, m); err != nil {
		select {
		case <-p.done:
		default:
			return lost(err)
		}
	}
	return nil
}

// abandon kills the command. Closing the link would not: to the agent that looks like being forked.
func (p *Process) abandon(cause error) {
	if p.abandoned.CompareAndSwap(nil, &cause) {
		time.AfterFunc(killTimeout, func() { _ = p.link.close(cause) })
		_ = p.link.frames.Send(agentproto.Signal, &agentproto.Kill{Signal: int(syscall.SIGKILL)})
	}
}

func (p *Process) reserve() bool {
	select {
	case p.window <- struct{}{}:
		return true
	case <-p.done:
		return false
	}
}

func (p *Process) credit() {
	select {
	case <-p.window:
	default:
	}
}

// output passes on a command's output until the command is abandoned, and from then on discards it.
type output struct {
	process *Process
	to      io.Writer
}

func (o output) Write(b []byte) (int, error) {
	if o.process.abandoned.Load() == nil {
		if err := deliver(o.to, b); err != nil {
			o.process.abandon(err)
		}
	}
	return len(b), nil
}

func validExitCode(code int) bool { return code >= 0 && code <= 255 }
