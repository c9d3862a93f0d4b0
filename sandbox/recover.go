package sandbox

import (
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/history"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/registry"
)

const unsavedReason = "the process that ran it ended without saving it; its disk has what the guest had synced"

// recover reads the records, deletes whatever they do not name, and starts to resume the saved sandboxes.
func (m *Manager) recover() error {
	ids, err := m.records.Recover()
	if err != nil {
		return err
	}
	found := make([]*sandbox, len(ids))
	for i, id := range ids {
		if found[i], err = m.readSandbox(id); err != nil {
			return fmt.Errorf("%s: %w", m.records.Path(id), err)
		}
	}
	for _, s := range found {
		if s.rec.Provisional || s.rec.expired() {
			if err := s.m.records.Remove(s.id); err != nil {
				return err
			}
			continue
		}
		if m.sandboxes.ByName(s.rec.Name) != nil {
			// A power cut can bring back a record that was removed just before its name was used again.
			s.rec.Name = registry.Stem(s.rec.Name) + "-" + s.id
		}
		m.admit(s)
	}
	m.sweep(func(part string) bool {
		owner := m.sandboxes.ByID(ownerOf(part))
		return owner == nil || !owner.needs(part)
	})
	m.garbage.Store(true)
	m.resumeSaved()
	return nil
}

// readSandbox lists a sandbox whose record is damaged as failed, under its id, and keeps all its data.
func (m *Manager) readSandbox(id string) (*sandbox, error) {
	data, err := os.ReadFile(m.records.Path(id))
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
	s.checkpoints.Recover(slices.DeleteFunc(r.Checkpoints, func(c history.Record) bool {
		_, err := m.chunks.Stat(s.checkpointKey(c.ID))
		return fault.CodeOf(err) == fault.NotFound
	}))
	s.rec.Checkpoints = nil
	return s, nil
}

// needs reports whether a disk or stored machine of this sandbox is still in use. Only recover calls it.
func (s *sandbox) needs(part string) bool {
	for _, c := range s.checkpoints.Records() {
		if part == s.checkpointKey(c.ID).Name {
			return true
		}
	}
	damaged := s.rec.Disk == ""
	return damaged || part == s.rec.Disk
}
