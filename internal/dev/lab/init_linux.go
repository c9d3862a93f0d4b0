package lab

import (
	"encoding/gob"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/hashicorp/yamux"
	"golang.org/x/sys/unix"

	"github.com/kosa8-vmm/kosa8/internal/setup/initramfs"
)

// initMarker is a word on the kernel's command line, which the kernel hands to its first process as a variable.
const initMarker = "KOSA8_LAB_INIT"

// IsInit reports whether this process is the first one of a lab.
func IsInit() bool { return os.Getpid() == 1 && os.Getenv(initMarker) != "" }

// Init is the inner half of a lab. It returns only if it cannot reach the outer half, which otherwise ends the lab.
func Init() error {
	if !IsInit() {
		return errors.New("not the first process of a lab")
	}
	if err := mountAll(devMount); err != nil {
		return err
	}
	if err := initramfs.LoadModules(); err != nil {
		return err
	}
	port, err := openPort()
	if err != nil {
		return err
	}
	session, err := yamux.Server(port, linkConfig())
	if err != nil {
		return err
	}
	s, err := firstStreams(session.AcceptStream)
	if err != nil {
		return err
	}
	in := inner{streams: s, orders: gob.NewDecoder(s.control), events: gob.NewEncoder(s.control)}
	if err := in.orders.Decode(&in.job); err != nil {
		return err
	}

	var last event
	tunnel := newTunnel(session, in.Forwards, true, int(in.User.Uid))
	if err = in.setUp(tunnel); err == nil {
		last.Status, err = in.execute()
		tunnel.drain()
	}
	if err = errors.Join(err, in.flush()); err != nil {
		last.Failure = err.Error()
	}
	s.stdout.Close()
	s.stderr.Close()
	if err := in.events.Encode(last); err != nil {
		return err
	}
	<-session.CloseChan()
	return errors.New("the outer half has gone")
}

// openPort returns the link to the outer half. The driver finds it in the background, and until the far end is known to
// be connected a read gives end of file, while a write waits. So the inner half writes one byte first.
func openPort() (*os.File, error) {
	for deadline := time.Now().Add(time.Minute); time.Now().Before(deadline); time.Sleep(2 * time.Millisecond) {
		if names, _ := filepath.Glob("/dev/vport*p1"); len(names) > 0 {
			port, err := os.OpenFile(names[0], os.O_RDWR, 0)
			if err == nil {
				_, err = port.Write([]byte{0})
			}
			return port, err
		}
	}
	return nil, errors.New("the virtio serial port did not appear")
}

type inner struct {
	job
	streams
	orders *gob.Decoder
	events *gob.Encoder
}

// execute runs the command, then ends whatever it left behind.
func (in *inner) execute() (int, error) {
	var near, far [3]*os.File
	for i := range near {
		r, w, err := os.Pipe()
		if err != nil {
			return 0, err
		}
		// The owner may open it again as /dev/stdout.
		if err := r.Chown(int(in.User.Uid), int(in.User.Gid)); err != nil {
			return 0, err
		}
		if near[i], far[i] = r, w; i == 0 {
			near[i], far[i] = w, r
		}
	}
	pid, err := in.start(far[:])
	if err != nil {
		fmt.Fprintf(in.stderr, "kosa8-lab: %v\n", err)
		if errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist) {
			return 127, nil
		}
		return 126, nil
	}
	if err := in.events.Encode(event{Started: true}); err != nil {
		return 0, err
	}

	// A copy fails only when the command has closed its end, or the lab is ending.
	go func() { _, _ = io.Copy(near[0], in.stdin); near[0].Close() }()
	var output sync.WaitGroup
	output.Go(func() { _, _ = io.Copy(in.stdout, near[1]) })
	output.Go(func() { _, _ = io.Copy(in.stderr, near[2]) })
	go in.passSignals(pid)
	go in.announceReady()
	status, err := reap(pid)
	output.Wait()
	return status, err
}

func (in *inner) start(files []*os.File) (pid int, err error) {
	for _, f := range files {
		defer f.Close()
	}
	os.Clearenv()
	for _, variable := range in.Env {
		name, value, _ := strings.Cut(variable, "=")
		_ = os.Setenv(name, value) // drops a nameless one
	}
	if in.Foreign {
		err = os.Setenv("PATH", toolsDir+":"+os.Getenv("PATH"))
	}
	if err := errors.Join(err, os.Setenv("TMPDIR", scratchDir), os.Setenv("KOSA8_LAB", "1")); err != nil {
		return 0, err
	}
	program, err := exec.LookPath(in.Args[0])
	if err != nil && !errors.Is(err, exec.ErrDot) {
		return 0, err
	}
	sys := &syscall.SysProcAttr{Setsid: true, Credential: &in.User}
	process, err := os.StartProcess(program, in.Args, &os.ProcAttr{Files: files, Sys: sys})
	if err != nil {
		return 0, err
	}
	return process.Pid, nil
}

// reap collects orphans until pid ends, and then kills and collects every other process.
func reap(pid int) (status int, err error) {
	for {
		var how unix.WaitStatus
		switch ended, err := unix.Wait4(-1, &how, unix.WALL, nil); {
		case errors.Is(err, unix.ECHILD):
			return status, nil
		case err != nil && !errors.Is(err, unix.EINTR):
			return 0, os.NewSyscallError("wait4", err)
		case ended == pid:
			if status = how.ExitStatus(); how.Signaled() {
				status = 128 + int(how.Signal())
			}
			_ = unix.Kill(-1, unix.SIGKILL) // fails if there is none
		}
	}
}

func (in *inner) passSignals(pid int) {
	for {
		var signal syscall.Signal
		if in.orders.Decode(&signal) != nil {
			return
		}
		// A terminal interrupts the whole group. Other signals are for the command, which may want to stop its
		// children in order.
		target := pid
		if signal == unix.SIGINT || signal == unix.SIGQUIT {
			target = -pid
		}
		_ = unix.Kill(target, signal) // it may just have ended
	}
}

func (in *inner) announceReady() {
	for in.Await != "" && !accepts(in.Await) {
		time.Sleep(50 * time.Millisecond)
	}
	_ = in.events.Encode(event{Ready: true}) // fails only when the lab is ending
}
