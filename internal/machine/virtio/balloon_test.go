package virtio

import (
	"errors"
	"slices"
	"testing"

	"github.com/kosa8-vmm/kosa8/cow"
)

// reporter is a guest with a balloon, and the ranges that its host has discarded.
type reporter struct {
	*driver
	balloon   *Balloon
	discarded []cow.Extent
	refusal   error
}

func startBalloon(t testing.TB) *reporter {
	d, wiring := newDriver(t)
	r := &reporter{driver: d}
	r.balloon = NewBalloon(wiring, r.discard)
	d.start(r.balloon.Device, reportSlots)
	return r
}

func (r *reporter) discard(ranges []cow.Extent) error {
	r.discarded = append(r.discarded, ranges...)
	return r.refusal
}

// report posts ranges, which need not lie in the driver's small RAM.
func (r *reporter) report(ranges ...cow.Extent) {
	ring := r.rings[reportQueue]
	first := ring.added
	r.add(reportQueue, nil, make([]int, len(ranges))...)
	for n, e := range ranges {
		slot := r.ram[ring.base+(first+n)%ring.size*descriptorSize:]
		le.PutUint64(slot, uint64(e.Offset))
		le.PutUint32(slot[descLength:], uint32(e.Length))
	}
}

func TestBalloonDiscardsEachReportOnce(t *testing.T) {
	r := startBalloon(t)
	for n := range 5 { // several laps of the ring
		var ranges []cow.Extent
		for i := range reportSlots - n {
			ranges = append(ranges, span(uint64(n<<30+i<<23), 4<<20))
		}
		r.discarded = nil
		r.report(ranges...)
		if returned := r.take(reportQueue); len(returned) != 1 || !slices.Equal(r.discarded, ranges) {
			t.Fatalf("%d reports came back, and %v were discarded of %v", len(returned), r.discarded, ranges)
		}
	}
	if count, _ := r.balloon.Reports(); count != 5 {
		t.Errorf("the balloon counts %d reports", count)
	}
}

func TestBalloonCopiedInMidReportDoesAllOfIt(t *testing.T) {
	parent, whole := startBalloon(t), span(1<<30, 2*maxDiscardBytes)
	halves := []cow.Extent{span(1<<30, maxDiscardBytes), span(1<<30+maxDiscardBytes, maxDiscardBytes)}
	parent.report(whole)
	more, err := parent.device.serveOnce()
	if !more || err != nil || !slices.Equal(parent.discarded, halves[:1]) || parent.interrupts > 0 {
		t.Fatalf(
			"one batch discarded %v, raised %d interrupts, and said %v, %v",
			parent.discarded,
			parent.interrupts,
			more,
			err,
		)
	}

	child := startBalloon(t)
	child.report(whole)
	copy(child.ram, parent.ram)
	if err := child.device.Load(parent.device.Save()); err != nil {
		t.Fatal(err)
	}
	for _, r := range []*reporter{child, parent} {
		if returned := r.take(reportQueue); len(returned) != 1 || !slices.Equal(r.discarded, halves) {
			t.Errorf("%d reports came back, and %v were discarded", len(returned), r.discarded)
		}
	}
}

func TestBalloonForgetsAReportWhenItIsReset(t *testing.T) {
	r := startBalloon(t)
	r.report(span(1<<30, 2*maxDiscardBytes))
	if _, err := r.device.serveOnce(); err != nil {
		t.Fatal(err)
	}
	r.set(regStatus, 0)
	clear(r.ram)
	r.rings, r.discarded = nil, nil
	r.start(r.device, reportSlots)
	next := span(0, 4<<20)
	r.report(next)
	if r.take(reportQueue); !slices.Equal(r.discarded, []cow.Extent{next}) {
		t.Errorf("after the reset, %v were discarded", r.discarded)
	}
}

func TestBalloonStopsAtABadReport(t *testing.T) {
	r := startBalloon(t)
	r.add(reportQueue, [][]byte{make([]byte, 4096)})
	if err := r.serve(); err == nil || r.discarded != nil {
		t.Errorf("a readable range gave %v, and %v were discarded", err, r.discarded)
	}
	r = startBalloon(t)
	r.refusal = errors.New("not in RAM")
	r.report(span(1<<60, 4<<20))
	if err := r.serve(); !errors.Is(err, r.refusal) || r.interrupts > 0 {
		t.Errorf("a refused range gave %v and %d interrupts", err, r.interrupts)
	}
}
