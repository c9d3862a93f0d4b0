package kvm

import (
	"golang.org/x/sys/unix"

	"github.com/kosa8-vmm/kosa8/internal/machine/space"
)

// counter is one of a VM's statistics, in a file that is open in its host.
type counter struct{ fd, offset space.Int }

// openCounter returns nil if KVM keeps no statistic of that name.
func (v *vm) openCounter(name string) (*counter, error) {
	const enough = 64 << 10 // for the header and all descriptors
	b := new(space.Batch)
	fd, file := getStatsFD.on(b, v.fd, space.Int(0)), b.Reserve(enough)
	b.Call("read KVM's statistics", unix.SYS_PREAD64, fd, file, space.Int(enough), space.Int(0))
	if err := v.host.Run(b); err != nil {
		return nil, err
	}
	c, data := &counter{fd: b.Value(fd)}, b.Bytes(file)
	field := func(offset int) int { return int(le.Uint32(data[offset:])) }
	size := statsName + field(statsNameSize)
	for i, at := 0, field(statsFirst); i < field(statsCount) && at+size <= enough; i, at = i+1, at+size {
		if unix.ByteSliceToString(data[at+statsName:at+size]) == name {
			c.offset = space.Int(field(statsData) + field(at+statsOffset))
			return c, nil
		}
	}
	return nil, c.close(v.host)
}

// read appends a call that fills the buffer with the counter's value.
func (c *counter) read(b *space.Batch) space.Buffer {
	value := b.Reserve(8)
	b.Call("read a statistic of KVM's", unix.SYS_PREAD64, c.fd, value, space.Int(8), c.offset)
	return value
}

func (c *counter) close(host space.Host) error {
	b := new(space.Batch)
	b.Call("close KVM's statistics", unix.SYS_CLOSE, c.fd)
	return host.Run(b)
}
