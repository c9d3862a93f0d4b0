//go:build vm

package sandbox

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/base/atomicfile"
	"github.com/kosa8-vmm/kosa8/internal/dev/testimage"
	"github.com/kosa8-vmm/kosa8/internal/dev/vmtest"
	"github.com/kosa8-vmm/kosa8/snapshot"
)

// Every test machine has this shape, so that one boot serves the whole run.
const (
	testCPUs   = 2
	testMemory = 512 << 20
	testDisk   = 1 << 30
	// waitTimeout bounds a wait for something that must happen.
	waitTimeout = 90 * time.Second
)

var shared struct {
	m        *Manager
	template []byte
}

func TestMain(tests *testing.M) {
	code := tests.Run()
	if m := shared.m; m != nil {
		if err := m.Close(); err != nil {
			fmt.Fprintln(os.Stderr, "close the shared manager:", err)
			code = 1
		}
		os.RemoveAll(m.options.Home)
	}
	os.Exit(code)
}

// manager returns the Manager that tests share. They run one at a time, and each removes its sandboxes.
// It has testimage.Dev and testimage.Node already converted, so no test may prune it.
func manager(t testing.TB) *Manager {
	t.Helper()
	if shared.m == nil {
		home := get(os.MkdirTemp("", "kosa8-home-"))(t)
		testimage.Seed(t, filepath.Join(home, imagesDir))
		shared.m = get(Open(Options{Home: home, Bundle: vmtest.Bundle(t).Dir}))(t)
		reuseTemplate(t)
	}
	return shared.m
}

// newHome returns a home folder that has the shared Manager's stored template, so that it need not boot.
func newHome(t testing.TB) string {
	t.Helper()
	home := t.TempDir()
	m := openManager(t, home)
	importTemplate(t, m, exportTemplate(t))
	must(t, m.Close())
	return home
}

var testShape = shape{CPUs: testCPUs, Memory: testMemory}

func exportTemplate(t testing.TB) []byte {
	t.Helper()
	if m := manager(t); shared.template == nil {
		get(m.template(t.Context(), templateKey{shape: testShape}))(t).Release()
		m.saves.Wait()
		stored := get(m.chunks.Get(storedTemplate(vmtest.Bundle(t), testShape)))(t)
		defer stored.Close()
		var export bytes.Buffer
		must(t, stored.Export(t.Context(), &export))
		shared.template = export.Bytes()
	}
	return shared.template
}

func importTemplate(t testing.TB, m *Manager, export []byte) {
	t.Helper()
	key := storedTemplate(vmtest.Bundle(t), testShape)
	get(m.chunks.Import(t.Context(), key, bytes.NewReader(export), snapshot.ImportOptions{}))(t)
}

// reuseTemplate spares repeated runs the boot, if $KOSA8_TEST_TEMPLATES names a folder to keep the template in.
func reuseTemplate(t testing.TB) {
	dir := os.Getenv("KOSA8_TEST_TEMPLATES")
	if dir == "" {
		return
	}
	file := filepath.Join(dir, storedTemplate(vmtest.Bundle(t), testShape).Name)
	if export, err := os.ReadFile(file); err == nil {
		shared.template = export
		importTemplate(t, shared.m, export)
		return
	}
	must(t, atomicfile.WriteNoSync(file, exportTemplate(t)))
}

// openManager opens a Manager of the test's own, for tests that close it or fill its disk.
func openManager(t testing.TB, home string) *Manager {
	t.Helper()
	m := get(Open(Options{Home: home, Bundle: vmtest.Bundle(t).Dir}))(t)
	t.Cleanup(func() {
		removeAll(m)
		m.Close()
	})
	return m
}

// testConfig gives c the test shape.
func testConfig(c Config) Config {
	c.CPUs, c.Memory, c.Disk = testCPUs, testMemory, testDisk
	return c
}

// create makes a sandbox in the shared Manager. All of that Manager's sandboxes are removed when the test ends.
func create(t testing.TB, name string, c Config) *Sandbox {
	t.Helper()
	m := manager(t)
	t.Cleanup(func() { removeAll(m) })
	return get(m.Create(t.Context(), name, testConfig(c)))(t)
}

func removeAll(m *Manager) {
	if m.ctx.Err() == nil {
		for _, s := range m.all() {
			m.reap(s)
		}
		m.cleanups.Drain()
	}
}

// settle waits until the Manager's background saves, clean-ups and disk merges are done.
func settle(t testing.TB, m *Manager) {
	t.Helper()
	m.saves.Drain()
	m.cleanups.Drain()
	must(t, m.disks.Settle())
}

// try runs a script, and returns how it ended with its two streams together, trimmed.
func try(t testing.TB, s *Sandbox, script string) (Exit, string) {
	t.Helper()
	var output strings.Builder
	command := Shell(script)
	command.Stdout, command.Stderr, command.Timeout = &output, &output, waitTimeout
	exit, err := s.Exec(t.Context(), command)
	if err != nil {
		t.Fatalf("%s: %q: %v", s.Name(), script, err)
	}
	return exit, strings.TrimSpace(output.String())
}

// sh runs a script that must succeed, and returns its output, trimmed.
func sh(t testing.TB, s *Sandbox, script string) string {
	t.Helper()
	exit, output := try(t, s, script)
	if exit.Code != 0 {
		t.Fatalf("%s: %q exited with %d: %s", s.Name(), script, exit.Code, output)
	}
	return output
}

// expect runs a script that must print want.
func expect(t testing.TB, s *Sandbox, script, want string) {
	t.Helper()
	if got := sh(t, s, script); got != want {
		t.Fatalf("%s: %q printed %q, want %q", s.Name(), script, got, want)
	}
}

func fork(t testing.TB, s *Sandbox, count int) []*Sandbox {
	t.Helper()
	var children []*Sandbox
	for _, child := range get(s.Fork(t.Context(), ForkOptions{Count: count}))(t).Sandboxes {
		children = append(children, child.Sandbox)
	}
	return children
}

// startCounter starts a process that holds a number in its memory only. The command "count N" adds N to it, and
// prints the sum.
func startCounter(t testing.TB, s *Sandbox) {
	t.Helper()
	sh(t, s, `mkfifo /tmp/ask /tmp/answer
printf '#!/bin/sh\necho $1 >/tmp/ask; cat /tmp/answer\n' >/bin/count; chmod +x /bin/count
(sum=0; while read n </tmp/ask; do sum=$((sum+n)); echo $sum >/tmp/answer; done) >/dev/null 2>&1 &
echo $! >/tmp/counter.pid`)
}

// eventually waits for something that happens in the background.
func eventually(t testing.TB, what string, happened func() bool) {
	t.Helper()
	for end := time.Now().Add(waitTimeout); !happened(); time.Sleep(20 * time.Millisecond) {
		if time.Now().After(end) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}
