package virtio

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
)

// sectors is storage in a slice. It panics if the device lets a bad range through.
type sectors []byte

func (s sectors) Read(data []byte, offset int64) error {
	copy(data, s[offset:][:len(data)])
	return nil
}

func (s sectors) Write(data []byte, offset int64) error {
	copy(s[offset:][:len(data)], data)
	return nil
}

func (s sectors) Zero(offset, length int64) error {
	clear(s[offset:][:length])
	return nil
}

func (sectors) Flush() error { return nil }

const testSectors = 64

func startBlock(t testing.TB, readOnly bool, ringSize int) (*driver, sectors) {
	d, wiring := newDriver(t)
	disk := make(sectors, testSectors*sectorSize)
	d.start(NewBlock(wiring, disk, int64(len(disk)), readOnly).Device, ringSize)
	return d, disk
}

func blockHeader(kind uint32, sector uint64) []byte {
	return le.AppendUint64(le.AppendUint64(nil, uint64(kind)), sector)
}

// A ring of 7 slots makes chains straddle its end at every offset.
func TestBlockRequestsGoRoundTheRingAndAcrossCopies(t *testing.T) {
	d, disk := startBlock(t, false, 7)
	source := rand.NewChaCha8([32]byte{})
	for round := range uint64(50) {
		data := make([]byte, 2*sectorSize)
		_, _ = source.Read(data)
		d.add(0, [][]byte{blockHeader(blockWrite, round), data[:100], data[100:]}, 1)
		d.add(0, [][]byte{blockHeader(blockRead, round)}, 700, len(data)-700+1)

		copied := NewBlock(d.device.wiring, disk, int64(len(disk)), false)
		if err := copied.Load(d.device.Save()); err != nil {
			t.Fatal(err)
		}
		d.device = copied.Device
		replies := d.take(0)
		if len(replies) != 2 || !bytes.Equal(replies[0], []byte{blockOK}) ||
			!bytes.Equal(replies[1], append(data, blockOK)) {
			t.Fatalf("round %d: got %d replies, or the wrong ones", round, len(replies))
		}
	}
	if d.interrupts != 50 {
		t.Errorf("50 batches raised %d interrupts", d.interrupts)
	}
}

// tabulate moves the last chain into a table, and leaves one indirect descriptor in its place.
func (d *driver) tabulate() (indirect []byte) {
	r := d.rings[0]
	last := &r.pending[len(r.pending)-1]
	r.added -= last.slots
	slots := d.ram[r.base+r.added*descriptorSize:][:last.slots*descriptorSize]
	table := d.allocate(len(slots))
	copy(d.ram[table.Offset:], slots)
	clear(slots)
	le.PutUint64(slots, uint64(table.Offset))
	le.PutUint32(slots[descLength:], uint32(table.Length))
	le.PutUint16(slots[descID:], uint16(r.added))
	le.PutUint16(slots[descFlags:], flagAvailable|flagIndirect)
	r.added, last.slots = r.added+1, 1
	return slots
}

func TestBlockServesTablesBesidePlainChains(t *testing.T) {
	d, _ := startBlock(t, false, 16)
	data := bytes.Repeat([]byte("0123456789abcdef"), sectorSize/8)
	d.add(0, [][]byte{blockHeader(blockWrite, 3), data[:9], data[9:]}, 1)
	d.tabulate()
	d.add(0, [][]byte{blockHeader(blockRead, 3)}, sectorSize, 1)
	d.add(0, [][]byte{blockHeader(blockRead, 3)}, 5, len(data)-5, 1)
	d.tabulate()
	want := [][]byte{{blockOK}, append(bytes.Clone(data[:sectorSize]), blockOK), append(data, blockOK)}
	if got := d.take(0); !slices.EqualFunc(got, want, bytes.Equal) {
		t.Errorf("got %q", got)
	}
}

func TestBrokenTablesStopTheDeviceByName(t *testing.T) {
	for want, damage := range map[string]func(indirect []byte){
		"has 0 bytes":   func(indirect []byte) { le.PutUint32(indirect[descLength:], 0) },
		"has 33 bytes":  func(indirect []byte) { le.PutUint32(indirect[descLength:], 33) },
		"has 144 bytes": func(indirect []byte) { le.PutUint32(indirect[descLength:], 9*descriptorSize) },
		"not in RAM":    func(indirect []byte) { le.PutUint64(indirect, ramSize) },
		"is indirect":   func(indirect []byte) { indirect[descFlags] |= flagNext },
	} {
		d, _ := startBlock(t, false, 8)
		d.add(0, [][]byte{blockHeader(blockFlush, 0)}, 1)
		damage(d.tabulate())
		if err := d.serve(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("want %q, got %v", want, err)
		}
	}
	d, wiring := newDriver(t)
	d.start(NewEntropy(wiring), 8)
	d.add(0, nil, 8)
	d.tabulate()
	if err := d.serve(); err == nil || !strings.Contains(err.Error(), "not offered") {
		t.Errorf("a device that offers no tables gave %v", err)
	}
}

func TestBlockRefusesWhatIsOutOfRangeOrReadOnlyAndLeaksNothing(t *testing.T) {
	sector := bytes.Repeat([]byte{7}, sectorSize)
	for name, c := range map[string]struct {
		readOnly bool
		request  [][]byte
		status   byte
	}{
		"read past the end":  {false, [][]byte{blockHeader(blockRead, testSectors)}, blockFailed},
		"read that wraps":    {false, [][]byte{blockHeader(blockRead, 1<<55)}, blockFailed},
		"write past the end": {false, [][]byte{blockHeader(blockWrite, testSectors-1), sector, sector}, blockFailed},
		"zero past the end": {
			false, [][]byte{blockHeader(blockWriteZeroes, 0), le.AppendUint64(le.AppendUint64(nil, 1), testSectors)},
			blockFailed,
		},
		"read-only write": {true, [][]byte{blockHeader(blockWrite, 0), sector}, blockFailed},
		"unknown kind":    {false, [][]byte{blockHeader(99, 0)}, blockUnsupported},
	} {
		used := borrow(4 * sectorSize)
		copy(used.data, bytes.Repeat([]byte("another guest's"), sectorSize))
		used.release()
		d, disk := startBlock(t, c.readOnly, 8)
		d.add(0, c.request, sectorSize, 1)
		if got := d.take(0); len(got) != 1 || !bytes.Equal(got[0], append(make([]byte, sectorSize), c.status)) {
			t.Errorf("%s: got %q", name, got)
		}
		if bytes.Contains(disk, []byte{7}) {
			t.Errorf("%s: the disk was written", name)
		}
	}
}

func TestBrokenChainsStopTheDeviceByName(t *testing.T) {
	for want, damage := range map[string]func(slots []byte){
		"does not end":  func(slots []byte) { slots[descriptorSize+descFlags] |= flagNext },
		"indirect":      func(slots []byte) { slots[descFlags] |= flagIndirect },
		"not in RAM":    func(slots []byte) { le.PutUint64(slots, 1<<63) },
		"bytes to read": func(slots []byte) { le.PutUint32(slots[descLength:], 1<<31) },
		"follows a writable": func(slots []byte) {
			slots[descFlags] |= flagWrite
			slots[descriptorSize+descFlags] &^= flagWrite
		},
	} {
		d, _ := startBlock(t, false, 2)
		d.add(0, [][]byte{blockHeader(blockFlush, 0)}, 1)
		damage(d.ram[ringsStart:])
		if err := d.serve(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("want %q, got %v", want, err)
		}
	}
}

func TestDriverWithoutPackedRingsIsRefused(t *testing.T) {
	d, wiring := newDriver(t)
	d.device = NewEntropy(wiring)
	d.set(regDriverFeaturesSel, 1)
	d.set(regDriverFeatures, 1)
	d.set(regStatus, 3|statusFeaturesOK)
	status := make([]byte, 4)
	if d.device.Read(regStatus, status); status[0] != 3 {
		t.Errorf("the status is %#x", status[0])
	}
}
