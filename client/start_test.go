package client_test

import (
	"bytes"
	"context"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/kosa8-vmm/kosa8/client"
)

// onDemand returns a client that starts the test binary as its daemon.
func onDemand(t *testing.T, home string) *client.Client {
	t.Setenv("KOSA8_BIN", get(os.Executable())(t))
	c := get(client.New(client.Options{Home: home}))(t)
	t.Cleanup(func() { must(t, c.StopDaemon(context.Background())) })
	return c
}

func TestOnlyCallsThatNeedTheDaemonStartIt(t *testing.T) {
	home := filepath.Join(t.TempDir(), "new", strings.Repeat("long", 50))
	c := onDemand(t, home)
	must(t, c.StopDaemon(t.Context()))
	refused(t, second(get(client.New(client.Options{Home: home, NoStart: true}))(t).List(t.Context())), "unavailable",
		"kosa8 daemon start")
	if get(c.Status(t.Context()))(t).Running {
		t.Fatal("a daemon was started")
	}

	// Such a descriptor is what make and shells hand down.
	r, w, err := os.Pipe()
	must(t, err)
	defer r.Close()
	inherited := get(unix.FcntlInt(w.Fd(), unix.F_DUPFD, 40))(t)
	var racers sync.WaitGroup
	for range 8 {
		racers.Go(func() {
			if _, err := c.List(t.Context()); err != nil {
				t.Error(err)
			}
		})
	}
	racers.Wait()
	w.Close()
	unix.Close(inherited)
	must(t, r.SetDeadline(time.Now().Add(waitTimeout)))
	if _, err := io.ReadAll(r); err != nil {
		t.Errorf("the daemon holds our pipe: %v", err)
	}

	status := get(c.Status(t.Context()))(t)
	if !status.Running || status.Home != home || get(unix.Getsid(status.PID))(t) != status.PID {
		t.Errorf("the daemon is not in a session of its own: %+v", status)
	}
	if complaints := get(os.ReadFile(filepath.Join(home, "daemon.err")))(t); len(complaints) > 0 {
		t.Errorf("more than one daemon was launched: %s", complaints)
	}
}

func TestSignalsStopTheDaemonAndTheNextCallStartsAnother(t *testing.T) {
	home := t.TempDir()
	c := onDemand(t, home)
	for _, signal := range []syscall.Signal{syscall.SIGTERM, syscall.SIGINT, syscall.SIGKILL} {
		get(c.List(t.Context()))(t)
		pid := get(c.Status(t.Context()))(t).PID
		must(t, syscall.Kill(pid, signal))
		eventually(t, "the daemon exits", func() bool { return syscall.Kill(pid, 0) != nil })
		_, err := os.Lstat(filepath.Join(home, "daemon.sock"))
		if stale := err == nil; stale != (signal == syscall.SIGKILL) || get(c.Status(t.Context()))(t).Running {
			t.Errorf("after %v, looking for the socket gives %v", signal, err)
		}
	}
	get(c.List(t.Context()))(t)
	if log := get(os.ReadFile(filepath.Join(home, "daemon.log")))(t); bytes.Count(log, []byte(`"msg":"stopped"`)) != 2 {
		t.Errorf("want two orderly stops in:\n%s", log)
	}
}

func TestStartWithFlags(t *testing.T) {
	c := onDemand(t, t.TempDir())
	_, err := c.StartDaemon(t.Context(), "--listen", "127.0.0.1:0")
	refused(t, err, "unavailable", "daemon.err ends with:\nkosa8: listening on TCP needs KOSA8_TOKEN")

	t.Setenv("KOSA8_TOKEN", testToken)
	if _, err = c.StartDaemon(t.Context(), "--listen", "nonsense"); err == nil ||
		strings.Contains(err.Error(), "KOSA8_TOKEN") {
		t.Errorf("the second failure is reported as %v", err)
	}
	status := get(c.StartDaemon(t.Context(), "--listen", "127.0.0.1:0"))(t)
	refused(t, second(c.StartDaemon(t.Context(), "--listen", "127.0.0.1:0")), "wrong_state", "running already")

	t.Setenv("KOSA8_HOST", status.Listen)
	if again := get(get(client.New(client.Options{}))(t).StartDaemon(t.Context()))(t); again.PID != status.PID {
		t.Errorf("KOSA8_HOST led to %+v, not to %+v", again, status)
	}
}

func TestFindingTheProgram(t *testing.T) {
	dir := t.TempDir()
	t.Setenv("PATH", dir)
	c := get(client.New(client.Options{Home: t.TempDir()}))(t)
	refused(t, second(c.List(t.Context())), "unavailable", "KOSA8_BIN")

	must(
		t,
		os.WriteFile(filepath.Join(dir, "kosa8"), []byte("#!/bin/sh\nprintf '\\033[2Jran %s\\n' \"$*\"; exit 3\n"),
			0o700),
	)
	refused(t, second(c.List(t.Context())), "unavailable", "(exit status 3); ")
	refused(t, second(c.List(t.Context())), "unavailable", ":\nran daemon run")

	onFile := get(client.New(client.Options{Home: filepath.Join(dir, "kosa8", "home")}))(t)
	refused(t, second(onFile.List(t.Context())), "unavailable", "KOSA8_HOME")
}
