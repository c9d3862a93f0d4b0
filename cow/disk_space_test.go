package cow

import (
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"syscall"
	"testing"
)

// wantDiskUse waits for the background work, and checks the data files of a real folder.
func wantDiskUse(t *testing.T, s *DiskStore, dir string, maxFiles int, maxBytes int64) {
	t.Helper()
	diskMust(t, s.Settle())
	files, err := filepath.Glob(filepath.Join(dir, "*"+dataSuffix))
	diskMust(t, err)
	var used int64
	for _, path := range files {
		var stat syscall.Stat_t
		diskMust(t, syscall.Stat(path, &stat))
		used += stat.Blocks * 512
	}
	const overhead = 16 << 10 // the file system's own records
	if len(files) > maxFiles || used > maxBytes+int64(len(files))*overhead {
		t.Fatalf("%d files use %d bytes; want at most %d and %d", len(files), used, maxFiles, maxBytes)
	}
}

func wantEmptyDiskStore(t *testing.T, s *DiskStore, dir string) {
	t.Helper()
	diskMust(t, s.Settle())
	if files, err := os.ReadDir(dir); err != nil || len(files) != 1 || s.files.open.Len() != 0 {
		t.Errorf("%d descriptors and the files %v remain; error %v", s.files.open.Len(), files, err)
	}
}

func liveHeapBytes() int64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}

func TestThousandDiskForksStayBounded(t *testing.T) {
	dir := t.TempDir()
	s := testDiskStore(t, dir)
	d := newTestDisk(t, s, 16<<30)
	diskMust(t, d.SetName("parent"), fillDisk(d, 0, 1<<20, 0xff))
	before := liveHeapBytes()
	for i := range int64(1000) {
		off := i % 64 * 16384
		diskMust(t, fillDisk(d, off, 16384, byte(i)))
		child := forkTestDisk(t, d)
		diskMust(t, checkDiskFill(child, off, 16384, byte(i)), fillDisk(child, i<<20, 4096, 7), child.Close())
		if i%250 == 0 {
			diskMust(t, d.Flush())
		}
		if i%100 == 99 {
			wantDiskUse(t, s, dir, 2, 2<<20) // what was last flushed, and what came since
		}
	}
	if grown := liveHeapBytes() - before; grown > 256<<10 {
		t.Errorf("the heap grew by %d bytes", grown)
	}
	diskMust(t, d.Flush())
	wantDiskUse(t, s, dir, 1, 1<<20)
	diskMust(t, d.Close(), s.Remove("parent"))
	wantEmptyDiskStore(t, s, dir)
}

func TestDeepDiskChainMergesAsAncestorsGo(t *testing.T) {
	const depth = maxOpenLayers + 50
	dir := t.TempDir()
	s := testDiskStore(t, dir)
	chain := []*Disk{newTestDisk(t, s, 1<<30)}
	for i := range int64(depth) {
		diskMust(t, fillDisk(chain[i], i*4096, 8192, byte(i)))
		chain = append(chain, forkTestDisk(t, chain[i]))
	}
	checkLast := func() {
		for i := range int64(depth) {
			diskMust(t, checkDiskFill(chain[depth], i*4096, 4096, byte(i)))
		}
	}
	checkLast()
	if n := s.files.open.Len(); n > maxOpenLayers {
		t.Errorf("%d descriptors are open", n)
	}
	for _, d := range chain[:depth] {
		diskMust(t, d.Close())
	}
	checkLast()
	wantDiskUse(t, s, dir, 1, (depth+1)*4096)
	checkLast()
	diskMust(t, chain[depth].Close())
	wantEmptyDiskStore(t, s, dir)
}

func TestDiscardAndOverwriteFreeSpace(t *testing.T) {
	const mib = 1 << 20
	for _, flushing := range []bool{false, true} {
		dir := t.TempDir()
		s := testDiskStore(t, dir)
		d := newTestDisk(t, s, 1<<30)
		sync := func() error {
			if flushing {
				return d.Flush()
			}
			return nil
		}
		diskMust(t, fillDisk(d, 0, 10*mib, 1), d.Discard(8*mib, 2*mib), sync())
		wantDiskUse(t, s, dir, 1, 8*mib)

		child := forkTestDisk(t, d)
		diskMust(t, d.Discard(7*mib, mib), sync(), s.Settle(), checkDiskFill(child, 0, 8*mib, 1), child.Close())
		wantDiskUse(t, s, dir, 2, 7*mib)

		// From here on the data is in a frozen layer, beneath one that is never frozen.
		diskMust(t, d.Discard(6*mib, mib), sync())
		wantDiskUse(t, s, dir, 2, 6*mib)
		diskMust(t, fillDisk(d, 0, 5*mib, 2), sync())
		wantDiskUse(t, s, dir, 2, 6*mib)
		diskMust(t, checkDiskFill(d, 0, 5*mib, 2), checkDiskFill(d, 5*mib, mib, 1), checkDiskFill(d, 6*mib, 4*mib, 0))
	}
}

func TestDiscardFreesSpaceOnceLayersHaveMerged(t *testing.T) {
	dir := t.TempDir()
	s := testDiskStore(t, dir)
	d := newTestDisk(t, s, 1<<30)
	diskMust(t, fillDisk(d, 0, 1<<20, 1))
	old := forkTestDisk(t, d)
	diskMust(t, fillDisk(d, 1<<20, 4096, 2), forkTestDisk(t, d).Close(), d.Discard(0, 1<<20), s.Settle(), old.Close())
	wantDiskUse(t, s, dir, 2, 4096)
}

func TestRemovedDiskIsWholeIfPowerLossBringsItBack(t *testing.T) {
	host := newSimHost()
	s := simDiskStore(t, host)
	d := newTestDisk(t, s, 1<<20)
	diskMust(t, fillDisk(d, 0, 8192, 1))
	old := forkTestDisk(t, d)
	diskMust(t, old.SetName("old"), old.Flush(), old.Close(), fillDisk(d, 0, 8192, 2), d.Flush(), s.Settle())
	var crashes []*simHost
	luck := rand.New(rand.NewPCG(1, 1))
	host.before = func(string) error {
		for range 20 {
			crashes = append(crashes, host.afterPowerLoss(luck))
		}
		return nil
	}
	diskMust(t, s.Remove("old"), s.Settle())
	for _, crashed := range crashes {
		if s := simDiskStore(t, crashed); len(s.Names()) > 0 {
			diskMust(t, checkDiskFill(openTestDisk(t, s, "old"), 0, 8192, 1))
		}
	}
}

func TestMapFileIsCompacted(t *testing.T) {
	host := newSimHost()
	d := newTestDisk(t, simDiskStore(t, host), 1<<20)
	for range 3 * spareMapEntries {
		diskMust(t, fillDisk(d, 0, 4096, 1), d.Flush(), d.Discard(0, 4096), d.Flush())
	}
	if used := host.used(); used > 2*spareMapEntries*mapEntrySize {
		t.Errorf("an empty disk uses %d bytes", used)
	}
}

func TestUnflushedClustersAreFreedAfterCrash(t *testing.T) {
	host := newSimHost()
	s := simDiskStore(t, host)
	d := newTestDisk(t, s, 1<<30)
	diskMust(t, d.SetName("d"), fillDisk(d, 0, 4096, 1), d.Flush(), fillDisk(d, 4096, 1<<20, 2), s.Settle())
	crashed := host.afterKill()
	diskMust(t, simDiskStore(t, crashed).Settle())
	if used := crashed.used(); used > 8192 {
		t.Errorf("%d bytes are in use", used)
	}
}

func BenchmarkDiskFork(b *testing.B) {
	d := newTestDisk(b, testDiskStore(b, b.TempDir()), 16<<30)
	diskMust(b, fillDisk(d, 0, 64<<20, 1))
	for b.Loop() {
		child, err := d.Fork()
		if err != nil || child.Close() != nil {
			b.Fatal(err)
		}
	}
}

// Every layer touches every chunk, and every ancestor stays open, so that nothing merges.
func BenchmarkDiskRead(b *testing.B) {
	const size = 64 << 20
	for _, depth := range []int64{1, 50} {
		d := newTestDisk(b, testDiskStore(b, b.TempDir()), size)
		diskMust(b, fillDisk(d, 0, size, 1))
		for i := range depth - 1 {
			d = forkTestDisk(b, d)
			for off := i * 4096; off < size; off += chunkSize {
				diskMust(b, fillDisk(d, off, 4096, 2))
			}
		}
		for _, n := range []int64{4096, 1 << 20} {
			b.Run(fmt.Sprintf("depth=%d/bytes=%d", depth, n), func(b *testing.B) {
				b.SetBytes(n)
				for p, off := make([]byte, n), int64(0); b.Loop(); off = (off + 37*n) % size {
					if _, err := d.ReadAt(p, off); err != nil {
						b.Fatal(err)
					}
				}
			})
		}
	}
}
