//go:build vm

package sandbox

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"
)

// holdings is what a Manager at rest takes from the host, by kind.
type holdings map[string]int64

// The Go runtime keeps the threads and address ranges that it once needed, and a guest's pages drift.
var holdingsSlack = holdings{"own threads": 24, "mappings": 96, "heap bytes": 8 << 20, "guest memory bytes": 8 << 20}

// measureHoldings is the one leak counter. Without /proc, it counts only goroutines, the heap and the disks.
func measureHoldings(t *testing.T, m *Manager) holdings {
	t.Helper()
	settle(t, m)
	runtime.GC() // with the one in liveHeap, this empties pools
	h := holdings{"heap bytes": int64(liveHeap()), "goroutines": int64(runtime.NumGoroutine())}
	for _, entry := range get(os.ReadDir(m.path(disksDir)))(t) {
		var stat syscall.Stat_t
		if syscall.Lstat(m.path(disksDir, entry.Name()), &stat) == nil {
			h["disk files"]++
			h["disk bytes"] += stat.Blocks * 512
		}
	}
	if runtime.GOOS != "linux" {
		return h
	}
	maps := get(os.ReadFile("/proc/self/maps"))(t)
	h["mappings"] = int64(bytes.Count(maps, []byte("\n")))
	h["shared mappings"] = int64(bytes.Count(maps, []byte(" rw-s ")))
	h["own threads"], h["guest memory bytes"] = int64(len(get(os.ReadDir("/proc/self/task"))(t))), helperMemory(t)
	for _, target := range openFiles(t) {
		switch filepath.Dir(target) {
		case m.path(disksDir):
			h["open disk layers"]++
		case m.path(scratchDir):
			h["open memory layers"]++
		default:
			h["descriptors"]++
		}
	}
	for _, p := range helperProcesses(t) {
		h["helpers"]++
		h["helper threads"] += int64(p.threads)
		descriptors, _ := os.ReadDir(fmt.Sprintf("/proc/%d/fd", p.pid)) // one that has ended has none
		h["helper descriptors"] += int64(len(descriptors))
	}
	return h
}

func liveHeap() uint64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return stats.HeapAlloc
}

func openFiles(t *testing.T) (targets []string) {
	for _, file := range get(filepath.Glob("/proc/self/fd/*"))(t) {
		if target, err := os.Readlink(file); err == nil { // or it was the listing's own
			targets = append(targets, target)
		}
	}
	return targets
}

// wantHoldings waits, because goroutines and descriptors go a moment after what they served.
func wantHoldings(t *testing.T, m *Manager, when string, base, allowed holdings) {
	t.Helper()
	for end := time.Now().Add(3 * time.Second); ; time.Sleep(200 * time.Millisecond) {
		now := measureHoldings(t, m)
		var grown []string
		for kind, amount := range now {
			if amount > base[kind]+allowed[kind]+holdingsSlack[kind] {
				grown = append(grown, fmt.Sprintf("%s from %d to %d", kind, base[kind], amount))
			}
		}
		if len(grown) == 0 {
			t.Logf("%s: %v, from %v", when, now, base)
			return
		}
		if time.Now().After(end) {
			t.Errorf("%s, these have grown: %s\nopen now: %q", when, strings.Join(grown, "; "), openFiles(t))
			return
		}
	}
}

// baseline measures once every running machine has its ioeventfds and irqfds. A machine gets them after 64 device
// exits, which would otherwise fall on either side of the count, and each request here takes at least one.
func baseline(t *testing.T, m *Manager) holdings {
	t.Helper()
	for _, s := range m.all() {
		for i := 0; i < 64 && s.Info().State == Running; i++ {
			get(s.Stat(t.Context(), "/"))(t)
		}
	}
	return measureHoldings(t, m)
}

// wantNoGrowth returns a check that the host holds no more than it does now, apart from what is allowed.
func wantNoGrowth(t *testing.T, m *Manager, allowed holdings) (check func()) {
	t.Helper()
	before := baseline(t, m)
	return func() {
		t.Helper()
		wantHoldings(t, m, "since the baseline", before, allowed)
	}
}

func inFileMemory() bool { return os.Getenv("KOSA8_MEMORY") == "file" }

// afterForks is what a machine gains for good by being forked, even if the forks fail or are removed. No descriptor
// of any other kind, helper or goroutine is among it.
func afterForks(forks, diskBytes int64) holdings {
	// A fork freezes the disk's top layer, and the guest's next write begins another: a data file and its map. Merging
	// then keeps the chain at that length. The guest also touches new pages as it runs.
	h := holdings{"open disk layers": 1, "disk files": 2, "disk bytes": diskBytes, "guest memory bytes": 64 << 20}
	if inFileMemory() {
		// The parent goes on from the layer that each fork wrote, and maps it over its memory, up to the limits in
		// docs/memory.md. Those are its RAM, so it cannot give them back.
		h["open memory layers"], h["mappings"] = min(forks, 16), 8192
	}
	return h
}

type hostProcess struct {
	pid, parent, session, threads int
	zombie                        bool
}

func hostProcesses(t testing.TB, match func(hostProcess) bool) (found []hostProcess) {
	t.Helper()
	for _, file := range get(filepath.Glob("/proc/[0-9]*/stat"))(t) {
		stat, err := os.ReadFile(file)
		if err != nil || len(stat) == 0 {
			continue // it has ended
		}
		fields := strings.Fields(string(stat[bytes.LastIndexByte(stat, ')')+1:]))
		number := func(text string) int { return get(strconv.Atoi(text))(t) }
		p := hostProcess{
			number(filepath.Base(filepath.Dir(file))),
			number(fields[1]),
			number(fields[3]),
			number(fields[17]),
			fields[0] == "Z",
		}
		if match(p) {
			found = append(found, p)
		}
	}
	return found
}

func helperProcesses(t testing.TB) []hostProcess {
	t.Helper()
	return hostProcesses(t, func(p hostProcess) bool { return p.parent == os.Getpid() })
}

// helperMemory is what all machines, checkpoints and templates cost the host, with shared pages counted once.
func helperMemory(t testing.TB) (total int64) {
	t.Helper()
	for _, p := range helperProcesses(t) {
		rollup, _ := os.ReadFile(fmt.Sprintf("/proc/%d/smaps_rollup", p.pid)) // one that has ended costs nothing
		if _, rest, found := strings.Cut(string(rollup), "\nPss:"); found {
			total += get(strconv.ParseInt(strings.Fields(rest)[0], 10, 64))(t) << 10
		}
	}
	return total
}
