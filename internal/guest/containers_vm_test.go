//go:build vm

package guest_test

import (
	"bytes"
	"io"
	"strings"
	"syscall"
	"testing"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/guest"
)

func (b *box) status(id string) guest.ContainerStatus {
	b.t.Helper()
	list, err := b.Containers(b.ctx)
	b.must(err)
	for _, s := range list {
		if s.ID == id {
			return s
		}
	}
	b.t.Fatalf("%s is not among %+v", id, list)
	panic("unreachable")
}

// logs waits for the container to exit if follow is set.
func (b *box) logs(id string, follow bool) (stdout, stderr string) {
	b.t.Helper()
	var out, errs bytes.Buffer
	b.must(b.Logs(b.ctx, id, follow, &out, &errs))
	return out.String(), errs.String()
}

func TestVMContainers(t *testing.T) {
	b := newBox(t)
	b.sh("echo mine >/only-main; echo shared >note; tail -f /dev/null &")
	b.must(b.StartContainer(b.ctx, guest.Container{
		ID:    "web",
		Image: "other",
		Slot:  lastSlot,
		User:  "1000",
		Dir:   "/srv/www",
		Env:   []string{"WORD=hello"},
		Args: shell(
			"echo $WORD >index.html; echo out; echo err >&2; trap 'exit 7' TERM; " +
				"httpd -f -p 127.0.0.1:8080 & wait; sleep 1000",
		),
	}))
	out, followed := newScreen(), make(chan error, 1)
	go func() { followed <- b.Logs(b.ctx, "web", true, out, nil) }()
	out.await(b.ctx, t, "out\n")

	got := b.shIn(
		"web",
		"id -u; pwd; cat /workspace/note; ls /only-main 2>/dev/null || echo own root; pidof tail || "+
			"echo own pids; hostname",
	)
	if want := "1000\n/srv/www\nshared\nown root\nown pids\ntemplate"; got != want {
		t.Errorf("the second container sees %q, want %q", got, want)
	}
	b.until("wget -qO- http://localhost:8080 | grep hello")

	conn, err := b.DialTCP(b.ctx, 8080)
	b.must(err)
	defer conn.Close()
	_, err = io.WriteString(conn, "GET / HTTP/1.0\r\n\r\n")
	b.must(err)
	b.must(conn.(interface{ CloseWrite() error }).CloseWrite())
	if page, err := io.ReadAll(conn); err != nil || !bytes.HasSuffix(page, []byte("hello\n")) {
		t.Errorf("the server sent %q, %v", page, err)
	}
	_, err = b.DialTCP(b.ctx, 8081)
	b.refused(err, fault.Unavailable)

	b.must(b.KillContainer(b.ctx, "web", syscall.SIGTERM))
	b.must(<-followed)
	if s := b.status("web"); s.Running || s.ExitCode != 7 || s.Image != "other" || s.Slot != lastSlot {
		t.Errorf("after SIGTERM: %+v", s)
	}
	if stdout, stderr := b.logs("web", false); stdout != "out\n" || !strings.HasPrefix(stderr, "err\n") {
		t.Errorf("the log has %q and %q", stdout, stderr)
	}
	_, err = b.Exec(b.ctx, guest.Command{Container: "web", Args: []string{"true"}})
	b.refused(err, fault.WrongState)
	b.refused(b.StartContainer(b.ctx, guest.Container{ID: "web"}), fault.Exists)
	b.must(b.RemoveContainer(b.ctx, "web"))
	b.refused(b.Logs(b.ctx, "web", false, nil, nil), fault.NotFound)

	b.must(b.StartContainer(b.ctx, guest.Container{ID: "web", Args: []string{"no-such"}}))
	if _, stderr := b.logs("web", true); b.status("web").ExitCode != 127 || stderr != "no-such: command not found\n" {
		t.Errorf("a missing program gave %+v and %q", b.status("web"), stderr)
	}

	b.must(b.StartContainer(b.ctx, guest.Container{ID: "idle"}))
	_, done := b.start(b.ctx, guest.Command{Container: "idle", Args: shell("touch busy; exec sleep 1000")})
	b.until("[ -e busy ]")
	b.must(b.KillContainer(b.ctx, "idle", syscall.SIGKILL))
	if o := <-done; o.err != nil || o.ExitCode != 137 || b.status("idle").Running {
		t.Errorf("killing a container ended its command with %+v", o)
	}

	b.refused(b.KillContainer(b.ctx, "", syscall.SIGKILL), fault.Invalid)
	b.refused(b.RemoveContainer(b.ctx, guest.MainContainer), fault.Invalid)
	b.refused(b.StartContainer(b.ctx, guest.Container{ID: "../x"}), fault.Invalid)
	b.refused(b.StartContainer(b.ctx, guest.Container{ID: "x", Slot: guest.MaxImages}), fault.Invalid)
	b.refused(b.StartContainer(b.ctx, guest.Container{ID: "x", Slot: 5}), fault.Corrupt)
	b.refused(b.StartContainer(b.ctx, guest.Container{ID: "x", User: "no"}), fault.Invalid)
	b.expect("ls /sys/fs/cgroup | grep container-", "container-main")
}

func TestVMMainContainerOutlivesReboot(t *testing.T) {
	b := newBox(t)
	b.sh("echo kept >/file")
	b.run(guest.Command{Args: []string{"reboot", "-f"}})
	b.logs(guest.MainContainer, true)
	b.expect("cat /file", "kept")
}

func TestVMRename(t *testing.T) {
	b := newBox(t)
	b.sh("echo '10.0.0.9 mine' >>/etc/hosts")
	b.must(b.SetIdentity(b.ctx, guest.Identity{Name: "a-long-new-name", Generation: 12, Hostname: "long"}))
	b.must(b.SetIdentity(b.ctx, guest.Identity{Name: "new", Generation: 4, Hostname: "new"}))
	b.expect("cat /run/kosa8/identity /etc/hostname; hostname; echo $HOSTNAME; grep -e 127.0.1.1 -e mine /etc/hosts",
		"name=new\ngeneration=4\nnew\nnew\nnew\n127.0.1.1\tnew\n10.0.0.9 mine")
	b.refused(b.SetIdentity(b.ctx, guest.Identity{Name: "a\ngeneration=0"}), fault.Invalid)
}

// An agent lives on in saved guests, so a later host will ask it for things that it has never heard of.
func TestVMAnOldAgentNamesTheRemedy(t *testing.T) {
	b := newBox(t)
	err := b.CallFromALaterHost(b.ctx)
	if b.refused(err, fault.Incompatible); !strings.Contains(err.Error(), "stop and start the sandbox") {
		t.Errorf("got %v", err)
	}
	b.expect("echo still here", "still here")
}
