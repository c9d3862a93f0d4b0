package lab

import (
	"errors"
	"io"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/yamux"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// forwarded returns a connection that a tunnel carries to a listener. The far side is inside or not.
func forwarded(t *testing.T, farInside bool) (net.Conn, *net.UnixListener) {
	dir := t.TempDir()
	forwards := []Forward{{Inward: true, Network: "unix", Listen: dir + "/near", Dial: dir + "/far"}}
	near, err := forwards[0].listen(t.Context())
	check(t, err)
	far, err := net.ListenUnix("unix", &net.UnixAddr{Name: dir + "/far"})
	check(t, err)
	a, b := net.Pipe()
	client, err := yamux.Client(a, linkConfig())
	check(t, err)
	server, err := yamux.Server(b, linkConfig())
	check(t, err)
	go newTunnel(client, forwards, false, os.Geteuid()).serve(near, 0)
	newTunnel(server, forwards, farInside, os.Geteuid())
	conn, err := net.Dial("unix", dir+"/near")
	check(t, err)
	check(t, conn.SetDeadline(time.Now().Add(time.Minute)))
	t.Cleanup(func() { _ = errors.Join(conn.Close(), near.Close(), far.Close(), client.Close(), server.Close()) })
	return conn, far
}

func TestTunnelPassesAHalfClose(t *testing.T) {
	conn, far := forwarded(t, true)
	go func() {
		if server, err := far.Accept(); err == nil {
			question, _ := io.ReadAll(server)
			_, _ = server.Write(append(question, '!'))
			server.Close()
		}
	}()
	_, err := io.WriteString(conn, "hello")
	check(t, errors.Join(err, conn.(*net.UnixConn).CloseWrite()))
	if answer, err := io.ReadAll(conn); string(answer) != "hello!" {
		t.Errorf("got %q, %v", answer, err)
	}
}

func writeUntilRefused(t *testing.T, conn net.Conn) {
	for block := make([]byte, 64<<10); ; {
		if _, err := conn.Write(block); errors.Is(err, os.ErrDeadlineExceeded) {
			t.Fatal("the writer was never told that its reader has gone")
		} else if err != nil {
			return
		}
	}
}

func TestTunnelStopsAWriterWhoseReaderHasGone(t *testing.T) {
	conn, far := forwarded(t, true)
	server, err := far.Accept()
	check(t, err)
	defer server.Close()
	check(t, errors.Join(conn.Close(), server.SetDeadline(time.Now().Add(time.Minute))))
	writeUntilRefused(t, server)
}

func TestTunnelDialsOnlyInTheForwardsDirection(t *testing.T) {
	conn, far := forwarded(t, false)
	writeUntilRefused(t, conn)
	check(t, far.SetDeadline(time.Now().Add(10*time.Millisecond)))
	if _, err := far.Accept(); err == nil {
		t.Error("it was dialled")
	}
}

func TestOnlyInt3MayBeRerun(t *testing.T) {
	const panicked = "[ 9.1] Kernel panic - not syncing: Fatal exception"
	for console, says := range map[string]string{
		"[ 9.0] Oops: int3: 0000 [#1]\n" + panicked:          "stale code",
		"[ 9.0] Oops: general protection fault\n" + panicked: "own kernel panicked: Fatal exception\n",
		"qemu: cannot allocate memory":                       "QEMU stopped",
	} {
		err := diagnose(console, io.EOF)
		if !strings.Contains(err.Error(), says) || !strings.Contains(err.Error(), console) ||
			errors.Is(err, errStaleCode) != (says == "stale code") {
			t.Errorf("%q: %v", console, err)
		}
	}
}

func TestBadOptionsAreRefused(t *testing.T) {
	for _, o := range []Options{
		{Arch: "mips"}, {CPUs: -1}, {Memory: 1 << 20}, {Shares: []string{"/no/such"}}, {Shares: []string{"/"}},
		{Shares: []string{os.DevNull}},
	} {
		if err := o.check(); fault.CodeOf(err) != fault.Invalid {
			t.Errorf("%+v: %v", o, err)
		}
	}
}

func TestClaimLeavesALiveDaemonAlone(t *testing.T) {
	home := Home(t.TempDir())
	daemon, err := net.ListenUnix("unix", &net.UnixAddr{Name: home.Socket()})
	check(t, err)
	if _, err := home.claim(); fault.CodeOf(err) != fault.Exists || !accepts(home.Socket()) {
		t.Errorf("with a live daemon: %v", err)
	}
	daemon.SetUnlinkOnClose(false)
	check(t, daemon.Close())
	lock, err := home.claim()
	check(t, err)
	defer lock.Close()
	if _, err := os.Stat(home.Socket()); err == nil {
		t.Error("a stale socket was kept")
	}
}
