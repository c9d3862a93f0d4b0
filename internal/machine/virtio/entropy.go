package virtio

import "crypto/rand"

type entropyModel struct{ stateless }

// NewEntropy makes a virtio device that gives the guest random bytes.
func NewEntropy(wiring Wiring) *Device {
	return newDevice(description{name: "entropy", id: 4, queueSizes: []uint16{8}}, entropyModel{}, wiring)
}

func (entropyModel) serve(queues []queue) (more bool, err error) {
	const maxRequest = 4096
	chains, more, err := queues[0].peek(8)
	if len(chains) == 0 {
		return false, err
	}
	size := 0
	for i := range chains {
		chains[i].written = min(total(chains[i].writable), maxRequest)
		size += chains[i].written
	}
	data := make([]byte, size)
	rand.Read(data)
	return more, queues[0].fill(chains, data)
}
