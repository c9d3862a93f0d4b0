//go:build vm

package sandbox

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

func TestVMCreateAndExec(t *testing.T) {
	ctx, m, dir := t.Context(), manager(t), t.TempDir()
	must(t, os.WriteFile(filepath.Join(dir, "a.txt"), []byte("from the host"), 0o644))
	s := create(t, "web", Config{Env: []string{"A=1", "B=2"}, Copy: []Copy{{Dir: dir}, {Dir: dir, Guest: "/srv/data"}}})
	expect(t, s, `echo $A $B $PWD $(hostname) $(nproc) $(cat a.txt /srv/data/a.txt)`,
		"1 2 /workspace web 2 from the hostfrom the host")

	var stdout, stderr bytes.Buffer
	command := Shell(`cat; echo $B >&2; exit 7`)
	command.Env, command.Stdin, command.Stdout, command.Stderr = []string{
		"B=3",
	}, strings.NewReader(
		"in\x00put",
	), &stdout, &stderr
	if exit := get(
		s.Exec(ctx, command),
	)(
		t,
	); exit.Code != 7 || stdout.String() != "in\x00put" ||
		stderr.String() != "3\n" {
		t.Errorf("got %+v, %q, %q", exit, &stdout, &stderr)
	}
	if exit := get(s.Exec(ctx, Command{Args: []string{"no-such-program"}}))(t); exit.Code != 127 || exit.Error == "" {
		t.Errorf("a missing program gave %+v", exit)
	}
	if exit := get(
		s.Exec(ctx, Command{Args: []string{"sleep", "100"}, Timeout: 100 * time.Millisecond}),
	)(
		t,
	); exit.Code != 124 ||
		!exit.TimedOut {
		t.Errorf("a timeout gave %+v", exit)
	}

	wantCode(t, errorOf(m.Create(ctx, "web", testConfig(Config{}))), fault.Exists)
	process := get(s.Spawn(ctx, Shell("sleep 100")))(t)
	must(t, s.Remove(ctx))
	wantCode(t, errorOf(process.Wait()), fault.NotFound)
	wantCode(t, errorOf(s.Exec(ctx, Shell("true"))), fault.NotFound)
	wantCode(t, s.Remove(ctx), fault.NotFound)
	wantNothing(t, m)
}

// wantNothing checks that no sandbox has left a name, a record, a disk or a stored machine.
func wantNothing(t *testing.T, m *Manager) {
	t.Helper()
	settle(t, m)
	names := m.sandboxes.Taken()
	var parts []string
	m.sweep(func(part string) bool { parts = append(parts, part); return false })
	if records := get(os.ReadDir(m.path(recordsDir)))(t); names+len(records)+len(parts) > 0 {
		t.Errorf("left over: %d names, the records %v, the parts %v", names, records, parts)
	}
}

func TestVMFailedCreateLeavesNothing(t *testing.T) {
	ctx, m := t.Context(), manager(t)
	must(t, create(t, "warm", Config{}).Remove(ctx))
	listener := get(net.Listen("tcp", "127.0.0.1:0"))(t)
	defer listener.Close()
	taken := listener.Addr().(*net.TCPAddr).Port
	defer wantNoGrowth(t, m, nil)()
	wantCode(t, errorOf(m.Create(ctx, "a", testConfig(Config{Ports: []Port{{Guest: 80}, {Host: taken, Guest: 81}}}))),
		fault.Exists)
	broken := errors.New("the upload broke")
	if _, err := m.Create(
		ctx,
		"a",
		testConfig(Config{Copy: []Copy{{Tar: iotest.ErrReader(broken)}}}),
	); !errors.Is(
		err,
		broken,
	) {
		t.Errorf("got %v", err)
	}
	if _, err := m.Create(ctx, "a", testConfig(Config{Image: "oci:/no/such/image"})); err == nil ||
		!strings.Contains(err.Error(), "/no/such/image") {
		t.Errorf("got %v", err)
	}
	wantNothing(t, m)
}

func TestVMFork(t *testing.T) {
	ctx, m := t.Context(), manager(t)
	parent := create(t, "web", Config{})
	startCounter(t, parent)
	expect(t, parent, "echo before >file; count 10", "10")
	result := get(parent.Fork(ctx, ForkOptions{Count: 2, Prefix: "try"}))(t)
	if result.Parent != "web" || result.PauseMS <= 0 || result.DurationMS < result.PauseMS {
		t.Errorf("got %+v", result)
	}
	t.Logf("pause %vms, duration %vms, warning %q", result.PauseMS, result.DurationMS, result.Warning)
	wantNames(t, m, "web", "try1", "try2")
	for i, child := range result.Sandboxes {
		expect(t, child.Sandbox,
			fmt.Sprintf("kill -0 $(cat /tmp/counter.pid) && cat file && echo %d >file && count %d", i, i+1),
			fmt.Sprint("before\n", 11+i))
		expect(t, child.Sandbox, "cat /run/kosa8/identity", "name="+child.Name+"\ngeneration=1")
		if info := child.Sandbox.Info(); info.Parent != "web" || info.State != Running {
			t.Errorf("got %+v", info)
		}
	}
	expect(t, parent, "cat file; count 0", "before\n10")

	wantCode(t, errorOf(parent.Fork(ctx, ForkOptions{Count: 3, Prefix: "try"})), fault.Exists)
	wantNames(t, m, "web", "try1", "try2")
	must(t, parent.Remove(ctx))
	settle(t, m)
	grandchild := fork(t, result.Sandboxes[1].Sandbox, 1)[0]
	expect(t, grandchild, "cat file; count 0; cat /run/kosa8/identity", "1\n12\nname=try2-fork-1\ngeneration=2")
	removeAll(m)
	wantNothing(t, m)
}

func TestVMFailedForkLeavesNothing(t *testing.T) {
	ctx, m := t.Context(), manager(t)
	parent := create(t, "web", Config{})
	startCounter(t, parent)
	// The fork fails only after the parent has been copied, so the parent keeps what any one fork leaves it.
	unchanged := wantNoGrowth(t, m, afterForks(1, 1<<20))
	// With the folder away, the children are alive by the time their records cannot be written.
	records := m.path(recordsDir)
	must(t, os.Rename(records, records+"-away"))
	_, err := parent.Fork(ctx, ForkOptions{Count: 3, Prefix: "try"})
	must(t, os.Rename(records+"-away", records))
	if err == nil {
		t.Fatal("the fork was not recorded, yet succeeded")
	}
	wantNames(t, m, "web")
	unchanged()
	expect(t, parent, "count 1", "1")

	var phases []string
	m.options.Observer = func(timing Timing) {
		for _, phase := range timing.Phases {
			phases = append(phases, timing.Op+":"+phase.Name)
		}
	}
	defer func() { m.options.Observer = nil }()
	get(parent.Fork(ctx, ForkOptions{Prefix: "try"}))(t)
	if got := strings.Join(phases, " "); got != "fork:admit fork:hold fork:capture fork:clone fork:wake" {
		t.Errorf("the observer saw %s", got)
	}
	removeAll(m)
	wantNothing(t, m)
}

func TestVMLifecycle(t *testing.T) {
	ctx, m := t.Context(), manager(t)
	s := create(t, "web", Config{})
	startCounter(t, s)
	const counters = `ps | grep -c '[m]kfifo' || true`
	expect(t, s, "echo kept >file; count 5; "+counters, "5\n1")

	must(t, s.Pause(ctx))
	wantCode(t, errorOf(s.Exec(ctx, Shell("true"))), fault.WrongState)
	child := fork(t, s, 1)[0]
	expect(t, child, "count 1", "6")
	wantCode(t, s.Rename(ctx, child.Name()), fault.Exists)
	must(t, s.Rename(ctx, "api"))
	if info := s.Info(); info.State != Paused || child.Info().Parent != "api" {
		t.Errorf("got %+v and %+v", info, child.Info())
	}
	wantCode(t, errorOf(m.Get("web")), fault.NotFound)
	must(t, s.Resume(ctx))
	expect(t, s, "count 0; hostname; head -1 /run/kosa8/identity", "5\napi\nname=api")
	if details := get(
		s.Inspect(ctx),
	)(
		t,
	); details.Usage.Shared == 0 || details.Usage.Private == 0 ||
		details.Egress != "any" {
		t.Errorf("got %+v", details)
	}

	must(t, s.Stop(ctx))
	if info := s.Info(); info.State != Stopped || info.Reason != "" {
		t.Errorf("got %+v", info)
	}
	wantCode(t, errorOf(s.Fork(ctx, ForkOptions{})), fault.WrongState)
	must(t, s.Start(ctx))
	expect(t, s, "cat file; hostname; ls /bin/count; "+counters, "kept\napi\n/bin/count\n0")

	must(t, s.Stop(ctx))
	if pruned := m.pruneSandboxes(ctx); !slices.Equal(pruned, []string{"api"}) {
		t.Errorf("pruned %q", pruned)
	}
	must(t, child.SetTTL(ctx, time.Millisecond))
	eventually(t, "the TTL removes the child", func() bool { return len(m.List()) == 0 })
	wantNothing(t, m)
}

func TestVMContainers(t *testing.T) {
	ctx, m := t.Context(), manager(t)
	s := create(t, "web", Config{Env: []string{"A=1"}})
	sh(t, s, "echo shared >file; touch /only-in-main")
	var output strings.Builder
	command := Shell("cat file; echo $A; test -e /only-in-main || exit 3")
	command.Image, command.Stdout = builtinRef, &output
	if exit := get(s.Exec(ctx, command))(t); exit.Code != 3 || output.String() != "shared\n1\n" {
		t.Errorf("got %+v, %q", exit, &output)
	}

	command = Shell("echo started; touch /workspace/up; exec sleep 1000")
	command.Image, command.Detach = builtinRef, true
	id := get(s.Exec(ctx, command))(t).ID
	sh(t, s, "until test -e up; do sleep 0.1; done")
	child := fork(t, s, 1)[0]
	must(t, s.Kill(ctx, id, 0))
	for sandbox, want := range map[*Sandbox]string{s: "exited", child: "running"} {
		if list := get(
			sandbox.Containers(ctx),
		)(
			t,
		); len(list) != 2 || list[0].Image != builtinRef || list[1].ID != id ||
			list[1].State != want {
			t.Errorf("%s has %+v", sandbox.Name(), list)
		}
	}
	output.Reset()
	if must(t, s.Logs(ctx, id, true, &output, nil)); output.String() != "started\n" {
		t.Errorf("the log is %q", &output)
	}
	wantCode(t, m.RemoveImage(builtinRef), fault.WrongState)
}

func TestVMFilesComeHome(t *testing.T) {
	ctx, dir := t.Context(), t.TempDir()
	must(t, os.WriteFile(filepath.Join(dir, "old"), []byte("old\n"), 0o644))
	s := create(t, "web", Config{Copy: []Copy{{Dir: dir}}})
	must(t, s.WriteFile(ctx, "deep/new", strings.NewReader("new\n"), 0o755))
	sh(t, s, "rm old")
	if info := get(s.Stat(ctx, "/workspace/deep/new"))(t); info.Size != 4 || info.Mode != 0o755 {
		t.Errorf("got %+v", info)
	}
	wantCode(t, s.ReadFile(ctx, "old", io.Discard), fault.NotFound)
	want := []Change{{Path: "deep/new", Change: "added"}, {Path: "old", Change: "deleted"}}
	if got := get(s.Diff(ctx, DiffOptions{}))(t); !slices.Equal(got, want) {
		t.Errorf("the diff is %v", got)
	}
	var stream bytes.Buffer
	must(t, s.ExportChanges(ctx, DiffOptions{}, &stream))
	if got := get(ApplyChanges(&stream, dir, true))(t); !slices.Equal(got, want) {
		t.Errorf("a dry run gives %v", got)
	}
	if got := get(s.Apply(ctx, dir, ApplyOptions{}))(t); !slices.Equal(got, want) {
		t.Errorf("applied %v", got)
	}

	must(t, s.CopyIn(ctx, filepath.Join(dir, "deep"), "/srv/copy"))
	get(s.CopyOut(ctx, "/srv/copy/new", filepath.Join(dir, "back")))(t)
	if got := get(os.ReadFile(filepath.Join(dir, "back")))(t); string(got) != "new\n" {
		t.Errorf("got back %q", got)
	}
	wantCode(t, s.CopyIn(ctx, filepath.Join(dir, "absent"), "/srv"), fault.NotFound)
	wantCode(t, errorOf(s.CopyOut(ctx, "/absent", dir)), fault.NotFound)
}

// serve starts a web server on the guest's port 8080, whose page is /workspace/index.html.
func serve(t *testing.T, s *Sandbox, page string) {
	t.Helper()
	sh(t, s, "echo -n "+page+" >index.html; httpd -p 127.0.0.1:8080 -h /workspace")
}

func wantPage(t *testing.T, port int, want string) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), waitTimeout)
	defer cancel()
	request := get(http.NewRequestWithContext(ctx, http.MethodGet, fmt.Sprintf("http://127.0.0.1:%d/", port), nil))(t)
	request.Close = true
	response, err := http.DefaultClient.Do(request)
	must(t, err)
	defer response.Body.Close()
	if got := get(io.ReadAll(response.Body))(t); string(got) != want {
		t.Errorf("port %d serves %q, want %q", port, got, want)
	}
}

func TestVMPorts(t *testing.T) {
	ctx := t.Context()
	s := create(t, "web", Config{})
	serve(t, s, "parent")
	port := get(s.Publish(ctx, Port{Guest: 8080}))(t)
	if again := get(s.Publish(ctx, Port{Guest: 8080}))(t); again != port {
		t.Errorf("published %v and then %v", port, again)
	}
	child := fork(t, s, 1)[0]
	sh(t, child, "echo -n child >index.html")
	wantPage(t, port.Host, "parent")
	wantPage(t, child.Info().Ports[0].Host, "child")
	must(t, s.Remove(ctx))
	must(t, get(net.Listen("tcp", fmt.Sprint("127.0.0.1:", port.Host)))(t).Close())
}
