// Package records keeps versioned JSON documents in a folder, one file for each id.
package records

import (
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"

	"github.com/kosa8-vmm/kosa8/internal/base/atomicfile"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// Version is in every JSON document that package sandbox stores.
const Version = 1

// A Store is a folder of records. Calls that change one record must not overlap.
type Store struct {
	Dir      string
	unsynced sync.Map // the ids that were written since they were last synced
}

// Path returns a record's file.
func (s *Store) Path(id string) string { return filepath.Join(s.Dir, id+".json") }

// Recover clears up after a crash, and returns the ids of all records.
func (s *Store) Recover() (ids []string, _ error) {
	if err := atomicfile.Clean(s.Dir); err != nil {
		return nil, err
	}
	entries, err := os.ReadDir(s.Dir)
	for _, entry := range entries {
		if id, ok := strings.CutSuffix(entry.Name(), ".json"); ok {
			ids = append(ids, id)
		}
	}
	return ids, err
}

// Write replaces a record in one step. It survives the end of this process, and once synced, a power cut.
func (s *Store) Write(id string, record any) error {
	data, err := json.Marshal(record)
	if err != nil {
		return err
	}
	defer s.unsynced.Store(id, true)
	return atomicfile.WriteNoSync(s.Path(id), data)
}

// Remove deletes a record, if there is one.
func (s *Store) Remove(id string) error {
	s.unsynced.Delete(id)
	if err := os.Remove(s.Path(id)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// Sync makes a record, or its removal, survive a power cut.
func (s *Store) Sync(id string) error {
	s.unsynced.Delete(id)
	file, err := os.Open(s.Path(id))
	if err == nil {
		err = errors.Join(file.Sync(), file.Close())
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return atomicfile.SyncDir(s.Dir)
}

// SyncAll syncs the records that need it.
func (s *Store) SyncAll() (err error) {
	for id := range s.unsynced.Range {
		err = errors.Join(err, s.Sync(id.(string)))
	}
	return err
}

// HomeID returns the id in a home's own record, which it makes with fresh if there is none.
func HomeID(path, fresh string) (string, error) {
	home := struct {
		Version int    `json:"version"`
		ID      string `json:"id"`
	}{Version, fresh}
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		if data, err = json.Marshal(home); err == nil {
			err = atomicfile.Write(path, data)
		}
	}
	if err == nil {
		err = Decode(path, data, &home)
	}
	return home.ID, err
}

// Decode reads a versioned JSON document.
func Decode(what string, data []byte, into any) error {
	var head struct {
		Version int `json:"version"`
	}
	err := json.Unmarshal(data, &head)
	switch {
	case err != nil:
	case head.Version > Version:
		return fault.New(fault.Incompatible, "%s has version %d, and this kosa8 reads up to %d; upgrade kosa8",
			what, head.Version, Version)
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
