package records

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"syscall"
	"testing"

	"pgregory.net/rapid"
)

type fakeFile struct {
	data    []byte
	durable bool
}

type listing map[string]*fakeFile

// A fakeFolder keeps changes to names in order, as a journal does, and contents only once they are synced.
type fakeFolder struct {
	versions []listing // the first is on the disk, and the last is the present
	changed  func()
	failing  bool // every sync fails
}

func (f *fakeFolder) now() listing { return f.versions[len(f.versions)-1] }

func (f *fakeFolder) change(edit func(listing)) error {
	next := maps.Clone(f.now())
	edit(next)
	f.versions = append(f.versions, next)
	f.changed()
	return nil
}

func (f *fakeFolder) list() ([]string, error)          { return slices.Collect(maps.Keys(f.now())), nil }
func (f *fakeFolder) read(name string) ([]byte, error) { return f.now()[name].data, nil }

func (f *fakeFolder) write(name string, data []byte, durable bool) error {
	if durable && f.failing {
		return syscall.EIO
	}
	return f.change(func(l listing) { l[name] = &fakeFile{data, durable} })
}

func (f *fakeFolder) rename(from, to string) error {
	return f.change(func(l listing) { l[to] = l[from]; delete(l, from) })
}

func (f *fakeFolder) remove(name string) error {
	return f.change(func(l listing) { delete(l, name) })
}

func (f *fakeFolder) sync() error {
	if f.failing {
		return syscall.EIO
	}
	f.versions = []listing{f.now()}
	return nil
}

func storeOn(l listing) (*Store, *fakeFolder) {
	s, f := New("", func([]byte) error { return nil }), &fakeFolder{versions: []listing{l}, changed: func() {}}
	s.folder = f
	return s, f
}

type numbered struct {
	Membership
	N int
}

// A model knows which versions of each record may be found. Version 0 is absence.
type model struct {
	*rapid.T
	store          *Store
	folder         *fakeFolder
	latest, synced map[string]int
	removed        map[string]bool
	writing        string
	groups         [][]string // of which no record has been removed
}

// recovered opens what a kill leaves, or with cut a loss of power. A draft is void once its removal is synced, as
// what it refers to then goes.
func (m *model) recovered(l listing, cut bool) map[string]int {
	left := listing{}
	for name, file := range l {
		id, _, _ := strings.Cut(name, ".")
		if left[name] = file; !file.durable && (cut || m.removed[id] && m.synced[id] < 0) {
			left[name] = &fakeFile{}
		}
	}
	s, _ := storeOn(left)
	stored, err := s.Recover(json.Valid)
	found := map[string]int{}
	for id, data := range stored {
		var r numbered
		if err := json.Unmarshal(data, &r); err != nil {
			m.Fatalf("%s is damaged: %v", id, err)
		}
		found[id] = r.N
	}
	if err != nil {
		m.Fatal(err)
	}
	for _, ids := range m.groups {
		if slices.ContainsFunc(ids, func(id string) bool { return (found[id] == 0) != (found[ids[0]] == 0) }) {
			m.Fatalf("of the group %v, there is %v", ids, found)
		}
	}
	return found
}

func (m *model) check() {
	for _, l := range m.folder.versions {
		for _, cut := range []bool{true, false} {
			found := m.recovered(l, cut)
			for id, synced := range m.synced {
				if synced < 0 && found[id] > 0 || found[id] < synced && (found[id] > 0 || !m.removed[id]) {
					m.Fatalf("%s was synced as %d, and is %d", id, synced, found[id])
				}
			}
		}
	}
	for id, n := range m.recovered(m.folder.now(), false) {
		if n < m.latest[id] && id != m.writing {
			m.Fatalf("a kill takes %s from %d back to %d", id, m.latest[id], n)
		}
	}
}

func (m *model) must(err error) {
	if err != nil {
		m.Fatal(err)
	}
}

func (m *model) write(id string, in *Group) {
	m.writing = id
	m.latest[id]++
	m.must(m.store.Write(id, numbered{in.Membership(), m.latest[id]}))
	m.writing = ""
}

func (m *model) noteSynced(ids ...string) {
	for _, id := range ids {
		if m.synced[id] = m.latest[id]; m.removed[id] {
			m.synced[id] = -1
		}
	}
}

func TestAPowerCutAtAnyStepLosesNothingSynced(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		m := &model{T: t, latest: map[string]int{}, synced: map[string]int{}, removed: map[string]bool{}}
		m.store, m.folder = storeOn(listing{})
		m.folder.changed = m.check
		ids, groups := []string{"first"}, map[string]*Group{}
		m.write(ids[0], nil)
		for range rapid.IntRange(1, 12).Draw(t, "steps") {
			id := rapid.SampledFrom(ids).Draw(t, "id")
			m.folder.failing = rapid.IntRange(0, 3).Draw(t, "failure") == 0
			switch step := rapid.IntRange(0, 4).Draw(t, "step"); {
			case step == 0:
				born := []string{fmt.Sprint("a", len(ids)), fmt.Sprint("b", len(ids))}
				g, err := m.store.Begin(born)
				m.must(err)
				ids, m.groups = append(ids, born...), append(m.groups, born)
				for _, id := range born {
					groups[id] = g
					m.write(id, g)
				}
				g.Complete()
			case step == 1 && m.store.Sync(id) == nil:
				m.noteSynced(id)
			case step == 2 && m.store.SyncAll() == nil:
				m.noteSynced(ids...)
			case step == 3 && !m.removed[id]:
				m.write(id, groups[id])
			case step == 4:
				m.removed[id] = true
				m.groups = slices.DeleteFunc(m.groups, func(ids []string) bool { return slices.Contains(ids, id) })
				m.must(m.store.Remove(id))
			}
			m.check()
		}
		// Whatever failed is tried again.
		m.folder.failing = false
		m.must(m.store.SyncAll())
		m.noteSynced(ids...)
		m.check()
	})
}
