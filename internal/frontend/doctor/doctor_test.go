package doctor

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/fstest"
	"time"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/internal/base/version"
)

func expect(t *testing.T, check Check, status Status, detail string) {
	t.Helper()
	if check.Status != status || !strings.Contains(check.Detail, detail) || (check.Err != nil) != (status == Failed) {
		t.Errorf("got %+v, want %s with %q", check, status, detail)
	}
}

func TestKernelSettings(t *testing.T) {
	kernel := func(values ...string) []Check {
		root := fstest.MapFS{}
		for i, value := range values {
			root[settings[i].path] = &fstest.MapFile{Data: []byte(value + "\n")}
		}
		return checkKernelSettings(root)
	}
	for i, check := range kernel("always [madvise] never", "1", "0", "1") {
		expect(t, check, OK, []string{"madvise", "1", "0", "1"}[i])
	}
	for i, check := range kernel("always madvise [never]", "2", "2", "2") {
		expect(t, check, Warning, []string{"echo madvise", "yama/ptrace_scope", "echo 1", "echo 0"}[i])
	}
	bare := kernel()
	expect(t, bare[0], Warning, "unsupported")
	expect(t, bare[1], OK, "unset")
}

func TestAHypervisorThatHangsIsReported(t *testing.T) {
	err := withTimeout(func() error { <-t.Context().Done(); return nil }, time.Millisecond)
	expect(t, checkHypervisor(err, daemonState{}), Failed, "did not answer")
}

func TestDaemonStates(t *testing.T) {
	unusable := errors.New("no KVM")
	running := client.Status{Running: true, PID: 7, Version: version.String()}
	lab, old := running, running
	lab.Lab, old.Version = true, "v0.0.0-old"

	expect(t, daemonState{}.check(true), OK, "not running")
	expect(t, daemonState{Status: running}.check(true), OK, "pid 7")
	expect(t, daemonState{Status: old}.check(true), Warning, "v0.0.0-old")
	expect(t, daemonState{err: errors.New("timed out")}.check(true), Failed, "timed out")
	expect(t, daemonState{Status: running, hypervisor: unusable}.check(true), Failed, "no KVM")
	expect(t, daemonState{Status: lab}.check(true), OK, "a lab serves the socket")
	expect(t, checkHypervisor(unusable, daemonState{Status: lab}), Warning, "in the lab")
	expect(t, checkHypervisor(unusable, daemonState{Status: running}), Failed, "no KVM")
}

func TestHome(t *testing.T) {
	dir := t.TempDir()
	if check := checkHome(filepath.Join(dir, "not", "yet")); !strings.Contains(check.Detail, "is free for") {
		t.Errorf("a home that is still to be made: %+v", check)
	}
	if entries, _ := os.ReadDir(dir); len(entries) != 0 {
		t.Errorf("the check made %v", entries)
	}
	file := filepath.Join(dir, "file")
	if err := os.WriteFile(file, nil, 0o600); err != nil {
		t.Fatal(err)
	}
	expect(t, checkHome(file), Failed, "KOSA8_HOME")
	expect(t, checkHome(filepath.Join(file, "below")), Failed, "KOSA8_HOME")
	expect(t, judgeSpace("disk", dir, 1<<20), Failed, "prune")
	expect(t, judgeSpace("disk", dir, 1<<30), Warning, "prune")
	expect(t, judgeSpace("disk", dir, 1<<40), OK, "1TiB")
}

func TestIsolationCheckFindsEachKindOfLeak(t *testing.T) {
	own, shared := func(i int) int { return i }, func(int) int { return 0 }
	for name, c := range map[string]struct {
		memory, file func(int) int
		sameRandom   bool
		sound        bool
	}{
		"sound":         {own, own, false, true},
		"shared memory": {shared, own, false, false},
		"shared files":  {own, shared, false, false},
		"same random":   {own, own, true, false},
	} {
		memory, files, draws := []string{"original", "original"}, []string{"original", "original"}, []int{0, 100}
		if c.sameRandom {
			draws[1] = 0
		}
		err := isolated([]string{"a", "b"}, func(i int, word string) (string, error) {
			output := fmt.Sprintln(memory[c.memory(i)], files[c.file(i)], draws[i])
			memory[c.memory(i)], files[c.file(i)] = word, word
			draws[i]++
			return output, nil
		})
		if (err == nil) != c.sound {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestWhatRealHostsMayDo(t *testing.T) {
	expect(t, judgeCreation(300*time.Microsecond), OK, "300µs")
	expect(t, judgeCreation(30*time.Millisecond), Warning, "favordynmods")
	expect(t, judgeNetwork(nil, "# 198.18.0.2\nnameserver 192.0.2.1\n"), OK, "no sign")
	expect(t, judgeNetwork(nil, "nameserver 198.18.0.2\n"), Warning, "--egress-allow 198.18.0.0/15")
	expect(t, judgeNetwork([]netip.Addr{netip.MustParseAddr("198.19.0.1")}, ""), Warning, "198.19.0.1")
	expect(t, daemonState{Status: client.Status{Landlock: 6, Seccomp: true}}.checkConfinement(), OK, "Landlock 6")
	expect(t, daemonState{Status: client.Status{Seccomp: true}}.checkConfinement(), Warning, "all your files")
	expect(t, daemonState{}.checkConfinement(), Warning, "none")
}
