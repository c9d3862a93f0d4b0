package sandbox

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/guest"
	"github.com/kosa8-vmm/kosa8/internal/workspace/ledger"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/history"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/records"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/registry"
)

// A record is what survives of a sandbox when its process ends. Writing it is the commit point of every
// transition: disks and chunks are made before the record names them, and removed once it durably does not.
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
	// CopiedFrom is the host folder that a sync reads by default. A snapshot, which may be a stranger's, has no say in
	// it.
	CopiedFrom string `json:"copied_from,omitempty"`
	ledger.Lineage
	records.Membership // of the fork that made it
	// Provisional marks a branch of an explore that has not ended. Only a detached job's outlives its process.
	Provisional bool   `json:"provisional,omitempty"`
	Job         string `json:"job,omitempty"`
	Label       string `json:"label,omitempty"`

	State  State  `json:"state"`
	Reason string `json:"reason,omitempty"`
	// Saved is the state to resume in, if the machine is in the chunk store.
	Saved State `json:"saved,omitempty"`
	// Tracking says that the saved machine has a record of its changes, which is to go on.
	Tracking bool `json:"tracking,omitempty"`

	Disk        string           `json:"disk"`  // its name in the disk store
	Slots       []string         `json:"slots"` // digests of the images that the guest can see; the first is its own
	Ports       []binding        `json:"ports,omitempty"`
	Checkpoints []history.Record `json:"checkpoints,omitempty"` // filled in only on disk
}

// partName names a disk or stored machine, so that it can be traced to its sandbox without the record.
func partName(sandboxID, partID string) string { return sandboxID + "." + partID }

func ownerOf(part string) string {
	owner, _, _ := strings.Cut(part, ".")
	return owner
}

func parseRecord(data []byte) (r record, err error) {
	if err := records.Decode("the sandbox's record", data, &r); err != nil {
		return record{}, err
	}
	err = errors.Join(registry.CheckName("sandbox", r.Name), r.check())
	if len(r.Slots) == 0 || len(r.Slots) > guest.MaxImages {
		err = errors.New("it lists no image, or too many")
	}
	if err != nil {
		return record{}, fault.New(fault.Corrupt, "the sandbox's record is damaged: %w", err)
	}
	return r, nil
}

// write stores r so that it survives the end of this process. Housekeeping syncs it within about a second, which
// keeps fsync off the path of a fork. The caller holds the state lock.
func (s *sandbox) write(r record, added ...history.Record) error {
	r.Version, r.Checkpoints = records.Version, append(s.checkpoints.Records(), added...)
	return s.m.records.Write(s.id, r)
}

// update changes the record on disk and then in memory, or neither. The caller holds the state lock.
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

// syncDiskName comes before a record is made durable, or a power cut could leave that without its disk.
func (m *Manager) syncDiskName(data []byte) error {
	r, _ := parseRecord(data) // one that is damaged names no disk
	if err := m.disks.SyncName(r.Disk); fault.CodeOf(err) != fault.NotFound {
		return err
	}
	return nil
}

const unsavedReason = "the process that ran it ended without saving it; its disk has what the guest had synced"

// recover reads the records, deletes whatever they do not name, and starts to resume the saved sandboxes.
func (m *Manager) recover() error {
	disks := m.disks.Names()
	stored, err := m.records.Recover(func(draft []byte) bool {
		r, err := parseRecord(draft)
		return fault.CodeOf(err) == fault.Incompatible || slices.Contains(disks, r.Disk)
	})
	if err != nil {
		return err
	}
	var found []*sandbox
	for _, id := range slices.Sorted(maps.Keys(stored)) {
		s, err := m.readSandbox(id, stored[id])
		if err != nil {
			return fmt.Errorf("%s: %w", m.records.Path(id), err)
		}
		found = append(found, s)
	}
	for _, s := range found {
		if s.rec.Provisional && !m.ownsBranches(s.rec.Job) || s.rec.expired() {
			if err := s.m.records.Remove(s.id); err != nil {
				return err
			}
			continue
		}
		if m.sandboxes.ByName(s.rec.Name) != nil {
			// A power cut can bring back a record that was removed just before its name was used again.
			s.rec.Name = registry.Stem(s.rec.Name) + "-" + s.id
		}
		m.sandboxes.Add(s)
	}
	// On a full disk this fails, and the home must open all the same. An older record may then still need its parts.
	m.logErr("sync a record", m.records.SyncAll())
	m.sweep(func(part string) bool {
		owner := m.sandboxes.ByID(ownerOf(part))
		return m.records.Synced(ownerOf(part)) && (owner == nil || !owner.needs(part))
	})
	for _, line := range m.ledgers.Lines() {
		m.forgetLine(line)
	}
	m.garbage.Store(true)
	m.resumeSaved()
	m.resumeJobs()
	m.trimOrigins(keptOrigins)
	return nil
}

// readSandbox lists a sandbox whose record is damaged as failed, under its id, and keeps all its data.
func (m *Manager) readSandbox(id string, data []byte) (*sandbox, error) {
	r, err := parseRecord(data)
	if fault.CodeOf(err) == fault.Corrupt {
		return m.newSandbox(id, record{Name: id, State: Failed, Reason: err.Error()}, offline), nil
	}
	policy, badRules := r.Rules.Compile()
	if err := errors.Join(err, badRules); err != nil {
		return nil, err
	}
	switch {
	case r.Saved != "":
		r.State, r.Reason = r.Saved, ""
	case r.State != Stopped && r.State != Failed:
		r.State, r.Reason = Stopped, unsavedReason
	}
	s := m.newSandbox(id, r, policy)
	s.checkpoints.Recover(slices.DeleteFunc(r.Checkpoints, func(c history.Record) bool {
		_, err := m.chunks.Stat(s.checkpointKey(c.ID))
		return fault.CodeOf(err) == fault.NotFound
	}))
	s.rec.Checkpoints = nil
	return s, nil
}

// needs reports whether a disk or stored machine of this sandbox is still in use. Only recover calls it.
func (s *sandbox) needs(part string) bool {
	owns := func(c history.Record) bool { return part == s.checkpointKey(c.ID).Name }
	damaged := s.rec.Disk == ""
	return damaged || part == s.rec.Disk || slices.ContainsFunc(s.checkpoints.Records(), owns)
}
