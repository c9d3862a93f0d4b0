package worker

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/termtext"
	"github.com/kosa8-vmm/kosa8/internal/machine/filemem"
	"github.com/kosa8-vmm/kosa8/internal/machine/hv"
)

const greetingTimeout = time.Minute

var errClosed = fault.New(fault.WrongState, "the machine's memory is closed")

// process is the caller's handle on one worker.
type process struct {
	command *exec.Cmd
	conns   [socketCount]*conn
	output  firstOutput
	job     atomic.Pointer[job] // nil in a spare
	served  chan struct{}       // closed after the last call to the bus
	// Go's memory model knows nothing of sockets. Changing this around each call on either side
	// shows it that the bus is called after Resume and before the end of Pause.
	barrier atomic.Uint32

	ending sync.Once // guards cause
	cause  error
}

// job is what a worker's VM is wired to.
type job struct {
	bus    hv.Bus
	memory *filemem.Memory
}

// firstOutput keeps the start of what a worker prints, which is where a crash gives its reason.
type firstOutput []byte

func (o *firstOutput) Write(data []byte) (int, error) {
	const limit = 1000
	*o = append(*o, data[:min(len(data), limit-len(*o))]...)
	return len(data), nil
}

// start returns once the worker has opened its back end.
func start(backend string) (*process, error) {
	p := &process{served: make(chan struct{})}
	if err := p.execute(backend); err != nil {
		p.closeSockets()
		if errors.Is(err, syscall.EAGAIN) {
			err = fault.New(fault.Exhausted, "%w; raise the limit on processes (ulimit -u)", err)
		}
		return nil, fmt.Errorf("start a worker process: %w", err)
	}
	go p.serveBus()
	timer := time.AfterFunc(greetingTimeout, func() {
		_ = p.end(fault.New(fault.Timeout,
			"a worker process did not start within %v; does the program block while it initialises?", greetingTimeout))
	})
	defer timer.Stop()
	greeting, err := p.checked(p.conns[vmSocket].awaitReply(nil))
	if err == nil && greeting.word(0) != protocolVersion {
		err = fault.New(fault.Incompatible, "this program was replaced by another version while it ran; start it again")
	}
	if err != nil {
		p.stop()
		return nil, err
	}
	return p, nil
}

func (p *process) execute(backend string) error {
	path, err := executable()
	if err != nil {
		return err
	}
	p.command = &exec.Cmd{
		Path: path, Args: []string{processName, backend}, Stderr: &p.output, WaitDelay: time.Second,
		SysProcAttr: &syscall.SysProcAttr{Setpgid: true}, // keeps a terminal's signals away
	}
	for i := range p.conns {
		ours, theirs, err := socketPair()
		if err != nil {
			return err
		}
		defer theirs.Close()
		p.command.ExtraFiles = append(p.command.ExtraFiles, theirs)
		if p.conns[i], err = newConn(ours); err != nil {
			return err
		}
	}
	return p.command.Start()
}

func (p *process) closeSockets() {
	for _, c := range p.conns {
		if c != nil {
			c.socket.Close()
		}
	}
}

// end kills the worker, waits until it is gone, and returns the first cause that was given.
func (p *process) end(cause error) error {
	p.ending.Do(func() {
		_ = p.command.Process.Kill() // it may be dead already
		p.closeSockets()
		_ = p.command.Wait() // explain reads the status
		p.cause = p.explain(cause)
	})
	if j := p.job.Load(); j != nil {
		j.memory.Fail(p.cause)
	}
	return p.cause
}

func (p *process) explain(cause error) error {
	switch output := strings.TrimSpace(string(p.output)); {
	case !isBroken(cause) || errors.Is(cause, errProtocol):
		return cause
	case output != "":
		return fault.New(fault.GuestFailed, "the machine's worker process ended (%v) after printing:\n%s",
			p.command.ProcessState, termtext.Block(output))
	}
	return fault.New(fault.GuestFailed,
		"the machine's worker process was killed (%v); the host may have run out of memory", p.command.ProcessState)
}

// stop is end, and also waits for the bus.
func (p *process) stop() {
	_ = p.end(errClosed)
	<-p.served
}

func (p *process) checked(reply message, err error) (message, error) {
	if isBroken(err) {
		err = p.end(err)
	}
	return reply, err
}

func (p *process) call(socket int, request message, buffer []byte) (message, error) {
	p.barrier.Add(1)
	defer p.barrier.Add(1)
	return p.checked(p.conns[socket].call(request, buffer))
}

func (p *process) do(socket int, request message) error {
	_, err := p.call(socket, request, nil)
	return err
}

// serveBus is also what notices that the worker has died.
func (p *process) serveBus() {
	defer close(p.served)
	c, buffer := p.conns[busSocket], make([]byte, maxAccess)
	for {
		request, err := c.receive(buffer)
		var reply message
		if err == nil {
			request.closeFiles()
			p.barrier.Add(1)
			reply, err = p.job.Load().answer(request, buffer)
			p.barrier.Add(1)
		}
		if err == nil {
			err = c.send(reply)
		}
		if err != nil {
			_ = p.end(broken{err})
			return
		}
	}
}

func (j *job) answer(request message, buffer []byte) (reply message, err error) {
	switch {
	case j == nil:
		err = errProtocol
	case request.op == opRead && request.word(1) <= maxAccess:
		reply.data = buffer[:request.word(1)]
		clear(reply.data)
		j.bus.Read(request.word(0), reply.data)
	case request.op == opWrite && len(request.data) <= maxAccess:
		reply.words = flag(j.bus.Write(request.word(0), request.data))
	case request.op == opStopped:
		j.bus.Stopped(request.asError())
	default:
		err = errProtocol
	}
	return reply, err
}

// executable is the path that starts this program again.
func executable() (string, error) {
	const self = "/proc/self/exe" // still right after the program's file is replaced
	if _, err := os.Stat(self); err == nil {
		return self, nil
	}
	return os.Executable()
}
