package space

import (
	"debug/elf"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"os"
	"runtime"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

// The descriptors that a new space starts with.
const (
	deviceFD = iota
	firstMailboxFD
	firstReplyFD
	executableFD
)

const (
	processName = "kosa8-space"
	mailboxName = "kosa8-mailbox"
)

// Start makes an empty space. It and all its clones keep device open; nil stands for none.
func Start(device *os.File) (*Space, error) {
	if device == nil {
		null, err := os.Open(os.DevNull)
		if err != nil {
			return nil, err
		}
		defer null.Close()
		device = null
	}
	pid, err := execute(device)
	runtime.KeepAlive(device)
	if errors.Is(err, unix.EACCES) || errors.Is(err, unix.EPERM) {
		return nil, fmt.Errorf("%w: %w (see vm.memfd_noexec)", ErrNotAllowed, err)
	} else if err != nil {
		return nil, err
	}
	s := newSpace(pid, firstMailboxFD, firstReplyFD)
	var b Batch
	b.Call("block signals", unix.SYS_RT_SIGPROCMASK, Int(unix.SIG_SETMASK), b.Words(math.MaxUint64), Int(0), Int(8))
	b.Call("name the process", unix.SYS_PRCTL, Int(unix.PR_SET_NAME), b.Put([]byte(processName+"\x00")))
	if err := errors.Join(confine(&b), s.Run(&b)); err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

func execute(device *os.File) (int, error) {
	program, err := unix.MemfdCreate(processName, unix.MFD_CLOEXEC|unix.MFD_EXEC)
	if errors.Is(err, unix.EINVAL) { // before Linux 6.3 every memfd is executable
		program, err = unix.MemfdCreate(processName, unix.MFD_CLOEXEC)
	}
	if err != nil {
		return 0, fmt.Errorf("create an executable memfd: %w", err)
	}
	defer unix.Close(program)
	image, err := executable()
	local, b := NewLocal(nil, nil), new(Batch)
	defer local.Close()
	b.Call("write the stub", unix.SYS_WRITE, Int(program), b.Put(image), Int(len(image)))
	boxes, size, reply := addMailboxes(b)
	if err := errors.Join(err, local.Run(b), b.Err(boxes), b.Err(size), b.Err(reply)); err != nil {
		return 0, err
	}

	var pid int
	started := make(chan struct{})
	permanentThread() <- func() {
		defer close(started)
		path := fmt.Sprint("/proc/self/fd/", executableFD)
		pid, err = syscall.ForkExec(path, []string{processName}, &syscall.ProcAttr{
			Dir: "/",
			Files: []uintptr{
				deviceFD: device.Fd(), firstMailboxFD: uintptr(b.Value(boxes)),
				firstReplyFD: uintptr(b.Value(reply)), executableFD: uintptr(program),
			},
			// Its own process group keeps a terminal's signals away.
			Sys: &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL},
		})
	}
	<-started
	if err != nil {
		return 0, fmt.Errorf("start the stub: %w", err)
	}
	return pid, nil
}

// The death signal follows the thread that started a space, not the process. Clones inherit
// that parent, so one thread that never exits is the parent of all.
var permanentThread = sync.OnceValue(func() chan<- func() {
	work := make(chan func())
	go func() {
		runtime.LockOSThread()
		for job := range work {
			job()
		}
	}()
	return work
})

// executable wraps the stub in an ELF file.
func executable() ([]byte, error) {
	const headerSize, segmentSize = 64, 56
	const start = headerSize + 2*segmentSize
	machine := map[string]elf.Machine{"amd64": elf.EM_X86_64, "arm64": elf.EM_AARCH64}[runtime.GOARCH]
	ident := [elf.EI_NIDENT]byte{0x7f, 'E', 'L', 'F', byte(elf.ELFCLASS64), byte(elf.ELFDATA2LSB), byte(elf.EV_CURRENT)}
	image, err := binary.Append(nil, le, struct {
		header      elf.Header64
		code, stack elf.Prog64
	}{
		elf.Header64{
			Ident: ident, Type: uint16(elf.ET_EXEC), Machine: uint16(machine), Version: uint32(elf.EV_CURRENT),
			Entry: stubAddress + start, Phoff: headerSize, Ehsize: headerSize, Phentsize: segmentSize, Phnum: 2,
		},
		elf.Prog64{
			Type: uint32(elf.PT_LOAD), Flags: uint32(elf.PF_R | elf.PF_X), Vaddr: stubAddress,
			Filesz: start + stubSize, Memsz: start + stubSize, Align: 64 << 10,
		},
		// Without this entry some kernels make all readable memory executable.
		elf.Prog64{Type: uint32(elf.PT_GNU_STACK), Flags: uint32(elf.PF_R | elf.PF_W)},
	})
	return append(image, stubCode()...), err
}
