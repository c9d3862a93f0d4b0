package cow

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"sync"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// Names become file names, and some file systems ignore case.
var validDiskName = regexp.MustCompile(`^[a-z0-9][a-z0-9._-]{0,127}$`)

// A diskName ties a name to the layer that a crash would bring it back as.
type diskName struct {
	name   string
	size   int64
	damage error // why it could not be loaded

	// saving is held while the name's files are written or removed.
	saving sync.Mutex
	// Guarded by saving.
	recorded *layer // what the file names; held
	draft    bool   // only a draft, which was never synced, exists
	removed  bool

	// Guarded by DiskStore.mu.
	disk   *Disk  // while it is open
	parked *layer // the disk's head while it is not; held
}

// SetName names an anonymous disk, so that it outlasts Close and the process. A name has up to
// 128 lower-case letters, digits, '.', '_' and '-', and starts with a letter or digit.
//
// SetName does not wait for the host's disk. The name survives the end of the process at once,
// and power loss after Flush, or a moment later without one. Until its first Flush a crash
// brings the disk back as at least what had been flushed before it was forked.
func (d *Disk) SetName(name string) error {
	if !validDiskName.MatchString(name) {
		return fault.New(fault.Invalid, "%q cannot name a disk; use up to 128 lower-case letters, "+
			"digits, '.', '_' and '-', starting with a letter or digit", name)
	}
	s := d.store
	n := &diskName{name: name, size: d.size, draft: true, disk: d}
	n.saving.Lock()
	defer n.saving.Unlock()
	if err := s.reserveName(n); err != nil {
		return err
	}
	defer s.calls.Done()

	err := s.folder.writeFile(name+draftSuffix, diskRecord{n.size, n.recorded.storedID()}.encode(), false)
	s.mu.Lock()
	defer s.mu.Unlock()
	if err != nil {
		s.forgetName(n)
		return fmt.Errorf("name the disk %q: %w", name, err)
	}
	s.schedule(n)
	return nil
}

// reserveName enters n in the store, and counts a call if it succeeds.
func (s *DiskStore) reserveName(n *diskName) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	d := n.disk
	switch {
	case d.closed || s.closed:
		return errDiskClosed
	case d.base != nil:
		return fault.New(fault.Invalid,
			"a disk over a base cannot be named, because the store could not find the base again")
	case d.name != nil:
		return fault.New(fault.WrongState, "the disk is already named %q; fork it to use another name", d.name.name)
	case s.names[n.name] != nil:
		return fault.New(fault.Exists, "a disk named %q already exists; remove it or choose another name", n.name)
	}
	l := d.head
	for l != nil && !l.stored {
		l = l.parent
	}
	n.recorded = l.hold()
	d.name, s.names[n.name] = n, n
	s.calls.Add(1)
	return nil
}

// forgetName lets go of a name whose files are gone. The caller holds n.saving and mu.
func (s *DiskStore) forgetName(n *diskName) {
	delete(s.names, n.name)
	s.release(n.recorded)
	s.release(n.parked)
	if n.disk != nil {
		n.disk.name = nil
	}
	n.removed, n.recorded, n.parked, n.disk = true, nil, nil, nil
	if n.damage != nil {
		s.quarantine.damaged--
		s.liftQuarantine()
	}
}

// run makes a new name durable.
func (n *diskName) run(s *DiskStore) error { return s.saveName(n, nil) }

// saveName durably points n at head, which is saved and held, unless it points at something newer.
func (s *DiskStore) saveName(n *diskName, head *layer) error {
	n.saving.Lock()
	defer n.saving.Unlock()
	if n.removed || n.damage != nil {
		return nil
	}
	if head == nil || n.recorded != nil && n.recorded.depth > head.depth {
		head = n.recorded
	}
	if n.draft || head != n.recorded {
		if err := s.folder.replace(n.name+recordSuffix, diskRecord{n.size, head.storedID()}.encode()); err != nil {
			return fmt.Errorf("flush the disk %q: %w", n.name, err)
		}
		s.mu.Lock()
		head.hold()
		s.release(n.recorded)
		n.recorded = head
		s.mu.Unlock()
	}
	var err error
	if n.draft {
		err = s.folder.removeName(n.name + draftSuffix)
		n.draft = err != nil
	}
	if err == nil {
		err = s.folder.syncEntries()
	}
	if err != nil {
		return fmt.Errorf("flush the disk %q: %w", n.name, err)
	}
	return nil
}

// SyncName waits until a name would survive power loss. Unlike Flush, it writes none of the disk's data.
func (s *DiskStore) SyncName(name string) error {
	n, err := s.useName(name)
	if err != nil {
		return err
	}
	defer s.calls.Done()
	return n.run(s)
}

// useName looks a name up, and counts a call if it succeeds.
func (s *DiskStore) useName(name string) (*diskName, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	n, err := s.findName(name)
	if err == nil {
		s.calls.Add(1)
	}
	return n, err
}

// Names lists the named disks in order, damaged ones included.
func (s *DiskStore) Names() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Sorted(maps.Keys(s.names))
}

// findName looks a name up. The caller holds mu.
func (s *DiskStore) findName(name string) (*diskName, error) {
	if s.closed {
		return nil, errDiskStoreClosed
	}
	if n := s.names[name]; n != nil {
		return n, nil
	}
	return nil, noSuchDisk(name)
}

func noSuchDisk(name string) error {
	return fault.New(fault.NotFound, "there is no disk named %q", name)
}

// Open returns a named disk that is not open already.
func (s *DiskStore) Open(name string) (*Disk, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	n, err := s.findName(name)
	switch {
	case err != nil:
		return nil, err
	case n.damage != nil:
		return nil, fmt.Errorf("open the disk %q: %w", name, n.damage)
	case n.disk != nil:
		return nil, fault.New(fault.WrongState, "the disk %q is open already; close or fork that one", name)
	}
	d := s.addDisk(n.size, nil, n.parked)
	d.name, n.disk, n.parked = n, d, nil
	return d, nil
}

// Remove deletes a named disk. If the disk is open it lives on, anonymous, until it is closed.
func (s *DiskStore) Remove(name string) error {
	n, err := s.useName(name)
	if err != nil {
		return err
	}
	defer s.calls.Done()

	n.saving.Lock()
	defer n.saving.Unlock()
	if n.removed {
		return noSuchDisk(name)
	}
	for _, suffix := range []string{draftSuffix, recordSuffix} {
		if err := s.folder.removeName(name + suffix); err != nil {
			return fmt.Errorf("remove the disk %q: %w", name, err)
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.forgetName(n)
	s.schedule(s.folder)
	return nil
}
