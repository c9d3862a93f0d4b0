//go:build vm && linux

package sandbox

import (
	"bytes"
	"crypto/md5"
	"fmt"
	"math/rand/v2"
	"os"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"
)

// soakCount chooses between the count for `make test` and the one for `make soak`.
func soakCount(small, full int) int {
	if os.Getenv("KOSA8_SOAK") == "1" {
		return full
	}
	return small
}

// holdings is what a Manager at rest takes from the host, by kind.
type holdings map[string]int64

// The Go runtime keeps the threads and address ranges that it once needed, and a guest's pages drift.
var holdingsSlack = holdings{"own threads": 24, "mappings": 96, "heap bytes": 8 << 20, "guest memory bytes": 8 << 20}

func measureHoldings(t *testing.T, m *Manager) holdings {
	t.Helper()
	settle(t, m)
	runtime.GC()
	runtime.GC() // the second one empties pools
	var heap runtime.MemStats
	runtime.ReadMemStats(&heap)
	maps := get(os.ReadFile("/proc/self/maps"))(t)
	h := holdings{
		"goroutines":         int64(runtime.NumGoroutine()),
		"own threads":        int64(len(get(os.ReadDir("/proc/self/task"))(t))),
		"descriptors":        int64(len(get(os.ReadDir("/proc/self/fd"))(t))),
		"mappings":           int64(bytes.Count(maps, []byte("\n"))),
		"shared mappings":    int64(bytes.Count(maps, []byte(" rw-s "))),
		"heap bytes":         int64(heap.HeapAlloc),
		"guest memory bytes": helperMemory(t),
	}
	for _, p := range helperProcesses(t) {
		h["helpers"]++
		h["helper threads"] += int64(p.threads)
		descriptors, _ := os.ReadDir(fmt.Sprintf("/proc/%d/fd", p.pid)) // one that has ended has none
		h["helper descriptors"] += int64(len(descriptors))
	}
	for _, entry := range get(os.ReadDir(m.path(disksDir)))(t) {
		var stat syscall.Stat_t
		if syscall.Lstat(m.path(disksDir, entry.Name()), &stat) == nil {
			h["disk files"]++
			h["disk bytes"] += stat.Blocks * 512
		}
	}
	return h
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
			t.Errorf("%s, these have grown: %s", when, strings.Join(grown, "; "))
			return
		}
	}
}

// oneBusyMachine is what a machine may gain by working, however many forks lie behind it. Once busy, it gets event
// descriptors for its devices.
func oneBusyMachine(diskBytes int64) holdings {
	h := holdings{
		"descriptors": 11, "helper descriptors": 11, "goroutines": 5,
		"disk files": 3, "disk bytes": diskBytes, "guest memory bytes": 64 << 20,
	}
	if inFileMemory() { // there is no helper, and memory has the layers and mappings that docs/memory.md allows
		h["descriptors"] += h["helper descriptors"] + 16
		h["mappings"] = 8192
	}
	return h
}

// wantEverythingBack returns a check that removes every sandbox, and finds the host as it is now.
func wantEverythingBack(t *testing.T) (check func()) {
	m := manager(t)
	must(t, create(t, "warm", Config{}).Remove(t.Context()))
	before := measureHoldings(t, m)
	return func() {
		t.Helper()
		removeAll(m)
		wantNothing(t, m)
		wantHoldings(t, m, "after removing everything", before, nil)
	}
}

// While each fork is made, the parent is taking a stream from the host and writing it past its page cache.
func TestVMManyForksSoak(t *testing.T) {
	const blocksPerRound = 32
	ctx, m := t.Context(), manager(t)
	rounds, batch := soakCount(4, 200), soakCount(2, 5)
	everythingBack := wantEverythingBack(t)
	parent := create(t, "web", Config{})
	startCounter(t, parent)
	sh(t, parent, makeNever)
	input := newFeed(make(chan struct{}, rounds*blocksPerRound+1))
	awaitLoad := background(t, parent, "dd of=load bs=4k iflag=fullblock oflag=direct status=none", input, nil)
	input.blocks <- struct{}{}
	stream := make([]byte, cap(input.blocks)*feedBlock)
	get(rand.NewChaCha8([32]byte{}).Read(stream))(t)
	written := func() int {
		info, _ := parent.Stat(ctx, "load") // it is absent at first
		return int(info.Size)
	}
	eventually(t, "the load begins", func() bool { return written() > 0 })

	var base holdings
	drawn, unheld, start := map[string]bool{}, 0, time.Now()
	for round := range rounds {
		block := written()/feedBlock - 1
		for range blocksPerRound {
			input.blocks <- struct{}{}
		}
		result := get(parent.Fork(ctx, ForkOptions{Count: batch}))(t)
		if result.Warning != "" {
			unheld++
		}
		for i, child := range result.Sandboxes {
			// Identity, a process's memory, a timer, randomness, and the last block that had been written.
			output := sh(t, child.Sandbox, readName+"echo $name; "+addToCounter(i+1)+nap+fmt.Sprintf(
				"nap 0.001; read -n 18 random </proc/sys/kernel/random/uuid; echo $random; "+
					"printf '['; dd if=load bs=4k skip=%d count=1 iflag=direct status=none; printf ']'", block))
			rest, named := strings.CutPrefix(output, fmt.Sprintf("%s\n%d\n", child.Name, i+1))
			random, content, _ := strings.Cut(rest, "\n")
			if !named || drawn[random] || content != "["+string(stream[block*feedBlock:][:feedBlock])+"]" {
				t.Fatalf("child %d of round %d, %s, printed %.100q", i, round, child.Name, output)
			}
			drawn[random] = true
			must(t, child.Sandbox.Remove(ctx))
		}
		if round == 0 {
			base = measureHoldings(t, m)
		}
		if made := (round + 1) * batch; made%100 == 0 {
			t.Logf("%d forks in %v", made, time.Since(start))
		}
	}
	t.Logf("%d forks, made %d at a time, in %v; %d holds went unanswered", len(drawn), batch, time.Since(start), unheld)
	eventually(t, "the load has been written", func() bool { return written() == len(stream) })
	close(input.closed)
	awaitLoad()
	expect(t, parent, addToCounter(0)+"dd if=load bs=1M iflag=direct status=none | md5sum", fmt.Sprintf("0\n%x  -", md5.Sum(stream)))
	quietKernel(t, parent)
	wantHoldings(t, m, "after the forks", base, oneBusyMachine(int64(len(stream))+4<<20))
	everythingBack()
}

// Each link rewrites one file, so a disk whose layers did not merge would grow with the depth.
func TestVMDeepChainSoak(t *testing.T) {
	ctx, m, depth := t.Context(), manager(t), soakCount(6, 100)
	everythingBack := wantEverythingBack(t)
	s := create(t, "link", Config{})
	startCounter(t, s)
	startTickers(t, s)
	const rewrite = "dd of=cell bs=256k oflag=direct conv=sync,notrunc,fsync status=none <<E\n%d\nE\n"
	sh(t, s, fmt.Sprintf(rewrite, 0))

	var base holdings
	start := time.Now()
	for generation := 1; generation <= depth; generation++ {
		child := get(s.Fork(ctx, ForkOptions{Prefix: fmt.Sprintf("link%d-", generation)}))(t).Sandboxes[0].Sandbox
		must(t, s.Remove(ctx))
		s = child
		got := sh(t, s, "dd if=cell bs=4k count=1 iflag=direct status=none; "+fmt.Sprintf(rewrite, generation)+addToCounter(1)+
			"{ read a; read b; } </run/kosa8/identity; echo $a $b; "+awaitTicks)
		want := fmt.Sprintf("%d\n%d\nname=%s generation=%[2]d", generation-1, generation, s.Name())
		if got = strings.ReplaceAll(got, "\x00", ""); got != want {
			t.Fatalf("at depth %d got %q, want %q", generation, got, want)
		}
		if generation == 1 {
			base = measureHoldings(t, m)
		}
	}
	t.Logf("a chain %d deep in %v", depth, time.Since(start))
	for cpu := range testCPUs {
		ticks(t, s, cpu)
	}
	monotonic(t, s, time.Now())
	quietKernel(t, s)
	// The guest's journal is 4 MiB or more, and each sync moves on in it.
	wantHoldings(t, m, "at the end of the chain", base, oneBusyMachine(768<<10+int64(depth)*32<<10))
	everythingBack()
}
