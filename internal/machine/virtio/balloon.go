package virtio

import (
	"errors"

	"github.com/kosa8-vmm/kosa8/cow"
)

const (
	balloonID        = 5
	reportingFeature = 1 << 5 // VIRTIO_BALLOON_F_PAGE_REPORTING
	reportQueue      = 2      // after those that inflate and deflate, which stay unused
	reportSlots      = 32     // Linux reports this many ranges at once
	// maxDiscardBytes is how much is discarded before the device lets a pause in.
	maxDiscardBytes = 16 << 20
)

// Balloon is a virtio balloon that never inflates, and only takes reports of free pages.
//
// The guest keeps the pages of a report out of use until it has the report back, and expects
// nothing of their contents. So they are discarded before that, and never later. A copy that is
// made halfway finds the report still in its ring, and does all of it again.
type Balloon struct {
	*Device
	model *balloonModel
}

type balloonModel struct {
	discard   func([]cow.Extent) error
	discarded int // bytes of the report at the head of the queue
	reports   uint64
}

// NewBalloon makes a balloon. discard gets ranges of guest addresses, which it must check.
func NewBalloon(wiring Wiring, discard func([]cow.Extent) error) *Balloon {
	model := &balloonModel{discard: discard}
	described := description{
		name: "balloon", id: balloonID, features: reportingFeature, queueSizes: []uint16{8, 8, reportSlots},
	}
	return &Balloon{newDevice(described, model, wiring), model}
}

// Reports counts the reports that this copy of the device has finished. driven is false unless the guest has a
// driver that makes them.
func (b *Balloon) Reports() (count uint64, driven bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.model.reports, b.Status&statusDriverOK != 0 && b.DriverFeatures&reportingFeature != 0
}

func (m *balloonModel) serve(queues []queue) (more bool, err error) {
	q := &queues[reportQueue]
	chains, _, err := q.peek(reportSlots)
	if len(chains) == 0 {
		return false, err
	}
	report := chains[0]
	if len(report.readable) > 0 {
		return false, errors.New("a report of free pages has a range that is not writable")
	}
	part := cut(report.writable, m.discarded, maxDiscardBytes)
	if err := m.discard(part); err != nil {
		return false, err
	}
	if m.discarded += total(part); m.discarded < total(report.writable) {
		return true, nil
	}
	m.discarded = 0
	m.reports++
	return true, q.finish(chains[:1])
}

// cut returns the extents that cover up to length bytes of extents, after skip bytes.
func cut(extents []cow.Extent, skip, length int) (part []cow.Extent) {
	for _, e := range extents {
		skipped := min(skip, int(e.Length))
		skip -= skipped
		if n := min(length, int(e.Length)-skipped); n > 0 {
			part, length = append(part, span(uint64(e.Offset)+uint64(skipped), n)), length-n
		}
	}
	return part
}

func (m *balloonModel) reset()           { m.discarded = 0 }
func (m *balloonModel) save(*State)      {}
func (m *balloonModel) load(State) error { return nil }
