package records

import "fmt"

// Membership is part of each record that is written in a Group.
type Membership struct {
	Group string `json:"group,omitempty"`
}

// A Group is new records that must all be there after a crash, or none. While its marker exists, Recover counts them.
// The marker is empty, with the count in its name, since a file system that loses unsynced contents still keeps
// changes to names in order. A nil Group does nothing.
type Group struct {
	store   *Store
	name    string
	ids     []string
	members map[string]bool
}

// Begin must come before the first of the records is written, and be followed by Complete or Abandon.
func (s *Store) Begin(ids []string) (*Group, error) {
	g := &Group{store: s, name: fmt.Sprintf("%s.%d", ids[0], len(ids)), ids: ids, members: map[string]bool{}}
	for _, id := range ids {
		g.members[id] = true
	}
	return g, s.folder.write(g.name+groupSuffix, nil, false)
}

// Membership is what each record must hold.
func (g *Group) Membership() Membership {
	if g == nil {
		return Membership{}
	}
	return Membership{g.name}
}

// Complete says that all are written. From then on, removing one leaves the rest.
func (g *Group) Complete() {
	if g != nil {
		g.store.mu.Lock()
		defer g.store.mu.Unlock()
		g.store.groups[g] = true
	}
}

// Abandon says that those that were written have been removed.
func (g *Group) Abandon() error {
	if g == nil {
		return nil
	}
	return g.store.folder.remove(g.name + groupSuffix)
}

// groupOf and release need mu.
func (s *Store) groupOf(id string) *Group {
	for g := range s.groups {
		if g.members[id] {
			return g
		}
	}
	return nil
}

func (s *Store) release(g *Group) error {
	err := g.Abandon()
	if err == nil {
		delete(s.groups, g)
	}
	return err
}
