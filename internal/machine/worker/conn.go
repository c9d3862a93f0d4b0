package worker

import (
	"bufio"
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

// The sockets between a worker and its caller, in the order of their descriptors from 3.
const (
	vmSocket = iota
	memorySocket
	busSocket
	socketCount
)

// conn is one end of a socket. Only one goroutine at a time may receive.
type conn struct {
	socket *net.UnixConn

	calling sync.Mutex // held from a request until its reply

	sending sync.Mutex // guards head
	head    []byte

	input   *bufio.Reader
	control []byte
	files   []*os.File // received ahead of their message
}

func socketPair() (ours, theirs *os.File, err error) {
	// macOS cannot set the flag at once, and a child that kept an end would keep a worker alive.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM, 0)
	if err != nil {
		return nil, nil, os.NewSyscallError("socketpair", err)
	}
	unix.CloseOnExec(fds[0])
	unix.CloseOnExec(fds[1])
	return os.NewFile(uintptr(fds[0]), "worker"), os.NewFile(uintptr(fds[1]), "worker"), nil
}

// newConn closes file.
func newConn(file *os.File) (*conn, error) {
	defer file.Close()
	socket, err := net.FileConn(file)
	if err != nil {
		return nil, err
	}
	c := &conn{control: make([]byte, unix.CmsgSpace(4*maxFiles))}
	if c.socket, _ = socket.(*net.UnixConn); c.socket == nil {
		socket.Close()
		return nil, errProtocol
	}
	// macOS starts with 8 KiB. Small buffers are only slower.
	_, _ = c.socket.SetWriteBuffer(2*partBytes), c.socket.SetReadBuffer(2*partBytes)
	c.input = bufio.NewReader(c)
	return c, nil
}

// Read keeps the files that come with the bytes.
func (c *conn) Read(data []byte) (int, error) {
	n, controlSize, _, _, err := c.socket.ReadMsgUnix(data, c.control)
	if err != nil {
		return 0, err
	}
	controls, err := unix.ParseSocketControlMessage(c.control[:controlSize])
	for i := range controls {
		fds, _ := unix.ParseUnixRights(&controls[i]) // receive notices any that are missing
		for _, fd := range fds {
			c.files = append(c.files, os.NewFile(uintptr(fd), "memory"))
		}
	}
	if n == 0 {
		return 0, io.EOF
	}
	return n, err
}

func (c *conn) receive(buffer []byte) (message, error) {
	m, files, err := readMessage(c.input, buffer)
	m.files, c.files = c.files, nil // a sender of files waits for the reply, so all are this message's
	if err == nil && files != len(m.files) {
		err = errProtocol
	}
	if err != nil {
		m.closeFiles()
	}
	return m, err
}

// send needs the files to stay open until the reply, or macOS may drop them.
func (c *conn) send(m message) error {
	const small = 4 << 10
	c.sending.Lock()
	defer c.sending.Unlock()
	parts := net.Buffers{m.appendHead(c.head[:0]), m.data}
	if cap(parts[0]) <= small {
		c.head = parts[0]
	}
	if len(m.files) > 0 {
		fds := make([]int, len(m.files))
		for i, file := range m.files {
			fds[i] = int(file.Fd())
		}
		n, _, err := c.socket.WriteMsgUnix(parts[0][:headerSize], unix.UnixRights(fds...), nil)
		if err != nil {
			return err
		}
		parts[0] = parts[0][n:]
	}
	_, err := parts.WriteTo(c.socket)
	return err
}

// broken is the failure of a socket, after which it is out of step for good.
type broken struct{ error }

func (b broken) Unwrap() error { return b.error }

// call sends a request, and returns the reply with its data in buffer if that fits.
func (c *conn) call(request message, buffer []byte) (message, error) {
	c.calling.Lock()
	defer c.calling.Unlock()
	if err := c.send(request); err != nil {
		return message{}, broken{err}
	}
	return c.awaitReply(buffer)
}

func (c *conn) awaitReply(buffer []byte) (message, error) {
	reply, err := c.receive(buffer)
	switch {
	case err != nil:
		return message{}, broken{err}
	case len(reply.files) > 0 || reply.op > opFailed:
		reply.closeFiles()
		return message{}, broken{errProtocol}
	case reply.op == opFailed:
		return message{}, reply.asError()
	}
	return reply, nil
}

func (c *conn) reply(reply message, failure error) error {
	if failure != nil {
		reply = errorMessage(opFailed, failure)
	}
	return c.send(reply)
}

func isBroken(err error) bool { return errors.As(err, new(broken)) }
