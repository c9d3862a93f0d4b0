//go:build vm

package client_test

import (
	"archive/tar"
	"bytes"
	"context"
	"io"
	"strings"
	"testing"
	"time"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/internal/api/wire"
	"github.com/kosa8-vmm/kosa8/internal/dev/testimage"
	"github.com/kosa8-vmm/kosa8/internal/dev/vmtest"
	"github.com/kosa8-vmm/kosa8/internal/storage/image"
)

// spawn starts a command, and collects its output in the background.
func spawn(
	ctx context.Context,
	t *testing.T,
	s *client.Sandbox,
	command client.Command,
) (*client.Process, *transcript) {
	t.Helper()
	out := new(transcript)
	command.Stdout = out
	process := get(s.Spawn(ctx, command))(t)
	go func() { _, _ = process.Wait() }()
	return process, out
}

func (f *fixture) testExec(t *testing.T) {
	ctx := t.Context()
	var stdout, stderr transcript
	exit := get(f.web.Exec(ctx, client.Command{
		Args: []string{
			"sh",
			"-c",
			`read line; echo "$line $A $PWD"; echo oops >&2; exit 3`,
		},
		Env:    []string{"A=é"},
		Dir:    "/tmp",
		Stdin:  strings.NewReader("in\n"),
		Stdout: &stdout,
		Stderr: &stderr,
	}))(t)
	if exit.Code != 3 || stdout.String() != "in é /tmp\n" || stderr.String() != "oops\n" {
		t.Errorf("got %+v, %q and %q", exit, &stdout, &stderr)
	}
	if exit := get(
		f.web.Exec(ctx, client.Command{Args: []string{"sleep", "1000"}, Timeout: 50 * time.Millisecond}),
	)(
		t,
	); exit.Code != 124 ||
		!exit.TimedOut {
		t.Errorf("a timeout gave %+v", exit)
	}
	if exit := get(f.web.Exec(ctx, client.Command{Args: []string{"no-such-program"}}))(t); exit.Code != 127 {
		t.Errorf("a missing program gave %+v", exit)
	}
	refused(t, second(f.web.Exec(ctx, client.Command{})), "invalid_argument", "no command")

	canceled, cancel := context.WithCancel(ctx)
	process, out := spawn(canceled, t, f.web, client.Shell("echo $$; exec sleep 1000"))
	out.await(t, "\n")
	cancel()
	refused(t, second(process.Wait()), "canceled", "")
	expect(t, f.web, "kill -0 "+strings.TrimSpace(out.String())+" 2>/dev/null || echo gone", "gone")
	refused(t, second(f.web.Exec(ctx, client.Command{Args: []string{"yes"}, Stdout: broken{}})), "internal",
		errBroken.Error())
}

func (f *fixture) testStreams(t *testing.T) {
	data := noise(4 * wire.Window)
	var back bytes.Buffer
	get(f.web.Exec(t.Context(), client.Command{Args: []string{"cat"}, Stdin: bytes.NewReader(data), Stdout: &back}))(t)
	if !bytes.Equal(back.Bytes(), data) {
		t.Errorf("%d bytes came back, and differ from the %d that were sent", back.Len(), len(data))
	}

	// A signal must overtake input that nothing reads, and that input must not pile up anywhere.
	stdin := new(endless)
	process, _ := spawn(t.Context(), t, f.web, client.Command{Args: []string{"sleep", "1000"}, Stdin: stdin})
	eventually(t, "the window is full", func() bool { return stdin.read() > wire.Window })
	expect(t, f.web, "sleep 0.5; echo busy", "busy")
	refused(t, process.Signal(0), "invalid_argument", "not a signal")
	must(t, process.Signal(15))
	if exit := get(process.Wait())(t); exit.Code != 128+15 || stdin.read() > 4*wire.Window {
		t.Errorf("got %+v after %d bytes of input", exit, stdin.read())
	}
}

func (f *fixture) testTerminal(t *testing.T) {
	keys, keyboard := io.Pipe()
	defer keyboard.Close()
	command := client.Shell("while stty size; do read line; done")
	command.Stdin, command.Terminal = keys, &client.TerminalSize{Rows: 24, Cols: 80}
	process, screen := spawn(t.Context(), t, f.web, command)
	screen.await(t, "24 80")
	must(t, process.Resize(client.TerminalSize{Rows: 50, Cols: 132}))
	// A resize and keys take separate paths, so either may arrive first.
	eventually(t, "the new size shows", func() bool {
		before := strings.Count(screen.String(), " ")
		get(io.WriteString(keyboard, "\n"))(t)
		eventually(t, "stty runs", func() bool { return strings.Count(screen.String(), " ") > before })
		return strings.Contains(screen.String(), "50 132")
	})
	get(io.WriteString(keyboard, "\x03"))(t)
	if exit := get(process.Wait())(t); exit.Code != 128+2 {
		t.Errorf("Ctrl-C gave %+v", exit)
	}
}

func (f *fixture) testContainers(t *testing.T) {
	ctx := t.Context()
	ref := testimage.Build(t, "oci-archive:"+vmtest.Bundle(t).BuiltinImage(),
		image.Config{Cmd: []string{"sh", "-c", "cat /motd; echo warning >&2; exec sleep 1000"}},
		[]testimage.File{{Header: tar.Header{Name: "motd"}, Body: "from the image\n"}})
	id := get(f.web.Exec(ctx, client.Command{Image: ref, Detach: true}))(t).ID
	if list := get(f.web.Containers(ctx))(t); len(list) != 2 || list[1].ID != id || list[1].Image != ref {
		t.Errorf("started %s, and listed %+v", id, list)
	}
	var stdout, stderr transcript
	followed := make(chan error)
	go func() { followed <- f.web.Logs(ctx, id, true, &stdout, &stderr) }()
	stdout.await(t, "from the image")
	stderr.await(t, "warning")
	must(t, f.web.Kill(ctx, id, 0))
	must(t, <-followed)
	refused(t, f.web.Logs(ctx, "ghost", false, nil, nil), "not_found", "ghost")
}
