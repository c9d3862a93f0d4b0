package filemem

import (
	"bufio"
	"bytes"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

func filled(size int64, value byte) []byte { return bytes.Repeat([]byte{value}, int(size)) }

func TestForkWritesOnlyChangedPagesAndChildrenShareThem(t *testing.T) {
	atEachPageSize(t, func(t *testing.T, page int64) {
		for _, protects := range []bool{false, true} {
			parent := newMemory(t, 64<<20, t.TempDir())
			g := newGuest(t, parent, protects)
			g.write(0, filled(16<<20, 1))
			first := fork(t, parent)
			before, _ := diskUse(t, first)

			expect(t, parent, 0, append(filled(16<<20, 1), filled(8<<20, 0)...)) // reading changes nothing
			g.write(3*page, []byte{2})
			g.write(40<<20, []byte{2})
			write(t, parent, 10*page-1, []byte{3, 3})
			family := []*Memory{first, parent}
			for range 10 {
				child := fork(t, parent)
				newGuest(t, child, protects)
				expect(t, child, 10*page-2, []byte{1, 3, 3, 1})
				expect(t, child, 40<<20, []byte{2, 0})
				family = append(family, child)
			}
			// The file system may add some blocks of its own.
			if after, files := diskUse(t, family...); after-before > 8*page || files != 2 {
				t.Errorf("four changed pages took %d bytes, and there are %d files", after-before, files)
			}
			if private, shared, _, err := family[5].Usage(); err != nil || private != 0 || shared != 16<<20+page {
				t.Errorf("a child has %d private and %d shared bytes, %v", private, shared, err)
			}
			expect(t, first, 3*page, []byte{1})
		}
	})
}

func TestScatteredWritesCostOnlyTheirPagesUpToTheLimitOnRuns(t *testing.T) {
	const stride = 5
	size := (maxRuns/2 + 512) * stride * PageSize
	m := newMemory(t, size, t.TempDir())
	m.dir.inRAM = hostTracksPages // so that no gap is free
	for _, count := range []int64{2000, size / stride / PageSize} {
		for n := range count {
			write(t, m, n*stride*PageSize, []byte{1})
		}
		child := fork(t, m)
		newGuest(t, child, true)
		expect(t, child, (count-1)*stride*PageSize-1, []byte{0, 1, 0})
		if used, _ := diskUse(t, child); len(child.base.runs) > maxRuns ||
			hostTracksPages && count == 2000 && used > 2100*PageSize {
			t.Errorf("%d pages took %d bytes in %d runs", count, used, len(child.base.runs))
		}
	}
}

func TestCheckpointHasNoMapping(t *testing.T) {
	before, parent := mappings.Load(), newMemory(t, 4<<20, t.TempDir())
	write(t, parent, 5, []byte("stored"))
	expect(t, fork(t, fork(t, parent)), 5, []byte("stored"))
	if left := mappings.Load() - before; left != 0 {
		t.Errorf("memory that no VM uses has %d mappings", left)
	}
}

// hostMappings is how many mappings the host says that the view has, where it can say.
func hostMappings(v *View) (count int) {
	text, _ := os.ReadFile("/proc/self/maps")
	for line := range strings.Lines(string(text)) {
		var start uint64
		if _, err := fmt.Sscanf(line, "%x-", &start); err == nil && start-v.Address() < uint64(v.size) {
			count++
		}
	}
	return count
}

func TestEverythingStaysBoundedOverManyForks(t *testing.T) {
	const size, limit = 16 << 20, 300
	others := int64(spareMappings() - 12*limit)
	mappings.Add(others)
	defer mappings.Add(-others)
	atEachPageSize(t, func(t *testing.T, page int64) {
		random, want, files := rand.New(rand.NewPCG(1, 2)), make([]byte, size), openFiles(t)
		m := newMemory(t, size, t.TempDir())
		g := newGuest(t, m, false)
		for round := range 1000 {
			writes := 3
			if round%100 == 50 {
				writes = 1000
			}
			for range writes {
				at := random.Int64N(size)
				want[at] = byte(1 + round%255)
				g.write(at, want[at:at+1])
			}
			child := fork(t, m)
			if round%10 == 9 { // go one generation deeper
				m, child, g = child, m, newGuest(t, child, false)
			}
			child.Close()
			if used, _ := diskUse(t, m); used > 3*size || openFiles(t) > files+maxLayers ||
				round%10 == 0 && hostMappings(g.view) > limit {
				t.Fatalf(
					"fork %d: %d bytes on disk, %d files, %d mappings",
					round,
					used,
					openFiles(t)-files,
					hostMappings(g.view),
				)
			}
		}
		expect(t, m, 0, want)
	})
}

func TestRewrittenLayersAreDropped(t *testing.T) {
	const size = 8 << 20
	m := newMemory(t, size, t.TempDir())
	for round := range int64(12) { // each layer keeps one page alive
		write(t, m, round*PageSize, filled(size-round*PageSize, byte(1+round)))
		fork(t, m).Close()
		if used, _ := diskUse(t, m); used > 2*size {
			t.Fatalf("round %d: %d bytes on disk", round, used)
		}
	}
	for round := range int64(12) {
		expect(t, m, round*PageSize, filled(PageSize, byte(1+round)))
	}
}

func TestMergeStartsFromACloneAndClearsWhatIsStale(t *testing.T) {
	const size = 16 << 20
	m, clones := newMemory(t, size, t.TempDir()), 0
	m.dir.clone = func(dir string, from *os.File) (*os.File, error) {
		clones++
		return cloneByCopying(dir, from)
	}
	want := filled(size, 1)
	write(t, m, 0, want)
	old := fork(t, m)
	// So many scattered pages that most of the old layer must move, with one that becomes zeros.
	for at := int64(0); at < size; at += 3 * PageSize {
		want[at] = 2
		write(t, m, at, []byte{2})
	}
	clear(want[PageSize:][:PageSize])
	write(t, m, PageSize, filled(PageSize, 0))
	child := fork(t, m)
	newGuest(t, child, false)
	expect(t, child, 0, want)
	expect(t, old, 0, filled(size, 1))
	if PageSize == 4<<10 && clones != 1 {
		t.Errorf("%d clones were made", clones)
	}
}

func TestCrowdedProcessMapsOneCompactCopy(t *testing.T) {
	const size = 8 << 20
	m, want := newMemory(t, size, t.TempDir()), filled(size, 1)
	write(t, m, 0, want)
	fork(t, m)
	for at := int64(0); at < size; at += 8 * PageSize {
		want[at] = 2
		write(t, m, at, []byte{2})
	}
	others := int64(spareMappings() - 100)
	fork(t, m)
	mappings.Add(others)
	defer mappings.Add(-others)
	for range 2 { // the second time, the first compact copy is gone
		children := []*Memory{fork(t, m), fork(t, m)}
		for _, child := range children {
			if pieces := len(newGuest(t, child, true).mapped); pieces > minRuns {
				t.Errorf("a child has %d mappings", pieces)
			}
			expect(t, child, 0, want)
		}
		if !slices.Equal(children[0].base.layers, children[1].base.layers) {
			t.Error("each child has a copy of its own")
		}
		children[0].Close()
		children[1].Close()
	}
	mappings.Add(others)
	defer mappings.Add(-others)
	if _, err := fork(t, m).View(); fault.CodeOf(err) != fault.Exhausted {
		t.Errorf("with no mappings left: %v", err)
	}
}

func TestFailedForkLeavesTheParentAsItWas(t *testing.T) {
	for _, protects := range []bool{false, true} {
		dir := filepath.Join(t.TempDir(), "files")
		check(t, os.Mkdir(dir, 0o700))
		m := newMemory(t, 4<<20, dir)
		g := newGuest(t, m, protects)
		g.write(0, []byte("first"))
		check(t, os.Remove(dir))
		if _, err := m.Fork(); err == nil || !strings.Contains(err.Error(), dir) {
			t.Fatalf("a fork with nowhere to write gave %v", err)
		}
		g.write(1<<20, []byte("second"))
		check(t, os.Mkdir(dir, 0o700))
		child := fork(t, m)
		expect(t, child, 0, []byte("first"))
		expect(t, child, 1<<20, []byte("second"))
	}
}

func TestUnreadableFileIsAnErrorAndNoCrash(t *testing.T) {
	m := newMemory(t, 2<<20, t.TempDir())
	write(t, m, 0, []byte{1})
	child := fork(t, m)
	newGuest(t, child, false)
	check(t, child.base.layers[0].file.Truncate(0))
	one := []Extent{{Offset: 0, Length: 1}}
	if child.Gather([]byte{0}, one) == nil || child.Scatter([]byte{0}, one) == nil {
		t.Error("a page that the host cannot read was used")
	}
}

func TestKilledProcessLeavesNoFile(t *testing.T) {
	const variable = "KOSA8_TEST_FORK_IN"
	if dir := os.Getenv(variable); dir != "" {
		m := newMemory(t, 2<<20, dir)
		for n := 0; ; n++ {
			write(t, m, int64(n%100)*PageSize, []byte{1})
			fork(t, m).Close()
			fmt.Println("forked")
		}
	}
	dir := t.TempDir()
	child := exec.Command(os.Args[0], "-test.run=^TestKilledProcessLeavesNoFile$")
	child.Env = append(os.Environ(), variable+"="+dir)
	output, err := child.StdoutPipe()
	check(t, err)
	check(t, child.Start())
	line, _ := bufio.NewReader(output).ReadString('\n')
	check(t, child.Process.Kill())
	if err := child.Wait(); err == nil || line != "forked\n" {
		t.Fatalf("the child said %q and ended with %v", line, err)
	}
	// Where files are born with a name, one can be left until the next process forks there.
	if !hostTracksPages {
		(&folder{path: dir}).sweep()
	}
	if left, err := os.ReadDir(dir); err != nil || len(left) > 0 {
		t.Errorf("left behind: %v, %v", left, err)
	}
}

func TestFirstForkSweepsOnlyOurNames(t *testing.T) {
	dir := t.TempDir()
	ours, theirs := tempName(dir), filepath.Join(dir, namePrefix+"notes")
	check(t, os.WriteFile(ours, nil, 0o600))
	check(t, os.WriteFile(theirs, nil, 0o600))
	m := newMemory(t, 2<<20, dir)
	m.dir.create = func(dir string) (*os.File, error) { return openAndRemove(tempName(dir), os.O_CREATE|os.O_EXCL) }
	write(t, m, 0, []byte{1})
	expect(t, fork(t, m), 0, []byte{1})
	if left, err := filepath.Glob(dir + "/*"); err != nil || !slices.Equal(left, []string{theirs}) {
		t.Errorf("the folder has %v, %v", left, err)
	}
}
