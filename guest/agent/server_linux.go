package agent

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/guest/agentproto"
)

type agent struct {
	gate     *gate
	identity *identity
	random   int // /dev/urandom
	registry registry
	tracker  tracker
	tasks    taskList
	heap     heap
	atWake   atomic.Pointer[tally] // of the last wake that tracked changes
	baseline sync.RWMutex          // an update frees what a diff may be reading
}

// call is one connection from the host, and the request that it is making.
type call struct {
	*agentproto.Conn
	socket   *os.File
	serial   uint64 // connections are numbered in the order of their arrival
	header   agentproto.Header
	answered bool
	// hungUp is closed when the host has gone. It is nil unless a handler has started reading in the background.
	hungUp chan struct{}
}

func (a *agent) listen() error {
	fd, err := unix.Socket(unix.AF_VSOCK, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return os.NewSyscallError("opening a vsock", err)
	}
	address := &unix.SockaddrVM{CID: unix.VMADDR_CID_ANY, Port: agentproto.Port}
	if err := errors.Join(unix.Bind(fd, address), unix.Listen(fd, 4096)); err != nil {
		return fmt.Errorf("listening on vsock: %w", err)
	}
	listener, err := os.NewFile(uintptr(fd), "vsock").SyscallConn()
	if err != nil {
		return err
	}
	var serial uint64
	return listener.Read(func(uintptr) (done bool) {
		for {
			conn, peer, err := unix.Accept4(fd, unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC)
			if errors.Is(err, unix.EAGAIN) {
				return false
			}
			if err != nil {
				// Out of descriptors or memory. Exiting would take the machine down, and this may pass.
				time.Sleep(10 * time.Millisecond)
				continue
			}
			if vm, ok := peer.(*unix.SockaddrVM); !ok || vm.CID != unix.VMADDR_CID_HOST {
				unix.Close(conn)
				continue
			}
			serial++
			go a.serve(os.NewFile(uintptr(conn), "vsock"), serial)
		}
	})
}

// serve answers requests until the host closes the connection. Closing first could cost the host an answer that it
// has not yet read.
func (a *agent) serve(socket *os.File, serial uint64) {
	defer socket.Close()
	conn := agentproto.NewConn(socket, socket)
	for {
		kind, payload, err := conn.Receive()
		if err != nil {
			return
		}
		if kind != agentproto.Request {
			continue // the rest of an upload that was refused
		}
		c := &call{Conn: conn, socket: socket, serial: serial}
		if err := agentproto.Unmarshal(payload, &c.header); err != nil {
			c.answer(nil, fault.New(fault.Invalid, "the guest agent cannot read the request: %w", err))
			return
		}
		c.answer(nil, recovering(func() error { return a.dispatch(c) }))
		if c.hungUp != nil {
			<-c.hungUp
		}
		a.heap.served()
	}
}

// dispatch carries out a request. A handler with something to say calls answer itself.
func (a *agent) dispatch(c *call) error {
	switch c.header.Op {
	case agentproto.OpWake:
		return with(c, a.wake)
	case agentproto.OpHold:
		return a.gate.hold(c.serial)
	case agentproto.OpRelease:
		c.answered = true
		return a.gate.release(c.serial)
	}
	if err := a.gate.admit(c.header.Session); err != nil {
		return err
	}
	switch c.header.Op {
	case agentproto.OpHello:
		return hello(c)
	case agentproto.OpSetIdentity:
		return with(c, a.setIdentity)
	case agentproto.OpSetClock:
		return with(c, func(_ *call, clock *agentproto.Clock) error { return setClock(*clock) })
	case agentproto.OpMount:
		return a.registry.mount()
	case agentproto.OpSync:
		return a.registry.sync()
	case agentproto.OpSyncAbove:
		return with(c, a.registry.syncAbove)
	case agentproto.OpShutdown:
		return with(c, a.registry.shutdown)
	case agentproto.OpStartContainer:
		return with(c, a.registry.start)
	case agentproto.OpListContainers:
		c.answer(a.registry.list(), nil)
		return nil
	case agentproto.OpKillContainer:
		return with(c, a.registry.kill)
	case agentproto.OpRemoveContainer:
		return with(c, a.registry.remove)
	case agentproto.OpLogs:
		return with(c, a.logs)
	case agentproto.OpExec:
		return with(c, a.exec)
	case agentproto.OpAttach:
		return with(c, a.attach)
	case agentproto.OpTrust:
		return with(c, trust)
	case agentproto.OpReadFile:
		return with(c, a.readFile)
	case agentproto.OpWriteFile:
		return with(c, a.writeFile)
	case agentproto.OpStat:
		return with(c, a.stat)
	case agentproto.OpCopyIn:
		return with(c, a.copyIn)
	case agentproto.OpCopyOut:
		return with(c, a.copyOut)
	case agentproto.OpDiff, agentproto.OpDiffWanted:
		return with(c, a.diff)
	case agentproto.OpSurvey:
		return with(c, a.survey)
	case agentproto.OpUpdate:
		return with(c, a.update)
	case agentproto.OpDialTCP:
		return with(c, a.dialTCP)
	case agentproto.OpChanges:
		return with(c, a.changes)
	case agentproto.OpHealth:
		return with(c, a.health)
	case agentproto.OpStopTracking:
		a.tracker.stop()
		return nil
	}
	return fault.New(fault.Incompatible, "this sandbox's guest agent is too old for request %d; "+
		"stop and start the sandbox to give it the current one", c.header.Op)
}

// with decodes a request's message for its handler.
func with[T any, P interface {
	*T
	agentproto.Message
}](c *call, handler func(*call, P) error) error {
	request := P(new(T))
	if err := agentproto.Unmarshal([]byte(c.header.Body), request); err != nil {
		return fault.New(fault.Invalid, "the guest agent cannot read the request: %w", err)
	}
	return handler(c, request)
}

// answer ends the request, unless that has been done. If the host has gone, there is nobody to tell.
func (c *call) answer(reply agentproto.Message, err error) {
	if c.answered {
		return
	}
	c.answered = true
	if err != nil {
		_ = c.Send(agentproto.Failure, &agentproto.Error{Code: string(codeOf(err)), Message: err.Error()})
	} else {
		_ = c.Send(agentproto.Reply, reply)
	}
}

// readInBackground gives each further frame to receive, and calls end when the host has gone.
func (c *call) readInBackground(receive func(agentproto.Kind, []byte), end func()) {
	c.hungUp = make(chan struct{})
	go func() {
		defer close(c.hungUp)
		for {
			kind, payload, err := c.Receive()
			if err != nil {
				c.socket.Close() // frees a writer that waits for room
				end()
				return
			}
			receive(kind, payload)
		}
	}()
}

func codeOf(err error) fault.Code {
	if code := fault.CodeOfFile(err, fault.Internal); code != fault.Internal {
		return code
	}
	if errors.Is(err, fs.ErrExist) {
		return fault.Exists
	}
	switch errno, _ := errors.AsType[unix.Errno](err); errno {
	case unix.EROFS:
		return fault.Forbidden
	case unix.EAGAIN:
		return fault.Exhausted
	case unix.ENOTDIR, unix.EISDIR, unix.ELOOP, unix.ENAMETOOLONG, unix.EINVAL:
		return fault.Invalid
	}
	return fault.Internal
}

func hello(c *call) error {
	var system unix.Utsname
	err := unix.Uname(&system)
	c.answer(&agentproto.Hello{Protocol: agentproto.Version, Kernel: unix.ByteSliceToString(system.Release[:])}, err)
	return nil
}
