package sandbox

import (
	"errors"
	"strings"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/guest"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/history"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/records"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/registry"
)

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
