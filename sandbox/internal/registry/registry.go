// Package registry finds a home's sandboxes by name and id, and picks the names of new ones.
package registry

import (
	"crypto/rand"
	"encoding/hex"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// An Entry knows its keys.
type Entry interface{ Keys() (id, name string) }

// A Registry holds entries whose names and ids are unique.
type Registry[T Entry] struct {
	mu   sync.Mutex
	ids  map[string]string // by name; "" reserves the name
	byID map[string]T
}

// New returns an empty Registry.
func New[T Entry]() *Registry[T] { return &Registry[T]{ids: map[string]string{}, byID: map[string]T{}} }

// Reserve keeps names from other callers until they are added or released.
func (r *Registry[T]) Reserve(pick Namer) ([]string, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	names, err := pick(func(name string) bool { _, taken := r.ids[name]; return taken })
	for _, name := range names {
		r.ids[name] = ""
	}
	return names, err
}

// Release frees names, and removes any entries that have them.
func (r *Registry[T]) Release(names ...string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, name := range names {
		delete(r.byID, r.ids[name])
		delete(r.ids, name)
	}
}

// Add makes entries visible, all at once. It calls Keys with the lock held.
func (r *Registry[T]) Add(entries ...T) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, e := range entries {
		id, name := e.Keys()
		r.ids[name], r.byID[id] = id, e
	}
}

// Rename moves an entry to a name that was reserved for it.
func (r *Registry[T]) Rename(from, to string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.ids[to] = r.ids[from]
	delete(r.ids, from)
}

// ByName returns the zero value if no entry has the name.
func (r *Registry[T]) ByName(name string) T {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.byID[r.ids[name]]
}

// ByID returns the zero value if no entry has the id.
func (r *Registry[T]) ByID(id string) T {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.byID[id]
}

// All returns every value, in no order.
func (r *Registry[T]) All() []T {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Collect(maps.Values(r.byID))
}

// Taken counts the names that are in use or reserved.
func (r *Registry[T]) Taken() int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return len(r.ids)
}

const (
	maxName = 100
	// maxStem leaves room for a generated suffix, however deep forks nest.
	maxStem = maxName - 20
)

var namePattern = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]*$`)

// CheckName refuses a name that a sandbox or snapshot cannot have.
func CheckName(kind, name string) error {
	if len(name) > maxName || !namePattern.MatchString(name) {
		return fault.New(fault.Invalid, "%.120q is not a valid %s name: use up to %d letters, digits, dots, "+
			"dashes and underscores, starting with a letter or digit", name, kind, maxName)
	}
	return nil
}

// NewID returns 12 random hex digits.
func NewID() string {
	var id [6]byte
	rand.Read(id[:])
	return hex.EncodeToString(id[:])
}

// Stem shortens a name, so that it stays valid with a suffix.
func Stem(name string) string { return name[:min(len(name), maxStem)] }

// A Namer picks names that are not taken.
type Namer func(taken func(name string) bool) ([]string, error)

// Exactly picks these names or fails.
func Exactly(names ...string) Namer {
	return func(taken func(string) bool) ([]string, error) {
		for _, name := range names {
			if err := CheckName("sandbox", name); err != nil {
				return nil, err
			}
			if taken(name) {
				return nil, fault.New(fault.Exists,
					"a sandbox named %s exists already; remove it or choose another name", name)
			}
		}
		return names, nil
	}
}

// GivenOrRandom picks name, or makes one up if it is empty.
func GivenOrRandom(name string) Namer {
	if name == "" {
		name = "sandbox-" + NewID()[:8]
	}
	return Exactly(name)
}

// Numbered picks prefix1, prefix2 and so on.
func Numbered(prefix string, count int) Namer {
	names := make([]string, count)
	for i := range names {
		names[i] = prefix + strconv.Itoa(i+1)
	}
	return Exactly(names...)
}

// ForkNames picks the first free ones of PARENT-fork-N.
func ForkNames(parent string, count int) Namer {
	return func(taken func(string) bool) (names []string, _ error) {
		for n := 1; len(names) < count; n++ {
			if name := fmt.Sprintf("%s-fork-%d", Stem(parent), n); !taken(name) {
				names = append(names, name)
			}
		}
		return names, nil
	}
}

// BranchNames picks PARENT-explore-STAMPN, with the first stamp from now that is free.
func BranchNames(parent string, count int, now time.Time) Namer {
	return func(taken func(string) bool) ([]string, error) {
		for stamp := now.Unix() % 100000; ; stamp++ {
			names, err := Numbered(fmt.Sprintf("%s-explore-%05d", Stem(parent), stamp), count)(taken)
			if fault.CodeOf(err) != fault.Exists {
				return names, err
			}
		}
	}
}
