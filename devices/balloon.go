package devices

import "github.com/kosa8-vmm/kosa8/internal/hv"

type balloonModel struct{ stateless }

// NewBalloon makes a virtio balloon that never inflates. The guest reports its free pages to
// it, which returns them to the host and spares later forks their page tables.
func NewBalloon(wiring hv.Wiring) *Virtio {
	const freePageReporting = 1 << 5
	d := description{name: "balloon", id: 5, features: freePageReporting, queueSizes: []uint16{8, 8, 32}, config: make([]byte, 16)}
	return newVirtio(d, balloonModel{}, wiring)
}

func (balloonModel) serve(queues []queue) (more bool, err error) {
	reports := &queues[2]
	chains, more, err := reports.peek(int(reports.Size))
	if err != nil {
		return false, err
	}
	for _, c := range chains {
		if err := reports.memory.Discard(c.writable); err != nil {
			return false, err
		}
	}
	return more, reports.finish(chains)
}
