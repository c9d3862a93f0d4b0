package cow

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

var _ RAM = (*Disk)(nil)

func diskMust(t testing.TB, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func wantDiskCode(t *testing.T, err error, code fault.Code) {
	t.Helper()
	if fault.CodeOf(err) != code {
		t.Errorf("got %v, want code %s", err, code)
	}
}

func testDiskStore(t testing.TB, dir string) *DiskStore {
	t.Helper()
	s, err := OpenDiskStore(dir)
	diskMust(t, err)
	t.Cleanup(func() { diskMust(t, s.Close()) })
	return s
}

func simDiskStore(t testing.TB, host *simHost) *DiskStore {
	t.Helper()
	s, err := openDiskStore(host)
	diskMust(t, err)
	t.Cleanup(func() { s.Close() })
	return s
}

func newTestDisk(t testing.TB, s *DiskStore, size int64) *Disk {
	t.Helper()
	d, err := s.New(size)
	diskMust(t, err)
	return d
}

func openTestDisk(t testing.TB, s *DiskStore, name string) *Disk {
	t.Helper()
	d, err := s.Open(name)
	diskMust(t, err)
	return d
}

func forkTestDisk(t testing.TB, d *Disk) *Disk {
	t.Helper()
	child, err := d.Fork()
	diskMust(t, err)
	return child
}

func fillDisk(d *Disk, off, n int64, value byte) error {
	_, err := d.WriteAt(bytes.Repeat([]byte{value}, int(n)), off)
	return err
}

func checkDiskFill(d *Disk, off, n int64, value byte) error {
	got := bytes.Repeat([]byte{^value}, int(n))
	if _, err := d.ReadAt(got, off); err != nil {
		return err
	}
	if bytes.Count(got, []byte{value}) != len(got) {
		return fmt.Errorf("the %d bytes at %d are not all %d; the first is %d", n, off, value, got[0])
	}
	return nil
}

// countOperations returns a function that reports the host's operations since it was last called.
func countOperations(host *simHost) func() []string {
	var ops []string
	host.locked(func() { host.before = func(op string) error { ops = append(ops, op); return nil } })
	return func() (seen []string) {
		host.locked(func() { seen, ops = ops, nil })
		return seen
	}
}

func TestDiskMatchesBytesAtAnyAlignment(t *testing.T) {
	const size = 3*chunkSize + 1234
	for _, over := range []bool{false, true} {
		s, r := testDiskStore(t, t.TempDir()), rand.New(rand.NewPCG(5, 5))
		noise := rand.NewChaCha8([32]byte{})
		d, want, base := newTestDisk(t, s, size), make([]byte, size), []byte(nil)
		if over {
			base = make([]byte, 2*chunkSize+77)
			_, _ = noise.Read(base)
			copy(want, base)
			var err error
			d, err = s.NewOver(bytes.NewReader(base), size)
			diskMust(t, err)
		}
		span := func() (off, n int64) {
			off = r.Int64N(size)
			return off, min(size-off, r.Int64N(2<<r.IntN(22)))
		}
		for range 300 {
			switch off, n := span(); r.IntN(6) {
			case 0:
				clear(want[off : off+n])
				diskMust(t, d.Discard(off, n))
			case 1:
				if child := forkTestDisk(t, d); r.IntN(2) == 0 {
					diskMust(t, fillDisk(child, off, n, 1), child.Close())
				}
			default:
				_, _ = noise.Read(want[off : off+n])
				_, err := d.WriteAt(want[off:off+n], off)
				diskMust(t, err)
			}
			off, n := span()
			got := bytes.Repeat([]byte{1}, int(n))
			if _, err := d.ReadAt(got, off); err != nil || !bytes.Equal(got, want[off:off+n]) {
				t.Fatalf("%d bytes at %d are wrong; error %v", n, off, err)
			}
		}
		extents, err := d.Extents()
		diskMust(t, err, d.Flush(), s.Settle())
		got, end := make([]byte, size), int64(-1)
		for _, e := range extents {
			if e.Offset <= end {
				t.Fatalf("extents touch or are out of order: %v", extents)
			}
			end = e.Offset + e.Length
			_, err := d.ReadAt(got[e.Offset:end], e.Offset)
			diskMust(t, err)
		}
		if !bytes.Equal(got, want) {
			t.Errorf("the extents do not hold the disk (over a base: %v)", over)
		}
	}
}

func TestDiskExtentsOmitDiscardedClusters(t *testing.T) {
	d := newTestDisk(t, testDiskStore(t, t.TempDir()), 1<<40)
	diskMust(t, fillDisk(d, chunkSize-8192, 16384, 1), fillDisk(d, 1<<40-1, 1, 1))
	child := forkTestDisk(t, d)
	diskMust(t, child.Discard(0, chunkSize-4096))
	got, err := child.Extents()
	if want := []Extent{
		{Offset: chunkSize - 4096, Length: 12288},
		{Offset: 1<<40 - 4096, Length: 4096},
	}; err != nil ||
		!slices.Equal(got, want) {
		t.Errorf("got %v, %v; want %v", got, err, want)
	}
}

func TestDiskDoesNoNeedlessIO(t *testing.T) {
	host := newSimHost()
	s := simDiskStore(t, host)
	seen := countOperations(host)
	expect := func(what string, want ...string) {
		t.Helper()
		if got := seen(); !slices.Equal(got, want) {
			t.Errorf("%s did %v, want %v", what, got, want)
		}
	}
	d := newTestDisk(t, s, 1<<30)
	diskMust(t, d.Discard(0, 1<<30), checkDiskFill(d, 0, 4096, 0), d.Flush())
	expect("an empty disk")
	diskMust(t, fillDisk(d, 0, 2*chunkSize, 1))
	expect("the first write", "open", "write")
	head := d.head
	for range 100 {
		d = forkTestDisk(t, d)
	}
	diskMust(t, s.Settle())
	expect("forking")
	if d.head != head {
		t.Error("forking an unwritten disk added a layer")
	}
	for i := range int64(50) {
		diskMust(t, fillDisk(d, 3*chunkSize+i*4096, 4096, 2))
		expect("a page written after a fork", "open", "write")
		d = forkTestDisk(t, d)
	}
	diskMust(t, checkDiskFill(d, 512, 2*chunkSize-512, 1))
	expect("a long read at depth 50", "read")
	diskMust(t, fillDisk(d, 0, 4096, 3), d.Flush())
	seen()
	diskMust(t, d.Flush())
	expect("a second flush")
	diskMust(t, fillDisk(d, 0, 512, 4), d.Flush())
	expect("a flushed overwrite", "write", "sync")
}

func TestDiskWorksWhileFlushWaits(t *testing.T) {
	host := &stallingHost{newSimHost(), make(chan struct{}), make(chan struct{})}
	s, err := openDiskStore(host)
	diskMust(t, err)
	d := newTestDisk(t, s, 1<<20)
	diskMust(t, fillDisk(d, 0, 4096, 1))
	flushed := make(chan error)
	go func() { flushed <- d.Flush() }()
	<-host.stalled
	child := forkTestDisk(t, d)
	diskMust(t, fillDisk(d, 0, 4096, 2), checkDiskFill(child, 0, 4096, 1), child.SetName("child"))
	close(host.resume)
	diskMust(t, <-flushed, s.Close())
}

// A stallingHost makes syncs of the folder wait.
type stallingHost struct {
	*simHost
	stalled, resume chan struct{}
}

func (h *stallingHost) sync() error {
	select {
	case h.stalled <- struct{}{}:
		<-h.resume
	case <-h.resume:
	}
	return h.simHost.sync()
}

func TestDiskRefusesBadCalls(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "a", "b")
	s := testDiskStore(t, dir)
	errOf := func(_ any, err error) error { return err }
	d, other := newTestDisk(t, s, 8192), newTestDisk(t, s, 8192)
	over, err := s.NewOver(strings.NewReader("x"), 512)
	diskMust(t, err, d.SetName("d"), fillDisk(d, 0, 1, 1), d.Flush())
	for _, err := range []error{
		errOf(OpenDiskStore("")), errOf(s.New(0)), errOf(s.New(maxDiskSize + 1)), errOf(s.NewOver(nil, 1)),
		fillDisk(d, -1, 1, 0), fillDisk(d, 8192, 1, 0), fillDisk(d, math.MaxInt64, 2, 0), checkDiskFill(d, -1, 1, 0),
		d.Discard(1, math.MaxInt64), d.Discard(0, -1), over.SetName("over"),
		other.SetName(""), other.SetName("../x"), other.SetName("Upper"), other.SetName(strings.Repeat("x", 129)),
	} {
		wantDiskCode(t, err, fault.Invalid)
	}
	wantDiskCode(t, other.SetName("d"), fault.Exists)
	wantDiskCode(t, errOf(s.Open("none")), fault.NotFound)
	wantDiskCode(t, s.Remove("none"), fault.NotFound)
	if n, err := d.ReadAt(make([]byte, 100), 8190); n != 2 || !errors.Is(err, io.EOF) {
		t.Errorf("a read past the end gave %d, %v", n, err)
	}
	diskMust(t, other.Close(), other.Close())
	for _, err := range []error{
		errOf(OpenDiskStore(dir)), errOf(s.Open("d")), d.SetName("again"),
		fillDisk(other, 0, 1, 0), checkDiskFill(other, 0, 1, 0), other.Discard(0, 1), other.Flush(),
		other.SetName("x"), errOf(other.Fork()), errOf(other.Extents()),
	} {
		wantDiskCode(t, err, fault.WrongState)
	}
	diskMust(t, s.Close())
	for _, err := range []error{errOf(s.New(1)), errOf(s.Open("d")), s.Remove("d"), fillDisk(d, 0, 1, 0)} {
		wantDiskCode(t, err, fault.WrongState)
	}
	files, _ := filepath.Glob(filepath.Join(dir, "*"))
	for _, path := range append(files, dir) {
		if info, err := os.Stat(path); err != nil || info.Mode()&0o077 != 0 {
			t.Errorf("%s is not private: %v", path, err)
		}
	}
}

func TestFullHostFailsOnlyThatCall(t *testing.T) {
	host := newSimHost()
	s := simDiskStore(t, host)
	limit := func(spare int64) { host.locked(func() { host.capacity = host.used() + spare }) }
	d := newTestDisk(t, s, 1<<20)
	diskMust(t, d.SetName("d"), fillDisk(d, 0, 64<<10, 1), d.Flush())
	child := forkTestDisk(t, d)
	diskMust(t, fillDisk(d, 64<<10, 64<<10, 2), s.Settle())

	limit(6000)
	wantDiskCode(t, fillDisk(d, 0, 64<<10, 3), fault.Exhausted)
	wantDiskCode(t, d.Flush(), fault.Exhausted)
	wantDiskCode(t, child.SetName("child"), fault.Exhausted)
	diskMust(t, checkDiskFill(d, 0, 64<<10, 1), checkDiskFill(d, 64<<10, 64<<10, 2))
	var crashed *simHost
	host.locked(func() { crashed = host.afterKill(); crashed.capacity = 1 })
	diskMust(t, checkDiskFill(openTestDisk(t, simDiskStore(t, crashed), "d"), 0, 64<<10, 1))

	// There is room to flush, but not to merge. The merge gives back what it took.
	limit(16 << 10)
	diskMust(t, d.Flush(), child.Close(), d.Close())
	wantDiskCode(t, s.Settle(), fault.Exhausted)
	d = openTestDisk(t, s, "d")
	diskMust(t, fillDisk(d, 512<<10, 8192, 4))

	limit(1 << 20)
	diskMust(t, s.Settle(), checkDiskFill(d, 0, 64<<10, 1), checkDiskFill(d, 64<<10, 64<<10, 2), d.Flush())
}

func TestFailedDataSyncIsNotForgotten(t *testing.T) {
	host := newSimHost()
	d := newTestDisk(t, simDiskStore(t, host), 1<<20)
	diskMust(t, fillDisk(d, 0, 4096, 1))
	host.locked(func() {
		host.before = func(string) error { host.before = nil; return syscall.EIO }
	})
	for range 2 {
		if err := d.Flush(); !errors.Is(err, syscall.EIO) {
			t.Errorf("Flush gave %v after the host may have dropped data", err)
		}
	}
}

func TestDiskWorksWithoutHolePunching(t *testing.T) {
	w := newDiskWorld(t, rand.New(rand.NewPCG(9, 0)).IntN)
	w.host.before = func(op string) error {
		if op == "punch" {
			return syscall.ENOTSUP
		}
		return nil
	}
	for range 400 {
		w.step()
	}
	w.finish()
}

func TestDisksUnderConcurrentUse(t *testing.T) {
	dir := t.TempDir()
	s := testDiskStore(t, dir)
	s.files.limit = 3
	const workers, rounds, region = 4, 40, 5 * 4096
	d := newTestDisk(t, s, workers*region)
	diskMust(t, d.SetName("shared"))
	round := func(worker int64, value byte) error {
		off, name := worker*region, fmt.Sprint("fork-", worker)
		if err := errors.Join(
			d.Discard(off, region),
			checkDiskFill(d, off, region, 0),
			fillDisk(d, off, region, value),
		); err != nil {
			return err
		}
		child, err := d.Fork()
		if err != nil {
			return err
		}
		if value%4 == 0 {
			err = errors.Join(child.SetName(name), d.Flush(), child.Flush(), s.Remove(name))
		}
		_, extentsErr := d.Extents()
		return errors.Join(err, extentsErr, checkDiskFill(child, off, region, value),
			fillDisk(child, 0, workers*region, 0xff), checkDiskFill(d, off, region, value), child.Close())
	}
	var group sync.WaitGroup
	for worker := range int64(workers) {
		group.Go(func() {
			for value := byte(1); value <= rounds; value++ {
				if err := round(worker, value); err != nil {
					t.Error(err)
					return
				}
			}
		})
	}
	group.Wait()
	diskMust(t, s.Close())
	diskMust(t, checkDiskFill(openTestDisk(t, testDiskStore(t, dir), "shared"), 0, workers*region, rounds))
}

func TestDiskStoreClosesUnderLoad(t *testing.T) {
	for range 30 {
		host := newSimHost()
		s := simDiskStore(t, host)
		var started, ended sync.WaitGroup
		for i := range 3 {
			d, name := newTestDisk(t, s, 1<<20), fmt.Sprint("d", i)
			started.Add(1)
			ended.Go(func() {
				started.Done()
				for range 20 {
					_, err := d.Fork()
					for _, err := range []error{
						err, fillDisk(d, 0, 4096, 1), d.SetName(name), d.Flush(), s.Remove(name),
					} {
						if err != nil {
							wantDiskCode(t, err, fault.WrongState)
						}
					}
				}
			})
		}
		started.Wait()
		diskMust(t, s.Close())
		seen := countOperations(host)
		ended.Wait()
		if ops := seen(); len(ops) > 0 || host.handles != 0 {
			t.Fatalf("after Close: operations %v, %d descriptors", ops, host.handles)
		}
	}
}
