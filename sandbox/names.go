package sandbox

import (
	"crypto/rand"
	"encoding/hex"
	"fmt"
	"regexp"
	"strconv"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

const (
	maxName = 100
	// maxStem leaves room for a generated suffix, however deep forks nest.
	maxStem = maxName - 20
)

var namePattern = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]*$`)

func checkName(kind, name string) error {
	if len(name) > maxName || !namePattern.MatchString(name) {
		return fault.New(fault.Invalid,
			"%.120q is not a valid %s name: use up to %d letters, digits, dots, dashes and underscores, starting with a letter or digit",
			name, kind, maxName)
	}
	return nil
}

func newID() string {
	var id [6]byte
	rand.Read(id[:])
	return hex.EncodeToString(id[:])
}

func clip(name string, length int) string { return name[:min(len(name), length)] }

// A namer picks names that are not taken.
type namer func(taken func(name string) bool) ([]string, error)

func exactly(names ...string) namer {
	return func(taken func(string) bool) ([]string, error) {
		for _, name := range names {
			if err := checkName("sandbox", name); err != nil {
				return nil, err
			}
			if taken(name) {
				return nil, fault.New(fault.Exists, "a sandbox named %s exists already; remove it or choose another name", name)
			}
		}
		return names, nil
	}
}

func givenOrRandom(name string) namer {
	if name == "" {
		name = "sandbox-" + newID()[:8]
	}
	return exactly(name)
}

func numbered(prefix string, count int) namer {
	names := make([]string, count)
	for i := range names {
		names[i] = prefix + strconv.Itoa(i+1)
	}
	return exactly(names...)
}

func forkNames(parent string, count int) namer {
	return func(taken func(string) bool) (names []string, _ error) {
		for n := 1; len(names) < count; n++ {
			if name := fmt.Sprintf("%s-fork-%d", clip(parent, maxStem), n); !taken(name) {
				names = append(names, name)
			}
		}
		return names, nil
	}
}

func branchNames(parent string, count int, now time.Time) namer {
	return func(taken func(string) bool) ([]string, error) {
		for stamp := now.Unix() % 100000; ; stamp++ {
			names, err := numbered(fmt.Sprintf("%s-explore-%05d", clip(parent, maxStem), stamp), count)(taken)
			if fault.CodeOf(err) != fault.Exists {
				return names, err
			}
		}
	}
}

// reserve keeps names from other callers until they are admitted or unreserved.
func (m *Manager) reserve(pick namer) ([]string, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	names, err := pick(func(name string) bool { _, taken := m.names[name]; return taken })
	for _, name := range names {
		m.names[name] = nil
	}
	return names, err
}

func (m *Manager) unreserve(names ...string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, name := range names {
		delete(m.names, name)
	}
}
