package cow

import (
	"errors"
	"io"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/kosa8-vmm/kosa8/internal/base/diskroom"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

const maxDiskSize = 8 << 40

// A DiskStore keeps disks in one folder. A disk is anonymous, and ends with Close or the process,
// until SetName gives it a name. The store's methods may be called concurrently.
//
// Lock order: Disk.access or diskName.saving; layer.saving, parent first; then one of
// DiskStore.mu, layerFiles.mu and diskFolder.syncing. No I/O happens under DiskStore.mu.
type DiskStore struct {
	folder *diskFolder
	files  layerFiles
	calls  sync.WaitGroup // calls that use the folder and that closing a disk does not wait for

	dir        string
	room       atomic.Pointer[diskroom.Guard]
	fillsHoles bool // the host allocates more than is written, so frozen layers are punched

	mu         sync.Mutex
	idle       sync.Cond // the worker has ended
	disks      map[*Disk]struct{}
	names      map[string]*diskName
	tasks      diskTasks
	quarantine diskQuarantine
	merges     uint64
	closed     bool
}

var errDiskStoreClosed = fault.New(fault.WrongState, "the disk store is closed")

// OpenDiskStore opens the store in dir, which it creates if need be, for this process alone.
// It finds the named disks, and deletes what anonymous ones left behind.
// A damaged disk does not fail the store: Open reports it.
func OpenDiskStore(dir string) (*DiskStore, error) {
	host, err := openOSFolder(dir)
	if err != nil {
		return nil, err
	}
	s, err := openDiskStore(host)
	if err == nil {
		s.dir, s.fillsHoles = host.path, diskroom.FillsHoles
	}
	return s, err
}

// KeepFree has writes fail as on a full disk once they would leave the host's file system less than so many bytes.
// The store's own records, and the caller's, can then still be written.
func (s *DiskStore) KeepFree(bytes int64) { s.room.Store(&diskroom.Guard{Dir: s.dir, Keep: bytes}) }

func openDiskStore(host hostFolder) (*DiskStore, error) {
	s := &DiskStore{
		folder: &diskFolder{hostFolder: host},
		disks:  map[*Disk]struct{}{},
		names:  map[string]*diskName{},
		tasks:  diskTasks{queued: map[diskTask]struct{}{}, failed: map[diskTask]error{}},
	}
	s.idle.L = &s.mu
	s.files.folder, s.files.limit = s.folder, maxOpenLayers
	if err := s.load(); err != nil {
		s.files.shrink(0)
		return nil, errors.Join(err, host.close())
	}
	return s, nil
}

// New returns an anonymous disk of size bytes, up to 8 TiB, that reads as zeros.
func (s *DiskStore) New(size int64) (*Disk, error) { return s.newDisk(size, nil) }

// NewOver returns a disk that starts as the contents of base, such as an open raw image, and as
// zeros past its end. Base is only read, and must not change while the disk or a fork of it is open.
// Such disks cannot be named.
func (s *DiskStore) NewOver(base io.ReaderAt, size int64) (*Disk, error) {
	if base == nil {
		return nil, fault.New(fault.Invalid, "the disk's base is nil; use New for an empty disk")
	}
	return s.newDisk(size, &layerFile{base: base})
}

func (s *DiskStore) newDisk(size int64, base *layerFile) (*Disk, error) {
	if size <= 0 || size > maxDiskSize {
		return nil, fault.New(fault.Invalid, "a disk cannot have %d bytes; choose a size from 1 byte to 8 TiB", size)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return nil, errDiskStoreClosed
	}
	return s.addDisk(size, base, nil), nil
}

// addDisk takes over a hold on head. The caller holds mu.
func (s *DiskStore) addDisk(size int64, base *layerFile, head *layer) *Disk {
	d := &Disk{store: s, size: size, base: base, head: head}
	s.disks[d] = struct{}{}
	return d
}

// Close closes every disk, flushes the named ones and deletes the rest.
func (s *DiskStore) Close() error {
	s.mu.Lock()
	if s.closed {
		s.mu.Unlock()
		return nil
	}
	s.closed = true
	disks := slices.Collect(maps.Keys(s.disks))
	s.mu.Unlock()

	s.calls.Wait()
	var errs []error
	for _, d := range disks {
		errs = append(errs, d.Close())
	}
	// With no call under way and no disk open, nothing changes the names any more.
	for _, n := range s.names {
		if n.damage != nil {
			continue
		}
		err := s.saveChain(n.parked)
		if err == nil {
			err = s.saveName(n, n.parked)
		}
		errs = append(errs, err)
	}
	errs = append(errs, s.Settle(), s.folder.syncEntries())

	s.mu.Lock()
	clear(s.tasks.failed) // the folder is about to be someone else's
	s.mu.Unlock()
	s.files.shrink(0)
	return errors.Join(append(errs, s.folder.close())...)
}
