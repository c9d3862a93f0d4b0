package records

import (
	"encoding/json"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"
)

// Recover clears up after a crash, and returns every record by its id. A draft counts if usable accepts it, and still
// has to be synced.
func (s *Store) Recover(usable func(draft []byte) bool) (map[string][]byte, error) {
	names, err := s.folder.list()
	if err != nil {
		return nil, err
	}
	slices.Sort(names) // which puts a record before its draft
	found := map[string][]byte{}
	var markers []string
	for _, name := range names {
		suffix := path.Ext(name)
		id := strings.TrimSuffix(name, suffix)
		switch suffix {
		case recordSuffix:
			s.synced[id] = true
			found[id], err = s.folder.read(name)
		case draftSuffix:
			var data []byte
			if data, err = s.folder.read(name); err == nil && usable(data) {
				found[id], s.unsynced[id] = data, &change{data}
			} else if err == nil {
				err = s.folder.remove(name)
			}
		case groupSuffix:
			markers = append(markers, id)
		case tempSuffix:
			err = s.folder.remove(name)
		}
		if err != nil {
			return nil, err
		}
	}
	for _, name := range markers {
		if err := s.recoverGroup(name, found); err != nil {
			return nil, err
		}
	}
	// The last process may have been killed before it synced what it had removed or renamed.
	return found, s.folder.sync()
}

func (s *Store) recoverGroup(name string, found map[string][]byte) (err error) {
	g := &Group{store: s, name: name, members: map[string]bool{}}
	for id, data := range found {
		var m Membership
		if json.Unmarshal(data, &m) == nil && m.Group == name {
			g.ids, g.members[id] = append(g.ids, id), true
		}
	}
	if path.Ext(name) == fmt.Sprint(".", len(g.ids)) {
		g.Complete()
		return nil
	}
	for _, id := range g.ids {
		delete(found, id)
		err = errors.Join(err, s.Remove(id))
	}
	if err != nil {
		return err
	}
	return g.Abandon()
}
