//go:build vm

package guest_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/guest"
)

func TestVMExitCodes(t *testing.T) {
	b := newBox(t)
	b.sh("echo text >plain; echo junk >junk; chmod +x junk")
	for _, c := range []struct {
		args           []string
		code           int
		stdout, stderr string
	}{
		{shell("echo out; echo err >&2; exit 3"), 3, "out\n", "err\n"},
		{shell("kill -TERM $$"), 143, "", ""},
		{[]string{"no-such"}, 127, "", "no-such: command not found\n"},
		{[]string{"./no-such"}, 127, "", "./no-such: no such file or directory\n"},
		{[]string{"./plain"}, 126, "", "./plain: permission denied\n"},
		{[]string{"./junk"}, 126, "", "./junk: exec format error\n"},
		{[]string{"printf", "%s|", "", "a b", "$x"}, 0, "|a b|$x|", ""},
	} {
		result, stdout, stderr := b.run(guest.Command{Args: c.args})
		if result.ExitCode != c.code || stdout != c.stdout || stderr != c.stderr ||
			(result.StartError != "") != (c.code == 126 || c.code == 127) {
			t.Errorf("%q gave %+v, %q, %q", c.args, result, stdout, stderr)
		}
	}
	for code, commands := range map[fault.Code][]guest.Command{
		fault.Invalid: {
			{}, {Args: []string{"true"}, Dir: "/no"}, {Args: []string{"true"}, User: "no"},
			{Args: []string{"echo", "\x00"}},
		},
		fault.NotFound: {{Args: []string{"true"}, Container: "no"}},
	} {
		for _, cmd := range commands {
			_, err := b.Exec(b.ctx, cmd)
			b.refused(err, code)
		}
	}
	if result, _, _ := b.run(guest.Command{Args: []string{"sleep", "0.3"}}); result.Duration < 300*time.Millisecond {
		t.Errorf("sleep 0.3 took %v", result.Duration)
	}
}

func TestVMEnvironment(t *testing.T) {
	b := newBox(t)
	b.expect(`pwd; id -u; echo $HOME $FROM_IMAGE; umask; read slack </proc/self/timerslack_ns; echo $slack`,
		"/workspace\n0\n/root yes\n0022\n50000")
	if _, stdout, _ := b.run(
		guest.Command{Args: []string{"grep", "-E", "Sig(Ign|Blk)", "/proc/self/status"}},
	); strings.Count(
		stdout,
		"\t0000000000000000\n",
	) != 2 {
		t.Errorf("a command inherits %q", stdout)
	}
	b.expect(`ls /proc/self/fd | xargs`, "0 1 2 3") // the last is the listing's own
	b.expect(
		`cat /etc/resolv.conf /etc/hostname; hostname; grep -c -e host.kosa8.internal -e template /etc/hosts; `+
			`head -c 3 /dev/urandom | wc -c
		touch /dev/shm/x; ip -o -4 addr show eth0 | grep -o '192[0-9./]*' | head -1; `+
			`ip route | grep -o 'default via [0-9.]*'; cat /sys/class/net/eth0/mtu`,
		"nameserver 192.168.127.1\ntemplate\ntemplate\n2\n3\n192.168.127.2/24\ndefault via 192.168.127.1\n65520",
	)

	b.sh("echo dev:x:1000:1001::/home/dev:/bin/sh >>/etc/passwd; echo extra:x:77:dev >>/etc/group")
	_, stdout, stderr := b.run(guest.Command{
		Args: shell(`id -u; id -G; pwd; echo $HOME $FROM_IMAGE $MORE >/dev/stdout`),
		User: "dev", Dir: "/tmp", Env: []string{"FROM_IMAGE=replaced", "MORE=a=b"},
	})
	if want := "1000\n1001 77\n/tmp\n/home/dev replaced a=b\n"; stdout != want {
		t.Errorf("got %q and %q, want %q", stdout, stderr, want)
	}
}

func TestVMBinaryStreams(t *testing.T) {
	b := newBox(t)
	data := make([]byte, 2<<20+1)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	if _, stdout, _ := b.run(
		guest.Command{Args: []string{"cat"}, Stdin: bytes.NewReader(data)},
	); stdout != string(
		data,
	) {
		t.Errorf("%d bytes came back for %d, or other ones", len(stdout), len(data))
	}
	if _, stdout, _ := b.run(guest.Command{Args: []string{"head", "-c", "2"}, Stdin: &endless{}}); stdout != "yy" {
		t.Errorf("head of an endless input gave %q", stdout)
	}
}

type endless struct{ taken atomic.Int64 }

func (e *endless) Read(p []byte) (int, error) {
	for i := range p {
		p[i] = 'y'
	}
	e.taken.Add(int64(len(p)))
	return len(p), nil
}

func TestVMBackPressure(t *testing.T) {
	b := newBox(t)
	var input endless
	deaf, deafDone := b.start(b.ctx, guest.Command{Args: []string{"sleep", "1000"}, Stdin: &input})
	unread, output := io.Pipe()
	_, loudDone := b.start(b.ctx, guest.Command{Args: shell("echo $$ >loud; exec cat /dev/zero"), Stdout: output})
	b.until(
		`[ -s loud ] && n=$(grep wchar /proc/$(cat loud)/io) && sleep 0.3 && ` +
			`[ "$n" = "$(grep wchar /proc/$(cat loud)/io)" ]`,
	)
	b.sh(`[ $(awk '/wchar/ {print $2}' /proc/$(cat loud)/io) -lt 4000000 ]`)
	if taken := input.taken.Load(); taken > 1<<20 {
		t.Errorf("%d bytes were taken for a command that reads none", taken)
	}

	b.must(deaf.Signal(syscall.SIGINT))
	if o := <-deafDone; o.err != nil || o.ExitCode != 130 {
		t.Errorf("a signal behind unread input gave %+v", o)
	}
	unread.Close()
	if o := <-loudDone; !errors.Is(o.err, io.ErrClosedPipe) {
		t.Errorf("a failed output gave %+v", o)
	}
	b.until("[ ! -e /proc/$(cat loud) ]")
}

func TestVMBackgroundProcesses(t *testing.T) {
	b := newBox(t)
	// More is written than a pipe holds, after the command has returned.
	b.expect(
		`(until [ -e go ]; do sleep 0.05; done; head -c 300000 /dev/zero; echo more >&2; touch survived) & echo left`,
		"left",
	)
	b.sh("touch go")
	b.until("[ -e survived ]")

	if result, _, _ := b.run(
		guest.Command{Args: shell("echo dropped; touch detached; exec sleep 1000"), Detach: true},
	); result.ExitCode != 0 {
		t.Errorf("detaching gave %+v", result)
	}
	b.until("[ -e detached ]")

	b.sh("sh -c 'true & echo $! >orphan'")
	b.until("[ ! -e /proc/$(cat orphan) ]")
}

func TestVMSignalsReachTheTree(t *testing.T) {
	b := newBox(t)
	const tree = `setsid tail -f /dev/null & (tail -f /dev/null &); until [ $(pidof tail | wc -w) = 2 ]; ` +
		`do sleep 0.05; done; echo ready; wait`
	gone := func() { b.until("! pidof tail") }
	b.sh("sleep 1000 & echo $! >bystander")

	out := newScreen()
	p, done := b.start(b.ctx, guest.Command{Args: shell(tree), Stdout: out})
	out.await(b.ctx, t, "ready")
	b.must(p.Signal(syscall.SIGTERM))
	if o := <-done; o.err != nil || o.ExitCode != 143 && o.ExitCode != 0 {
		t.Errorf("SIGTERM gave %+v", o)
	}
	gone()

	ctx, cancel := context.WithCancel(b.ctx)
	_, done = b.start(ctx, guest.Command{Args: shell(tree), Stdout: out})
	out.await(b.ctx, t, "ready")
	cancel()
	if o := <-done; !errors.Is(o.err, context.Canceled) {
		t.Errorf("cancelling gave %+v", o)
	}
	gone()

	if result, _, _ := b.run(
		guest.Command{Args: shell("trap '' TERM; " + tree), Timeout: time.Second},
	); !result.TimedOut ||
		result.ExitCode != 124 {
		t.Errorf("a timeout gave %+v", result)
	}
	gone()
	b.sh("kill -0 $(cat bystander)")
}

func TestVMTerminal(t *testing.T) {
	b := newBox(t)
	keys, keyboard := io.Pipe()
	defer keyboard.Close()
	out := newScreen()
	p, done := b.start(b.ctx, guest.Command{
		Args: []string{
			"sh",
		},
		Env:      []string{"PS1=prompt>"},
		Stdin:    keys,
		Stdout:   out,
		Terminal: &guest.WindowSize{Rows: 24, Columns: 80},
	})
	press := func(typed string, shown ...string) {
		t.Helper()
		_, err := io.WriteString(keyboard, typed)
		b.must(err)
		for _, want := range shown {
			out.await(b.ctx, t, want)
		}
	}
	out.await(b.ctx, t, "prompt>")
	press("tty; stty size; echo $TERM >&2\n", "/dev/pts/0", "24 80", "xterm", "prompt>")
	b.must(p.Resize(guest.WindowSize{Rows: 50, Columns: 132}))
	press("stty size\n", "50 132", "prompt>")
	press("sh -c 'echo $$ >job; echo $((6*7)); exec sleep 1000'\n", "42")
	press("\x1a", "Stopped", "prompt>")
	press("fg\n")
	b.until("grep -q 'State:.S' /proc/$(cat job)/status")
	press("\x03", "prompt>")
	press("exit $?\n")
	if o := <-done; o.err != nil || o.ExitCode != 130 {
		t.Errorf("the shell ended with %+v", o)
	}

	_, stdout, _ := b.run(
		guest.Command{Args: shell("wc -c; seq 3000"), Stdin: strings.NewReader("abc"), Terminal: &guest.WindowSize{}},
	)
	if !strings.HasPrefix(stdout, "abc3\r\n") || !strings.HasSuffix(stdout, "\r\n3000\r\n") {
		t.Errorf("a terminal lost its end of input or of output: %.20q ... %q", stdout, stdout[max(len(stdout)-20, 0):])
	}
}

func TestVMExhaustionSparesTheAgent(t *testing.T) {
	b := newBox(t)
	const workloads = "/sys/fs/cgroup"
	b.sh(`[ $(cat ` + workloads + `/pids.max) -lt $(cat /proc/sys/kernel/threads-max) ]
		[ $(cat ` + workloads + `/memory.max) -lt $(awk '/MemTotal/ {printf "%d", $2 * 1024}' /proc/meminfo) ]`)
	// Lower limits bring the same end sooner.
	b.sh("echo 40 >" + workloads + "/pids.max; echo 24M >" + workloads + "/memory.max")

	if result, _, stderr := b.run(
		guest.Command{Args: []string{"dd", "if=/dev/zero", "of=/dev/null", "bs=100M", "count=1"}},
	); result.ExitCode != 137 {
		t.Errorf("a memory hog ended with %+v: %s", result, stderr)
	}

	out := newScreen()
	p, done := b.start(b.ctx,
		guest.Command{Args: shell("(while :; do sleep 1000 & done) & exec sleep 1000"), Stderr: out})
	out.await(b.ctx, t, "can't fork")
	_, err := b.Containers(b.ctx)
	b.must(errors.Join(err, b.Hold(b.ctx), b.Release(), p.Signal(syscall.SIGKILL)))
	if o := <-done; o.err != nil || o.ExitCode != 137 {
		t.Errorf("a fork bomb ended with %+v", o)
	}
	b.expect("echo alive", "alive")
}
