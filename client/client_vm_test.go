//go:build vm

package client_test

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/internal/api/wire"
	"github.com/kosa8-vmm/kosa8/internal/base/phase"
	"github.com/kosa8-vmm/kosa8/internal/dev/vmtest"
	"github.com/kosa8-vmm/kosa8/internal/frontend/daemon"
)

// A fixture is a daemon in this process with one sandbox, web, which each test leaves running and alone.
type fixture struct {
	*client.Client
	options daemon.Options
	web     *client.Sandbox
	project string // the host folder that was copied to /workspace
}

// TestVMClient is one test so that one boot serves it all, and so that it can show that it called every route.
func TestVMClient(t *testing.T) {
	f := &fixture{options: daemon.Options{Home: t.TempDir(), Bundle: vmtest.Bundle(t).Dir}, project: t.TempDir()}
	f.Client = serve(t, f.options)
	other := t.TempDir()
	must(t, os.WriteFile(filepath.Join(f.project, "app.txt"), []byte("old\n"), 0o644))
	must(t, os.WriteFile(filepath.Join(other, "tool"), []byte("#!/bin/sh\necho tool ran\n"), 0o755))
	must(t, f.Check(t.Context()))
	f.web = get(f.Create(t.Context(), "web", client.Config{
		CPUs: 2, Memory: 512 << 20, Disk: 1 << 30, Env: []string{"WHERE=guest"}, TTL: time.Hour,
		Copy: []client.Copy{{Dir: f.project}, {Dir: other, Guest: "/opt/tools"}},
	}))(t)
	expect(t, f.web, "/opt/tools/tool; cat app.txt; echo $WHERE", "tool ran\nold\nguest")

	ran := 0
	steps := []struct {
		name string
		run  func(*testing.T)
	}{
		{
			"Exec",
			f.testExec,
		},
		{"Streams", f.testStreams},
		{"Terminal", f.testTerminal},
		{"Containers", f.testContainers},
		{
			"Plain",
			f.testPlain,
		},
		{"Files", f.testFiles},
		{"Changes", f.testChanges},
		{"Explore", f.testExplore},
		{"ExploreFailures", f.testExploreFailures},
		{"CanceledExplore", f.testCanceledExplore},
		{"Jobs", f.testJobs},
		{"Delegate", f.testDelegate},
		{"KilledClient", f.testKilledClient},
		{"Lifecycle", f.testLifecycle},
		{"Build", f.testBuild},
		{"Snapshots", f.testSnapshots},
	}
	for _, step := range steps {
		t.Run(step.name, func(t *testing.T) {
			ran++
			step.run(t)
			f.expectSandboxes(t, "web")
		})
	}
	if ran == len(steps) {
		t.Run("EveryRoute", f.testEveryRoute)
	}
	t.Run("StopSaves", f.testStopSaves)
}

func sh(t *testing.T, s *client.Sandbox, script string) string {
	t.Helper()
	var output transcript
	command := client.Shell(script)
	command.Stdout, command.Stderr, command.Timeout = &output, &output, waitTimeout
	if exit := get(s.Exec(t.Context(), command))(t); exit.Code != 0 {
		t.Fatalf("%q exited with %d: %s", script, exit.Code, &output)
	}
	return strings.TrimSpace(output.String())
}

func expect(t *testing.T, s *client.Sandbox, script, want string) {
	t.Helper()
	if got := sh(t, s, script); got != want {
		t.Errorf("%q printed %q, want %q", script, got, want)
	}
}

func (f *fixture) names(t *testing.T) (names []string) {
	for _, info := range get(f.List(t.Context()))(t) {
		names = append(names, info.Name)
	}
	return names
}

func (f *fixture) expectSandboxes(t *testing.T, want ...string) {
	t.Helper()
	if got := f.names(t); !slices.Equal(got, want) {
		t.Errorf("the sandboxes are %q, want %q", got, want)
	}
}

// plain makes a request as curl would.
func (f *fixture) plain(t *testing.T, method, path, body string) string {
	t.Helper()
	transport := &http.Transport{
		DisableKeepAlives: true,
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			return wire.DialSocket(ctx, filepath.Join(f.options.Home, wire.SocketName))
		},
	}
	response, err := transport.RoundTrip(
		get(http.NewRequestWithContext(t.Context(), method, "http://localhost"+path, strings.NewReader(body)))(t),
	)
	must(t, err)
	defer response.Body.Close()
	return string(get(io.ReadAll(response.Body))(t))
}

func (f *fixture) testPlain(t *testing.T) {
	var result map[string]any
	must(
		t,
		json.Unmarshal(
			[]byte(f.plain(t, http.MethodPost, "/v1/sandboxes/web/exec", `{"args":["sh","-c","echo out; exit 4"]}`)),
			&result,
		),
	)
	if result["exit_code"] != 4.0 || result["stdout"] != "out\n" || result["stderr"] != "" ||
		result["truncated"] != false {
		t.Errorf("exec gave %v", result)
	}
	for _, c := range [][3]string{
		{"exec", `{"args":["cat"],"stdin":true}`, "needs a stream"},
		{"explore", `{"candidates":[{"callback":true},{"command":"true"}]}`, "needs a stream"},
		{"exec", `{"image":"oci:."}`, "does not open"},
		{"explore", `{"image":"oci:."}`, "does not open"},
	} {
		if got := f.plain(t, http.MethodPost, "/v1/sandboxes/web/"+c[0], c[1]); !strings.Contains(got, c[2]) {
			t.Errorf("%s with %s gave %s", c[0], c[1], got)
		}
	}
}

func (f *fixture) testFiles(t *testing.T) {
	ctx, host := t.Context(), t.TempDir()
	data := noise(2*wire.Window + 1)
	must(t, f.web.WriteFile(ctx, "/tmp/new/folders/data", bytes.NewReader(data), 0o640))
	refused(t, f.web.WriteFile(ctx, "/tmp/new/folders/data", io.MultiReader(strings.NewReader("half"), broken{}), 0),
		"internal", errBroken.Error())
	var back bytes.Buffer
	must(t, f.web.ReadFile(ctx, "/tmp/new/folders/data", &back))
	if info := get(
		f.web.Stat(ctx, "/tmp/new/folders/data"),
	)(
		t,
	); !bytes.Equal(back.Bytes(), data) ||
		info.Mode != 0o640 {
		t.Errorf("read %d bytes of %+v, and they differ", back.Len(), info)
	}
	refused(t, f.web.ReadFile(ctx, "/tmp/new/folders/data", broken{}), "internal", errBroken.Error())
	refused(t, f.web.ReadFile(ctx, "missing", io.Discard), "not_found", "missing")

	must(t, os.MkdirAll(filepath.Join(host, "in", ".git"), 0o755))
	must(t, os.Symlink("target", filepath.Join(host, "in", "link")))
	must(t, f.web.CopyIn(ctx, filepath.Join(host, "in"), "/tmp/copied"))
	skipped := get(f.web.CopyOut(ctx, "/tmp/copied", filepath.Join(host, "out")))(t)
	if target := get(os.Readlink(filepath.Join(host, "out", "link")))(t); target != "target" || len(skipped) != 1 {
		t.Errorf("the link leads to %q, and %q were skipped", target, skipped)
	}
	refused(t, f.web.CopyIn(ctx, filepath.Join(host, "missing"), "/tmp"), "not_found", "missing")
	refused(t, second(f.web.CopyOut(ctx, "missing", host)), "not_found", "missing")

	sh(t, f.web, "rm -r /tmp/new; echo new >app.txt")
	want := []client.Change{{Path: "app.txt", Change: "modified"}}
	var patch transcript
	must(t, f.web.Patch(ctx, client.DiffOptions{}, &patch))
	if got := get(
		f.web.Diff(ctx, client.DiffOptions{}),
	)(
		t,
	); !slices.Equal(got, want) ||
		!strings.Contains(patch.String(), "-old\n+new\n") {
		t.Errorf("the changes are %v, and the patch is:\n%s", got, &patch)
	}
	must(t, os.WriteFile(filepath.Join(host, "app.txt"), []byte("edited\n"), 0o644))
	refused(t, second(f.web.Apply(ctx, host, client.ApplyOptions{})), "conflict", "app.txt")
	for _, dryRun := range []bool{true, false} {
		got := get(f.web.Apply(ctx, f.project, client.ApplyOptions{DryRun: dryRun}))(t)
		if now := string(
			get(os.ReadFile(filepath.Join(f.project, "app.txt")))(t),
		); !slices.Equal(got, want) ||
			dryRun != (now == "old\n") {
			t.Errorf("with DryRun %v, Apply gave %v and left %q", dryRun, got, now)
		}
	}
}

func (f *fixture) testLifecycle(t *testing.T) {
	ctx := t.Context()
	forked := get(f.web.Fork(ctx, client.ForkOptions{Prefix: "try", TTL: time.Minute * 30}))(t)
	box := forked.Sandboxes[0].Sandbox
	if info := get(
		box.Info(ctx),
	)(
		t,
	); info.Name != "try1" || info.Parent != "web" || time.Until(info.Expires) > 30*time.Minute ||
		forked.DurationMS <= 0 {
		t.Errorf("the fork is %+v, and its child %+v", forked, info)
	}
	refused(t, box.Rename(ctx, "web"), "already_exists", "web")
	must(t, box.Rename(ctx, "renamed"))
	must(t, box.SetTTL(ctx, 0))
	port := get(box.Publish(ctx, client.Port{Guest: 8080}))(t)
	if d := get(
		box.Inspect(ctx),
	)(
		t,
	); d.Name != "renamed" || !d.Expires.IsZero() || port.Host == 0 || !slices.Contains(d.Ports, port) ||
		d.Usage.Shared == 0 {
		t.Errorf("after publishing %v, the details are %+v", port, d)
	}

	taken := get(box.Checkpoint(ctx, client.CheckpointOptions{Label: "clean"}))(t)
	sh(t, box, ": >dirt")
	if rewound, list := get(
		box.Rewind(ctx, "clean"),
	)(
		t,
	), get(
		box.Checkpoints(ctx),
	)(
		t,
	); rewound.ID != taken.ID ||
		len(list) != 1 {
		t.Errorf("took %+v, rewound to %+v, and listed %+v", taken, rewound, list)
	}
	refused(t, second(box.Stat(ctx, "dirt")), "not_found", "dirt")

	for _, step := range []struct {
		do   func(context.Context) error
		want client.State
	}{{box.Pause, "paused"}, {box.Resume, "running"}, {box.Stop, "stopped"}, {box.Start, "running"}} {
		must(t, step.do(ctx))
		if state := get(box.Info(ctx))(t).State; state != step.want {
			t.Errorf("the state is %s, want %s", state, step.want)
		} else if state != "running" {
			refused(t, second(box.Exec(ctx, client.Shell("true"))), "wrong_state", string(state))
		}
	}
	must(t, box.Remove(ctx))
}

func (f *fixture) testSnapshots(t *testing.T) {
	ctx := t.Context()
	sh(t, f.web, "echo warm >/dev/shm/state")
	var phases []string
	watched, _ := phase.Listen(ctx, func(name string) { phases = append(phases, name) })
	get(f.web.Snapshot(watched, "first"))(t)
	if !slices.Contains(phases, "storing memory") {
		t.Errorf("the phases were %q", phases)
	}
	var file bytes.Buffer
	must(t, f.ExportSnapshot(ctx, "first", &file))
	refused(t, second(f.ImportSnapshot(ctx, bytes.NewReader(file.Bytes()[:1<<20]), "cut")), "corrupt", "")
	get(f.ImportSnapshot(ctx, &file, "second"))(t)

	stages := map[string]bool{}
	ref, registry := privateRegistry(t)+"/team/warm:1", client.RegistryOptions{
		Login:    &client.Login{Username: registryUser, Password: registryPassword},
		Progress: func(p client.Progress) { stages[p.Stage] = true },
	}
	must(t, f.PushSnapshot(ctx, "second", ref, registry))
	refused(t, second(f.PullSnapshot(ctx, ref, "third", client.RegistryOptions{})), "unauthorized", "")
	get(f.PullSnapshot(ctx, ref, "third", registry))(t)
	must(t, f.RemoveSnapshot(ctx, "second"))
	if list := get(
		f.Snapshots(ctx),
	)(
		t,
	); len(list) != 2 || list[1].Name != "third" && list[0].Name != "third" || !stages["uploading"] ||
		!stages["downloading"] {
		t.Errorf("the snapshots are %+v, and the stages were %v", list, stages)
	}
	restored := get(f.Restore(ctx, "third", "", client.RestoreOptions{TTL: time.Hour}))(t)
	expect(t, restored, "cat /dev/shm/state", "warm")
	if get(restored.Info(ctx))(t).Expires.IsZero() {
		t.Error("the restored sandbox has no TTL")
	}
	must(t, restored.Remove(ctx))
}

func (f *fixture) testEveryRoute(t *testing.T) {
	ctx := t.Context()
	get(f.PullImage(ctx, "builtin", client.RegistryOptions{}))(t)
	unused := noisyImage(t)
	get(f.PullImage(ctx, unused, client.RegistryOptions{}))(t)
	must(t, f.RemoveImage(ctx, unused))
	get(f.Images(ctx))(t)
	get(f.Prune(ctx, client.PruneOptions{}))(t)

	// A stream is counted only once its connection has closed.
	var metrics string
	eventually(t, "the pulls are counted", func() bool {
		metrics = f.plain(t, http.MethodGet, wire.MetricsPath, "")
		return strings.Contains(metrics, `{code="ok",route="pullImage"}`)
	})
	wanted := []string{
		`kosa8_sandboxes{state="running"} 1`,
		`kosa8_sandbox_memory_bytes{kind="private",sandbox="web"} `,
	}
	for _, route := range wire.Routes {
		if route != wire.StopDaemon.Route {
			wanted = append(wanted, fmt.Sprintf(`kosa8_requests_total{code="ok",route=%q}`, route.ID))
		}
	}
	for _, line := range wanted {
		if !strings.Contains(metrics, "\n"+line) || strings.Contains(metrics, line+"0\n") {
			t.Errorf("the metrics lack %s", line)
		}
	}
	if strings.Contains(metrics, `kosa8_operation_duration_seconds_count{op="fork"} 0`) {
		t.Error("no fork was timed")
	}
}

func (f *fixture) testStopSaves(t *testing.T) {
	ctx := t.Context()
	var out transcript
	command := client.Shell(
		"mkfifo /tmp/ask /tmp/answer; echo ready; read word </tmp/ask; echo $word again >/tmp/answer",
	)
	command.Stdout = &out
	process := get(f.web.Spawn(ctx, command))(t)
	ended := make(chan error)
	go func() { ended <- second(process.Wait()) }()
	out.await(t, "ready")

	must(t, f.StopDaemon(ctx))
	refused(t, <-ended, "unavailable", "goes on")
	serve(t, f.options)
	expect(t, f.web, "echo hello >/tmp/ask; cat /tmp/answer", "hello again")
	must(t, f.web.Remove(ctx))
}
