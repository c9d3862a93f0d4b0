package vmm

import (
	"errors"
	"io"

	"github.com/kosa8-vmm/kosa8/devices"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// Disk is a block device and its back end.
type Disk = devices.Disk

func checkDisk(d Disk) error {
	if d.Writable != nil && d.ReadOnly != nil {
		return fault.New(fault.Invalid, "a disk has both Writable and ReadOnly; set one")
	}
	return nil
}

func (s diskShape) apply(d Disk) Disk {
	d.Size, d.Protected = s.Size, s.Protected
	return d
}

// storage presents a Disk to its device.
type storage Disk

var errNotWritable = errors.New("the disk is not writable there")

func (s storage) Read(data []byte, offset int64) (err error) {
	n := 0
	switch {
	case s.Writable != nil && offset < s.Writable.Size():
		n, err = s.Writable.ReadAt(data[:min(int64(len(data)), s.Writable.Size()-offset)], offset)
	case s.ReadOnly != nil:
		n, err = s.ReadOnly.ReadAt(data, offset)
	}
	clear(data[n:])
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

func (s storage) Write(data []byte, offset int64) error {
	if s.Writable == nil {
		return errNotWritable
	}
	_, err := s.Writable.WriteAt(data, offset)
	return err
}

func (s storage) Zero(offset, length int64) error {
	if s.Writable == nil {
		return errNotWritable
	}
	return s.Writable.Discard(offset, length)
}

func (s storage) Flush() error {
	if s.Writable == nil {
		return nil
	}
	return s.Writable.Flush()
}

func forkDisks(disks []Disk) ([]Disk, error) {
	forks := make([]Disk, 0, len(disks))
	for _, d := range disks {
		if d.Writable != nil {
			var err error
			if d.Writable, err = d.Writable.Fork(); err != nil {
				return nil, errors.Join(err, closeDisks(forks))
			}
		}
		forks = append(forks, d)
	}
	return forks, nil
}

func closeDisks(disks []Disk) (err error) {
	for _, d := range disks {
		if d.Writable != nil {
			err = errors.Join(err, d.Writable.Close())
		}
	}
	return err
}

func closeDisksOnError(err *error, disks []Disk) {
	if *err != nil {
		*err = errors.Join(*err, closeDisks(disks))
	}
}

func diskAt(disks []Disk, index int) Disk {
	if index < 0 || index >= len(disks) {
		return Disk{}
	}
	return disks[index]
}

// Disk returns one of the machine's disks, or the zero Disk if there is none at that index.
func (m *Machine) Disk(index int) Disk {
	m.disksMu.Lock()
	defer m.disksMu.Unlock()
	return diskAt(m.disks, index)
}

// DiskRefusals counts the guest's requests to a disk that got an I/O error because the host had no room, and says why
// the last one did.
func (m *Machine) DiskRefusals(index int) (count int, last error) {
	if index < 0 || index >= len(m.board.blocks) {
		return 0, nil
	}
	return m.board.blocks[index].Refusals()
}

// SetDisk swaps a disk's back end, and hands the old one to the caller. Its Size and Protected
// stay. The guest is not told, so swap only what it has not cached.
func (m *Machine) SetDisk(index int, disk Disk) (old Disk, err error) {
	if index < 0 || index >= len(m.shape.Disks) {
		return Disk{}, fault.New(fault.Invalid, "the machine has no disk %d", index)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if err := errors.Join(checkDisk(disk), m.Err()); err != nil {
		return Disk{}, err
	}
	disk = m.shape.Disks[index].apply(disk)
	m.board.blocks[index].SetStorage(storage(disk))
	m.disksMu.Lock()
	defer m.disksMu.Unlock()
	old, m.disks[index] = m.disks[index], disk
	return old, nil
}
