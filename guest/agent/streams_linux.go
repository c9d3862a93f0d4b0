package agent

import (
	"errors"
	"os"
	"runtime"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/kosa8-vmm/kosa8/internal/guest/agentproto"
)

// streams are the agent's ends of a command's stdin, stdout and stderr. Any of them may be nil.
type streams struct {
	stdin, stdout, stderr *os.File
	// terminal is the master, and is also stdin and stdout. The agent keeps the slave open while the command runs, or
	// one that closed its descriptors for a moment would be hung up on.
	terminal, slave *os.File

	flushed sync.WaitGroup
}

// open runs on the container's thread. It returns the command's ends, to be closed with closeAll even on failure.
func (s *streams) open(cmd *agentproto.Command, user account) (theirs [3]int, err error) {
	theirs = [3]int{-1, -1, -1}
	switch {
	case cmd.Terminal:
		slave, err := s.openTerminal(cmd.Window, user)
		return [3]int{slave, slave, slave}, err
	case cmd.Detach && cmd.Task == 0:
		null, err := openNull()
		return [3]int{null, null, null}, err
	case cmd.Stdin:
		s.stdin, theirs[0], err = ownedPipe(false, user)
	default:
		theirs[0], err = openNull()
	}
	if err == nil {
		s.stdout, theirs[1], err = ownedPipe(true, user)
	}
	if err == nil {
		s.stderr, theirs[2], err = ownedPipe(true, user)
	}
	return theirs, err
}

// ownedPipe belongs to user, who could otherwise not open it again as /dev/stdout.
func ownedPipe(agentReads bool, user account) (*os.File, int, error) {
	ours, theirs, err := pipe(agentReads)
	if err == nil && user.uid != 0 {
		err = os.NewSyscallError("fchown", unix.Fchown(theirs, int(user.uid), int(user.gid)))
	}
	return ours, theirs, err
}

func closeAll(fds [3]int) {
	for i, fd := range fds {
		if fd >= 0 && (i == 0 || fd != fds[0]) {
			unix.Close(fd)
		}
	}
}

func (s *streams) openTerminal(window agentproto.Window, user account) (slave int, err error) {
	const flags = unix.O_RDWR | unix.O_NOCTTY | unix.O_CLOEXEC
	master, err := unix.Open("/dev/pts/ptmx", flags|unix.O_NONBLOCK, 0)
	if err != nil {
		return -1, os.NewSyscallError("opening a terminal", err)
	}
	s.terminal = os.NewFile(uintptr(master), "terminal")
	s.stdin, s.stdout = s.terminal, s.terminal
	if err := unix.IoctlSetPointerInt(master, unix.TIOCSPTLCK, 0); err != nil {
		return -1, os.NewSyscallError("unlocking a terminal", err)
	}
	peer, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(master), unix.TIOCGPTPEER, flags)
	if errno != 0 {
		return -1, os.NewSyscallError("opening a terminal", errno)
	}
	s.slave = os.NewFile(peer, "terminal")
	s.resize(window)
	if err := unix.Fchown(int(peer), int(user.uid), -1); err != nil {
		return -1, os.NewSyscallError("fchown", err)
	}
	return unix.FcntlInt(peer, unix.F_DUPFD_CLOEXEC, 0)
}

func (s *streams) resize(window agentproto.Window) {
	if s.terminal != nil {
		_ = control(s.terminal, func(fd int) error { // fails only once the command has ended
			return unix.IoctlSetWinsize(fd, unix.TIOCSWINSZ, &unix.Winsize{Row: window.Rows, Col: window.Columns})
		})
	}
}

// close is for a command that did not start. Closing a nil file is harmless.
func (s *streams) close() {
	for _, file := range []*os.File{s.stdin, s.stdout, s.stderr, s.slave} {
		file.Close()
	}
}

// A sink takes a command's output.
type sink interface {
	SendChunk(agentproto.Kind, *agentproto.Chunk) error
}

// forward starts sending the output. A nil sink discards it.
func (s *streams) forward(to sink) {
	if s.stdout != nil {
		s.flushed.Add(1)
		go s.pump(s.stdout, to, agentproto.Data)
	}
	if s.stderr != nil {
		s.flushed.Add(1)
		go s.pump(s.stderr, to, agentproto.Stderr)
	}
}

// finish returns once all that the command wrote before it ended has been sent.
func (s *streams) finish() {
	if s.terminal != nil {
		s.slave.Close()
	} else {
		s.stdin.Close()
	}
	past := time.Unix(0, 1)
	_ = s.stdout.SetReadDeadline(past)
	_ = s.stderr.SetReadDeadline(past)
	s.flushed.Wait()
}

// pump reads one stream to its end, which comes later than the command's if that left processes behind. Those must
// neither block nor get SIGPIPE, so their output is read and dropped. So is all output once the connection is lost.
func (s *streams) pump(file *os.File, to sink, kind agentproto.Kind) {
	defer file.Close()
	raw, _ := file.SyscallConn() // fails only for a nil file
	ended := false
	// step moves one chunk, and returns zero when there is none for now. It holds no buffer while the stream is quiet.
	step := func(fd int) int {
		chunk := agentproto.NewChunk()
		defer chunk.Release()
		n, err := unix.Read(fd, chunk.Space())
		for errors.Is(err, unix.EINTR) {
			n, err = unix.Read(fd, chunk.Space())
		}
		if n <= 0 {
			ended = !errors.Is(err, unix.EAGAIN)
			return 0
		}
		if chunk.Len = n; to != nil && to.SendChunk(kind, chunk) != nil {
			to = nil
		}
		return n
	}
	stepOrWait := func(fd uintptr) bool { return step(int(fd)) > 0 || ended }
	untilInterrupted := func() {
		for !ended && raw.Read(stepOrWait) == nil {
			runtime.Gosched() // a command that never stops writing must not delay a hold
		}
	}

	untilInterrupted()
	if !ended {
		_ = raw.Control(func(fd uintptr) {
			// Only what is buffered now can be the command's own. A terminal does not say how much that is.
			left := 256 << 10
			if s.terminal == nil {
				left, _ = unix.IoctlGetInt(int(fd), unix.TIOCINQ)
			}
			for n := 1; left > 0 && n > 0; left -= n {
				n = step(int(fd))
			}
		})
	}
	to = nil
	s.flushed.Done()
	if !ended {
		_ = file.SetReadDeadline(time.Time{})
		untilInterrupted()
	}
}
