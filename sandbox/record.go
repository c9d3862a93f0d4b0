package sandbox

import (
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"strings"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/base/atomicfile"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/guest"
)

// formatVersion is in every JSON document that this package stores.
const formatVersion = 1

// A record is what survives of a sandbox when its process ends. Writing it is the commit point of every
// transition: disks and chunks are made before the record names them, and removed after it stops doing so.
// Its slices are never changed in place, so copies may share them.
type record struct {
	Version int `json:"version"`
	spec
	Name       string    `json:"name"`
	Hostname   string    `json:"hostname"`         // the name it was given, which its forks keep
	Parent     string    `json:"parent,omitempty"` // an id
	Generation int       `json:"generation"`
	Created    time.Time `json:"created"`
	Expires    time.Time `json:"expires,omitzero"`
	// Provisional marks a branch of an explore that has not ended. It does not outlive its process.
	Provisional bool `json:"provisional,omitempty"`

	State  State  `json:"state"`
	Reason string `json:"reason,omitempty"`
	// Saved is the state to resume in, if the machine is in the chunk store.
	Saved State `json:"saved,omitempty"`

	Disk        string             `json:"disk"`  // its name in the disk store
	Slots       []string           `json:"slots"` // digests of the images that the guest can see; the first is its own
	Ports       []binding          `json:"ports,omitempty"`
	Checkpoints []checkpointRecord `json:"checkpoints,omitempty"` // filled in only on disk
}

// partName names a disk or stored machine, so that it can be traced to its sandbox without the record.
func partName(sandboxID, partID string) string { return sandboxID + "." + partID }

func ownerOf(part string) string {
	owner, _, _ := strings.Cut(part, ".")
	return owner
}

// decode reads a versioned JSON document.
func decode(what string, data []byte, into any) error {
	var head struct {
		Version int `json:"version"`
	}
	err := json.Unmarshal(data, &head)
	switch {
	case err != nil:
	case head.Version > formatVersion:
		return fault.New(fault.Incompatible, "%s has version %d, and this kosa8 reads up to %d; upgrade kosa8", what, head.Version, formatVersion)
	case head.Version < 1:
		err = errors.New("it has no version")
	default:
		err = json.Unmarshal(data, into)
	}
	if err != nil && fault.CodeOf(err) != fault.Incompatible {
		return fault.New(fault.Corrupt, "%s is damaged: %w", what, err)
	}
	return err
}

func parseRecord(data []byte) (r record, err error) {
	if err := decode("the sandbox's record", data, &r); err != nil {
		return record{}, err
	}
	err = errors.Join(checkName("sandbox", r.Name), r.check())
	if len(r.Slots) == 0 || len(r.Slots) > guest.MaxImages {
		err = errors.New("it lists no image, or too many")
	}
	if err != nil {
		return record{}, fault.New(fault.Corrupt, "the sandbox's record is damaged: %w", err)
	}
	return r, nil
}

func (m *Manager) recordPath(id string) string { return m.path(recordsDir, id+".json") }

// write stores r so that it survives the end of this process. Housekeeping syncs it within about a second, which
// keeps fsync off the path of a fork. The caller holds the turn.
func (s *sandbox) write(r record, added ...checkpointRecord) error {
	r.Version, r.Checkpoints = formatVersion, nil
	s.mu.Lock()
	for _, c := range s.checkpoints {
		r.Checkpoints = append(r.Checkpoints, c.checkpointRecord)
	}
	s.mu.Unlock()
	r.Checkpoints = append(r.Checkpoints, added...)
	data, err := json.Marshal(r)
	if err != nil {
		return err
	}
	defer s.unsynced.Store(true)
	return atomicfile.WriteNoSync(s.m.recordPath(s.id), data)
}

// update changes the record on disk and then in memory, or neither. The caller holds the turn.
func (s *sandbox) update(change func(*record)) error {
	r := s.record()
	change(&r)
	if err := s.write(r); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.rec = r
	return nil
}

// syncRecord makes the record, or its removal, survive a power cut.
func (s *sandbox) syncRecord() error {
	s.unsynced.Store(false)
	file, err := os.Open(s.m.recordPath(s.id))
	if err == nil {
		err = errors.Join(file.Sync(), file.Close())
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return atomicfile.SyncDir(s.m.path(recordsDir))
}

func (m *Manager) syncRecords() {
	for _, s := range m.all() {
		if s.unsynced.Load() {
			m.note("sync a record", s.syncRecord())
		}
	}
}

type homeRecord struct {
	Version int    `json:"version"`
	ID      string `json:"id"`
}

func (m *Manager) readOrigin() (string, error) {
	path, home := m.path("home.json"), homeRecord{formatVersion, newID() + newID()}
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		if data, err = json.Marshal(home); err == nil {
			err = atomicfile.Write(path, data)
		}
	}
	if err == nil {
		err = decode(path, data, &home)
	}
	return home.ID, err
}
