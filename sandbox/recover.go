package sandbox

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/kosa8-vmm/kosa8/internal/base/atomicfile"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

const unsavedReason = "the process that ran it ended without saving it; its disk has what the guest had synced"

// recover reads the records, deletes whatever they do not name, and starts to resume the saved sandboxes.
func (m *Manager) recover() error {
	if err := atomicfile.Clean(m.path(recordsDir)); err != nil {
		return err
	}
	entries, err := os.ReadDir(m.path(recordsDir))
	if err != nil {
		return err
	}
	var found []*sandbox
	for _, entry := range entries {
		if id, ok := strings.CutSuffix(entry.Name(), ".json"); ok {
			s, err := m.readSandbox(id)
			if err != nil {
				return fmt.Errorf("%s: %w", m.recordPath(id), err)
			}
			found = append(found, s)
		}
	}
	for _, s := range found {
		if s.rec.Provisional || s.rec.expired() {
			if err := s.unlink(); err != nil {
				return err
			}
			continue
		}
		if m.names[s.rec.Name] != nil {
			// A power cut can bring back a record that was removed just before its name was used again.
			s.rec.Name = clip(s.rec.Name, maxStem) + "-" + s.id
		}
		m.admit(s)
	}
	m.sweep(func(part string) bool {
		owner := m.byID[ownerOf(part)]
		return owner == nil || !owner.needs(part)
	})
	m.garbage.Store(true)
	m.resumeSaved()
	return nil
}

// readSandbox lists a sandbox whose record is damaged as failed, under its id, and keeps all its data.
func (m *Manager) readSandbox(id string) (*sandbox, error) {
	data, err := os.ReadFile(m.recordPath(id))
	if err != nil {
		return nil, err
	}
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
	for _, c := range r.Checkpoints {
		if _, err := m.chunks.Stat(s.checkpointKey(c.ID)); fault.CodeOf(err) != fault.NotFound {
			s.checkpoints = append(s.checkpoints, &checkpoint{checkpointRecord: c, durable: true})
		}
	}
	s.checkpoints, s.rec.Checkpoints = latest(s.checkpoints), nil
	return s, nil
}

// needs reports whether a disk or stored machine of this sandbox is still in use. Only recover calls it.
func (s *sandbox) needs(part string) bool {
	for _, c := range s.checkpoints {
		if part == s.checkpointKey(c.ID).Name {
			return true
		}
	}
	damaged := s.rec.Disk == ""
	return damaged || part == s.rec.Disk
}
