package cow

import (
	"bytes"
	"os"
	"slices"
	"testing"
)

func testMemory(t *testing.T, size int64) *Memory {
	t.Helper()
	m, err := NewMemory(MemoryConfig{Size: size})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { m.Close() })
	return m
}

func forkMemory(t *testing.T, m *Memory) *Memory {
	t.Helper()
	child, err := m.Fork()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { child.Close() })
	return child
}

func writeMemory(t *testing.T, m *Memory, offset int64, data []byte) {
	t.Helper()
	if _, err := m.WriteAt(data, offset); err != nil {
		t.Fatal(err)
	}
}

func expectMemory(t *testing.T, m *Memory, offset int64, want []byte) {
	t.Helper()
	got := make([]byte, len(want))
	if _, err := m.ReadAt(got, offset); err != nil {
		t.Fatal(err)
	}
	if !bytes.Equal(got, want) {
		t.Fatalf("at %#x: got %.20q, want %.20q", offset, got, want)
	}
}

func TestMemoryForksAreIndependentAndOutliveTheirParent(t *testing.T) {
	parent := testMemory(t, 8<<20)
	writeMemory(t, parent, 100, []byte("before"))
	child := forkMemory(t, parent)
	writeMemory(t, parent, 100, []byte("parent"))
	grandchild := forkMemory(t, child)
	writeMemory(t, child, 100, []byte("child!"))
	expectMemory(t, parent, 100, []byte("parent"))
	expectMemory(t, child, 100, []byte("child!"))
	parent.Close()
	child.Close()
	expectMemory(t, forkMemory(t, grandchild), 100, []byte("before"))
	if _, err := parent.Fork(); err == nil {
		t.Error("closed memory forked")
	}
}

func TestMemoryReadAtUnsharesNothing(t *testing.T) {
	parent := testMemory(t, 64<<20)
	data := bytes.Repeat([]byte("kosa8..."), 4<<20)
	writeMemory(t, parent, 0, data)
	child := forkMemory(t, parent)
	expectMemory(t, child, 0, data)
	usage, err := child.Usage()
	if err != nil || usage.Private > 1<<20 || usage.Shared < int64(len(data)) {
		t.Fatalf("usage after reading is %+v, %v", usage, err)
	}
}

func TestMemoryExtentsFollowWrites(t *testing.T) {
	m := testMemory(t, 64<<20)
	written := []Extent{{Offset: 2 << 20, Length: 4 << 20}, {Offset: 62 << 20, Length: 2 << 20}}
	if err := m.Scatter(bytes.Repeat([]byte{1}, 6<<20), written); err != nil {
		t.Fatal(err)
	}
	if got, err := m.Extents(); err != nil || !slices.Equal(got, written) {
		t.Fatalf("extents are %v, %v", got, err)
	}
}

func TestMemoryRefusesRangesOutsideIt(t *testing.T) {
	m := testMemory(t, 2<<20)
	for _, e := range []Extent{
		{Offset: -1, Length: 8}, {Offset: 2<<20 - 7, Length: 8}, {Offset: 8, Length: 1<<63 - 1}, {Offset: 0, Length: 4},
	} {
		if m.Gather(make([]byte, 8), []Extent{e}) == nil || m.Scatter(make([]byte, 8), []Extent{e}) == nil {
			t.Errorf("%v was accepted", e)
		}
	}
}

func TestMemoryLeavesNoDescriptor(t *testing.T) {
	count := func() int {
		entries, err := os.ReadDir("/proc/self/fd")
		if err != nil {
			t.Fatal(err)
		}
		return len(entries)
	}
	parent := testMemory(t, 2<<20)
	before := count()
	for range 20 {
		child := forkMemory(t, parent)
		forkMemory(t, child).Close()
		child.Close()
	}
	if after := count(); after > before {
		t.Errorf("%d descriptors grew to %d", before, after)
	}
}
