//go:build vm

package e2e

import (
	"bufio"
	"io"
	"os"
	"os/exec"
	"regexp"
	"syscall"
	"testing"

	"github.com/creack/pty"
	"golang.org/x/term"

	"github.com/kosa8-vmm/kosa8/internal/base/termtext"
)

// A screen is a real terminal with kosa8 running on it.
type screen struct {
	t      *testing.T
	cmd    *exec.Cmd
	master *os.File
	modes  term.State // before kosa8 ran
	output *termtext.Tail
	closed chan struct{}
}

func onTerminal(t *testing.T, args ...string) *screen {
	t.Helper()
	master, slave, err := pty.Open()
	if err != nil {
		t.Fatal(err)
	}
	defer slave.Close()
	t.Cleanup(func() { master.Close() })
	s := &screen{
		t:      t,
		cmd:    command(t, "kosa8", args...),
		master: master,
		output: termtext.NewTail(1 << 20),
		closed: make(chan struct{}),
	}
	s.resize(30, 100)
	s.modes = s.currentModes()
	s.cmd.Env = append(s.cmd.Env, "TERM=xterm")
	s.cmd.Stdin, s.cmd.Stdout, s.cmd.Stderr = slave, slave, slave
	s.cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Setctty: true}
	if err := s.cmd.Start(); err != nil {
		t.Fatal(err)
	}
	go func() {
		defer close(s.closed)
		_, _ = io.Copy(s.output, master) // a terminal ends with EIO
	}()
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("the terminal got %q", s.output)
		}
	})
	return s
}

func (s *screen) currentModes() term.State {
	state, err := term.GetState(int(s.master.Fd()))
	if err != nil {
		s.t.Fatal(err)
	}
	return *state
}

func (s *screen) resize(rows, cols uint16) {
	if err := pty.Setsize(s.master, &pty.Winsize{Rows: rows, Cols: cols}); err != nil {
		s.t.Fatal(err)
	}
}

func (s *screen) send(keys string) {
	if _, err := s.master.WriteString(keys); err != nil {
		s.t.Fatal(err)
	}
}

// text is all that was shown, without escape sequences.
func (s *screen) text() string { return termtext.Block(s.output.String()) }

func (s *screen) await(pattern string) {
	s.t.Helper()
	eventually(s.t, pattern, func() bool { return regexp.MustCompile(pattern).MatchString(s.text()) })
}

func (s *screen) expectExit(status int) {
	s.t.Helper()
	err := s.cmd.Wait()
	<-s.closed
	if s.cmd.ProcessState.ExitCode() != status {
		s.t.Errorf("ended with %v, want status %d", err, status)
	}
	if s.currentModes() != s.modes {
		s.t.Error("the terminal's modes were not restored")
	}
}

func TestCLIExecOnATerminal(t *testing.T) {
	screen := onTerminal(t, "sandbox", "exec", "-it", "-e", "PS1=guest> ", newSandbox(t), "sh")
	screen.await(`guest> $`)
	screen.send(`sh -c 'trap "stty size" WINCH; stty size; while :; do sleep 1; done'` + "\r")
	screen.await(`\n30 100\n`)
	screen.resize(40, 120)
	screen.await(`\n40 120\n`)

	screen.send("\x1a")
	screen.await(`Stopped.*\nguest> $`)
	screen.send(`kill -9 %1; sh -c 'echo sleeping; exec sleep 1000'` + "\r")
	screen.await(`\nsleeping\n`)
	screen.send("\x03")
	screen.await(`(?s)\^C.*guest> $`)
	screen.send("exit $(($? - 100))\r")
	screen.expectExit(30)
}

func TestCLIExecSignals(t *testing.T) {
	name := newSandbox(t)
	start := func(traps string) (*exec.Cmd, func(os.Signal, string)) {
		cmd := command(t, "kosa8", "sandbox", "exec", name, "sh", "-c",
			traps+"; (trap '' INT TERM USR1; echo ready; exec sleep 1000) & while :; do wait; done")
		stdout, err := cmd.StdoutPipe()
		if err == nil {
			err = cmd.Start()
		}
		if err != nil {
			t.Fatal(err)
		}
		lines := bufio.NewScanner(stdout)
		exchange := func(signal os.Signal, want string) {
			t.Helper()
			if err := cmd.Process.Signal(signal); err != nil {
				t.Fatal(err)
			}
			if lines.Scan(); lines.Text() != want {
				t.Fatalf("after %v, read %q and not %q", signal, lines.Text(), want)
			}
		}
		exchange(syscall.Signal(0), "ready")
		return cmd, exchange
	}

	stubborn, exchange := start("trap 'echo int' INT")
	exchange(syscall.SIGINT, "int")
	exchange(syscall.SIGINT, "int")
	exchange(syscall.SIGINT, "")
	if err := stubborn.Wait(); stubborn.ProcessState.ExitCode() != 130 {
		t.Errorf("after three interrupts: %v", err)
	}
	eventually(t, "the process tree's end",
		func() bool { return kosa8(t, "sandbox", "exec", name, "pidof", "sleep").code == 1 })

	orderly, exchange := start("trap 'echo usr1' USR1; trap 'echo term; exit 9' TERM")
	exchange(syscall.SIGUSR1, "usr1")
	exchange(syscall.SIGTERM, "term")
	if err := orderly.Wait(); orderly.ProcessState.ExitCode() != 9 {
		t.Errorf("after SIGTERM: %v", err)
	}
}
