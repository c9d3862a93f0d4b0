package hugepage

import (
	"bytes"
	"errors"
	"math"
	"runtime"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/kosa8-vmm/kosa8/internal/base/extent"
	"github.com/kosa8-vmm/kosa8/internal/machine/space"
)

const testPages = 32

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// memory has a Keeper that works only when the test calls it.
type memory struct {
	*Keeper
	t    *testing.T
	want []byte
}

func keep(t *testing.T, s *space.Space, want []byte) *memory {
	t.Cleanup(s.Close)
	return &memory{newKeeper(space.OwnedBy(s), testPages*Size), t, want}
}

// newMemory is full, and all in huge pages.
func newMemory(t *testing.T) *memory {
	if !collapses() {
		t.Skip("this host needs transparent huge pages and Linux 6.7")
	}
	s, err := space.Start(nil)
	check(t, err)
	m, b := keep(t, s, make([]byte, testPages*Size)), new(space.Batch)
	b.Call("map", unix.SYS_MMAP, space.Int(m.base), space.Int(len(m.want)), space.Int(unix.PROT_READ|unix.PROT_WRITE),
		space.Int(unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_FIXED), space.Int(math.MaxUint64))
	m.advise(b, 0, len(m.want), unix.MADV_HUGEPAGE)
	check(t, s.Run(b))
	for at := range len(m.want) / smallPage {
		page := m.want[at*smallPage:]
		page[0], page[1], page[smallPage-1] = byte(at), byte(at>>8), 1
	}
	check(t, s.Scatter(m.want, m.whole()))
	m.wantSplit()
	return m
}

func (m *memory) whole() []extent.Extent {
	return []extent.Extent{{Length: int64(len(m.want))}}
}

func (m *memory) fork() *memory {
	defer m.Forking()()
	clone, err := m.space.Clone()
	check(m.t, err)
	return keep(m.t, clone, slices.Clone(m.want))
}

// fault has the space itself take a write fault on the first small pages of a huge one, as its guest would.
func (m *memory) fault(index, pages int) {
	b := new(space.Batch)
	result := m.advise(b, index, pages*smallPage, unix.MADV_POPULATE_WRITE)
	check(m.t, errors.Join(m.space.Run(b), b.Err(result)))
}

func (m *memory) pagemap() pagemap {
	pages, err := m.openPagemap()
	check(m.t, err)
	m.t.Cleanup(func() { pages.Close() })
	return pages
}

func (m *memory) wantSplit(want ...int) {
	m.t.Helper()
	if got, err := m.pagemap().split(0, testPages); err != nil || !slices.Equal(got, want) {
		m.t.Fatalf("huge pages %v are split, want %v (%v)", got, want, err)
	}
}

func (m *memory) wantCensus(index int, want census) {
	m.t.Helper()
	if got, err := m.pagemap().census(index); err != nil || got != want {
		m.t.Fatalf("huge page %d has %+v, want %+v (%v)", index, got, want, err)
	}
}

func (m *memory) wantContents() {
	m.t.Helper()
	got := make([]byte, len(m.want))
	check(m.t, m.space.Gather(got, m.whole()))
	if !bytes.Equal(got, m.want) {
		m.t.Fatal("the memory has changed")
	}
}

func (m *memory) agePass() {
	m.forksSeen = m.forks
	for m.ageing.next = 0; m.ageing.next < m.count; {
		check(m.t, m.ageSlice())
	}
}

func (m *memory) follow() {
	_, err := m.followWrites()
	check(m.t, err)
}

func TestAgeingCollapsesOnlyWhatNothingShares(t *testing.T) {
	parent := newMemory(t)
	child := parent.fork()
	parent.fault(3, 1)
	parent.fault(4, smallPages-1)
	parent.fault(5, smallPages)
	parent.agePass()
	parent.wantSplit(3, 4)
	parent.wantCensus(4, census{own: smallPages - 1, shared: 1})

	child.space.Close()
	parent.fork().space.Close() // which leaves every page protected
	parent.agePass()
	parent.wantSplit()
	parent.wantContents()
}

func TestForkEndsARoundOfCollapses(t *testing.T) {
	m := newMemory(t)
	defer m.Forking()()
	if _, err := m.collapseIf(m.pagemap(), 0, unshared); !errors.Is(err, errForked) {
		t.Errorf("got %v", err)
	}
}

func TestBudgetRestsInProportionToTheWork(t *testing.T) {
	var b budget
	const work = 20 * time.Millisecond
	refused := func() { t.Error("work ran over the budget") }
	rest := b.spend(func() {
		b.spend(refused)
		time.Sleep(work)
	})
	if rest < (ageingShare-1)*work {
		t.Errorf("%v of work earned a rest of %v", work, rest)
	}
	b.until = time.Now().Add(time.Hour)
	b.spend(refused)
}

func TestDiscardFreesOneCopyAndLeavesRoomForHugePages(t *testing.T) {
	parent := newMemory(t)
	child := parent.fork()
	child.fault(2, 1)
	check(t, child.Discard(2*Size, 2*Size))
	clear(child.want[2*Size : 4*Size])
	for index := 2; index < 4; index++ {
		child.wantCensus(index, census{})
		child.fault(index, 1)
		child.wantCensus(index, census{own: smallPages})
	}
	child.wantContents()
	parent.wantContents()
}

func TestOnlyABurstOfDenseWritesHasHugePagesCopied(t *testing.T) {
	parent := newMemory(t)
	child := parent.fork()
	child.follow()
	child.fault(1, graceFaults/2)
	child.fault(9, writtenPages-1)
	child.follow()
	child.wantSplit(1, 9)

	child.fault(5, graceFaults/2)
	child.follow()
	child.wantSplit(9)
	child.wantCensus(5, census{own: smallPages})
	child.wantCensus(6, census{shared: smallPages})

	// Going on into the next huge page makes it a sweep.
	child.fault(6, smallPages/2)
	child.follow()
	child.wantCensus(7, census{own: smallPages})
	child.wantCensus(20, census{shared: smallPages})
	child.wantContents()
	parent.wantContents()
}

func TestKeeperAgesMemoryByItself(t *testing.T) {
	m := newMemory(t)
	child := m.fork()
	m.fault(7, 1)
	child.space.Close()
	New(space.OwnedBy(m.space), testPages*Size)
	pages := m.pagemap()
	for end := time.Now().Add(time.Minute); time.Now().Before(end); time.Sleep(50 * time.Millisecond) {
		if split, err := pages.split(0, testPages); err != nil || split == nil {
			break
		}
	}
	m.wantSplit()
}

func TestACrowdIsPolledLessOftenUntilItEnds(t *testing.T) {
	parent, alone := newMemory(t), pollAfter(0)
	var crowd []*memory
	for range 6 * runtime.NumCPU() {
		child := parent.fork()
		child.timer = time.NewTimer(maxPoll)
		child.Expect()
		crowd = append(crowd, child)
	}
	if got := pollAfter(0); got != 3*alone {
		t.Errorf("with six guests for each core the wait is %v, and alone %v", got, alone)
	}
	for _, child := range crowd {
		child.space.Close()
		child.run()
		child.active = time.Time{}
		child.Expect()
	}
	if got := activeKeepers.Load(); got != 0 {
		t.Errorf("%d are still counted", got)
	}
}
