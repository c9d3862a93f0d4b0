//go:build vm

package job

import (
	"bufio"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/creack/pty"
)

// A user has kosa8 installed, and nothing in their home.
type user struct {
	*testing.T
	home, bin string
	env       []string
}

func newUser(t *testing.T) *user {
	// Not under TMPDIR, which may be too long for a socket's path.
	home, err := os.MkdirTemp("/tmp", "kosa8-job-")
	u := &user{T: t, home: home, bin: home + "/.local/bin"}
	u.check(err)
	t.Cleanup(func() { os.RemoveAll(home) })
	u.output(exec.Command("make", "-C", "../..", "-o", "build", "-o", "bundle", "install", "PREFIX="+home+"/.local"))
	cache, err := os.UserCacheDir() // has the lab's kernel, which a test may not download
	u.check(err)
	u.env = []string{
		"HOME=" + home, "XDG_CACHE_HOME=" + cache, "PATH=" + u.bin + ":" + os.Getenv("PATH"), "TERM=xterm",
		"KOSA8_LAB_SLOW_CLOCK=" + os.Getenv("KOSA8_LAB_SLOW_CLOCK"),
	}
	return u
}

func (u *user) check(err error) {
	u.Helper()
	if err != nil {
		u.Fatal(err)
	}
}

func (u *user) command(name string, args ...string) *exec.Cmd {
	if strings.HasPrefix(name, "kosa8") {
		name = filepath.Join(u.bin, name)
	}
	cmd := exec.CommandContext(u.Context(), name, args...)
	cmd.Dir, cmd.Env = u.home, u.env
	return cmd
}

func (u *user) output(cmd *exec.Cmd) string {
	u.Helper()
	var stderr strings.Builder
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		u.Fatalf("%s: %v\n%s%s", cmd, err, out, &stderr)
	}
	return strings.TrimSpace(string(out))
}

func (u *user) run(name string, args ...string) string {
	u.Helper()
	return u.output(u.command(name, args...))
}

// onTerminal returns all that a command drew.
func (u *user) onTerminal(name string, args ...string) string {
	u.Helper()
	cmd := u.command(name, args...)
	terminal, err := pty.StartWithSize(cmd, &pty.Winsize{Rows: 30, Cols: 100})
	u.check(err)
	defer terminal.Close()
	drawn, _ := io.ReadAll(terminal) // a terminal ends with EIO
	if err := cmd.Wait(); err != nil {
		u.Fatalf("%s: %v\n%q", cmd, err, drawn[max(0, len(drawn)-2000):])
	}
	return string(drawn)
}

func (u *user) expect(text string, parts ...string) {
	u.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			u.Errorf("%q is not in %q", part, text[max(0, len(text)-2000):])
		}
	}
}

// labUp keeps the lab in the foreground, so that it cannot outlive the test. It returns the id of its QEMU.
func (u *user) labUp(flags ...string) (qemu int) {
	u.Helper()
	cmd := u.command("kosa8-lab", append([]string{"up", "--foreground"}, flags...)...)
	cmd.Stderr, cmd.SysProcAttr = os.Stderr, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	stdout, err := cmd.StdoutPipe()
	u.check(err)
	runtime.LockOSThread() // the death signal follows this thread
	u.check(cmd.Start())
	u.Cleanup(func() { _ = cmd.Wait() }) // the test's context has killed it
	_, err = bufio.NewReader(stdout).ReadString('\n')
	u.check(err)
	statuses, _ := filepath.Glob("/proc/[0-9]*/status")
	for _, file := range statuses {
		if status, _ := os.ReadFile(
			file,
		); strings.Contains(
			string(status),
			"\nPPid:\t"+strconv.Itoa(cmd.Process.Pid)+"\n",
		) {
			qemu, err = strconv.Atoi(filepath.Base(filepath.Dir(file)))
			u.check(err)
			return qemu
		}
	}
	u.Fatal("the lab has no child")
	return 0
}
