// Package records keeps versioned JSON documents in a folder, so that writing one waits for no disk, and yet a power
// cut never takes what was synced.
//
// A write goes to a draft, ID.new. A sync writes the same bytes afresh, and only once they are on the disk do they
// replace ID.json. A draft that a power cut has spoilt is void.
//
// Lock order: Store.syncing, then Store.mu, which is held across no fsync.
package records

import (
	"encoding/json"
	"errors"
	"maps"
	"path/filepath"
	"slices"
	"sync"
)

const (
	recordSuffix = ".json"
	draftSuffix  = ".new"
	groupSuffix  = ".group"
	tempSuffix   = ".tmp"
)

// A Store is a folder of records. Calls that change one record must not overlap.
type Store struct {
	dir    string
	folder folder
	// prepare makes durable whatever a record refers to.
	prepare func(data []byte) error

	syncing sync.Mutex

	mu       sync.Mutex
	unsynced map[string]*change
	synced   map[string]bool // the records that have, or may come back as, an ID.json
	groups   map[*Group]bool // those that are complete, and still have their marker
}

// A change is the latest state of a record that is not yet durable.
type change struct{ data []byte } // nil for a removal

// New returns the store of a folder that exists. Before a record becomes durable, prepare must succeed for it.
func New(dir string, prepare func(data []byte) error) *Store {
	return &Store{
		dir: dir, folder: osFolder(dir), prepare: prepare,
		unsynced: map[string]*change{}, synced: map[string]bool{}, groups: map[*Group]bool{},
	}
}

// Path returns the file of a record that has been synced.
func (s *Store) Path(id string) string { return filepath.Join(s.dir, id+recordSuffix) }

// Write replaces a record in one step. It survives the end of this process, and once synced, a power cut.
func (s *Store) Write(id string, record any) error {
	data, err := json.Marshal(record)
	if err != nil {
		return err
	}
	temp := id + draftSuffix + tempSuffix
	if err := s.folder.write(temp, data, false); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.folder.rename(temp, id+draftSuffix); err != nil {
		return err
	}
	s.unsynced[id] = &change{data}
	return nil
}

// Remove deletes a record, if there is one. Until it is synced, a power cut may bring it back.
func (s *Store) Remove(id string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.release(s.groupOf(id)); err != nil {
		return err
	}
	// The draft goes last, or a crash could bring back an older state.
	for _, suffix := range []string{recordSuffix, draftSuffix} {
		if err := s.folder.remove(id + suffix); err != nil {
			return err
		}
	}
	// A draft that comes back is void without what it refers to, so its removal needs no sync.
	if delete(s.unsynced, id); s.synced[id] {
		s.unsynced[id] = &change{}
	}
	return nil
}

// Synced reports whether a record, or its removal, would survive a power cut.
func (s *Store) Synced(id string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.unsynced[id] == nil && s.groupOf(id) == nil
}

// Sync makes a record, or its removal, survive a power cut. What fails is tried again by the next sync.
func (s *Store) Sync(id string) error {
	if s.Synced(id) {
		return nil
	}
	return s.sync(func(other string, c *change) bool {
		group := s.groupOf(id)
		return other == id || c.data == nil || group != nil && group.members[other]
	})
}

// SyncAll syncs the records that need it.
func (s *Store) SyncAll() error { return s.sync(func(string, *change) bool { return true }) }

// sync calls wanted with mu held.
func (s *Store) sync(wanted func(id string, c *change) bool) error {
	s.syncing.Lock()
	defer s.syncing.Unlock()
	s.mu.Lock()
	changes := maps.Clone(s.unsynced)
	maps.DeleteFunc(changes, func(id string, c *change) bool { return !wanted(id, c) })
	s.mu.Unlock()

	var errs []error
	for _, id := range slices.Sorted(maps.Keys(changes)) {
		if err := s.commit(id, changes[id]); err != nil {
			errs = append(errs, err)
			delete(changes, id)
		}
	}
	if len(changes) > 0 {
		if err := s.folder.sync(); err != nil {
			return errors.Join(append(errs, err)...)
		}
	}
	return errors.Join(append(errs, s.settle(changes))...)
}

// commit puts a change in place of the record. It writes from memory, since the host drops what it failed to sync.
func (s *Store) commit(id string, c *change) error {
	if c.data == nil {
		return nil
	}
	temp := id + recordSuffix + tempSuffix
	if err := s.prepare(c.data); err != nil {
		return err
	}
	if err := s.folder.write(temp, c.data, true); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if latest := s.unsynced[id]; latest == nil || latest.data == nil {
		return s.folder.remove(temp)
	}
	s.synced[id] = true
	return s.folder.rename(temp, id+recordSuffix)
}

// settle removes the drafts and markers that durable changes have made needless.
func (s *Store) settle(changes map[string]*change) (err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for id, c := range changes {
		if s.unsynced[id] != c {
			continue
		}
		if delete(s.unsynced, id); c.data == nil {
			delete(s.synced, id)
		} else {
			err = errors.Join(err, s.folder.remove(id+draftSuffix))
		}
	}
	for group := range s.groups {
		if !slices.ContainsFunc(group.ids, func(id string) bool { return s.unsynced[id] != nil }) {
			err = errors.Join(err, s.release(group))
		}
	}
	return err
}
