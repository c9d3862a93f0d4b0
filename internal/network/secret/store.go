// Package secret keeps values that guests may use but never see, and the authority under which the gateway ends TLS
// to put them into requests. No error from here quotes a value. Its locks are leaves.
package secret

import (
	"encoding/json"
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/atomicfile"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/network/netrule"
)

const (
	fileName = "secrets.json"
	version  = 1

	maxSecrets = 256
	maxHosts   = 64
)

// A Store is the secrets of a home.
type Store struct {
	dir     string
	current atomic.Pointer[contents]
	damage  error // why the file could not be read; nothing is then stored over it

	writing sync.Mutex
	leaves  sync.Map // certificates, by host name
}

// contents never change once they are current.
type contents struct {
	Version   int              `json:"version"`
	Authority string           `json:"authority,omitempty"` // its certificate and key, in PEM
	Secrets   map[string]entry `json:"secrets"`
}

type entry struct {
	Value   string    `json:"value"`
	Hosts   []string  `json:"hosts"`
	Updated time.Time `json:"updated"`
}

// Open reads the secrets in a folder, which need not exist. If they are damaged, only calls that need them fail.
func Open(dir string) (*Store, error) {
	_ = atomicfile.Clean(dir) // a crash may have left a value that has since been withdrawn
	return read(dir)
}

func read(dir string) (*Store, error) {
	s, path := &Store{dir: dir}, filepath.Join(dir, fileName)
	stored := contents{Version: version}
	data, err := os.ReadFile(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
	case err != nil:
		return nil, err
	case json.Unmarshal(data, &stored) != nil:
		stored, s.damage = contents{}, fault.New(
			fault.Corrupt,
			"%s is damaged; delete it, and set the secrets again",
			path,
		)
	case stored.Version > version:
		return nil, fault.New(fault.Incompatible, "%s has version %d, and this kosa8 reads up to %d; upgrade kosa8",
			path, stored.Version, version)
	}
	s.current.Store(&stored)
	return s, nil
}

// update makes a change durable, and then current.
func (s *Store) update(change func(*contents) error) error {
	if s.damage != nil {
		return s.damage
	}
	s.writing.Lock()
	defer s.writing.Unlock()
	next := *s.current.Load()
	next.Secrets = maps.Collect(maps.All(next.Secrets))
	if err := change(&next); err != nil {
		return err
	}
	data, err := json.Marshal(next)
	if err == nil {
		err = errors.Join(os.MkdirAll(s.dir, 0o700), atomicfile.SyncDir(filepath.Dir(s.dir)))
	}
	if err == nil {
		err = atomicfile.Write(filepath.Join(s.dir, fileName), data)
	}
	if err == nil {
		s.current.Store(&next)
	}
	return err
}

// Set stores a secret, or replaces it. With no hosts, one that exists keeps its own.
func (s *Store) Set(name, value string, hosts []string) (set types.Secret, err error) {
	if err := errors.Join(netrule.CheckSecretName(name), types.CheckSecretValue(value)); err != nil {
		return set, err
	}
	if len(hosts) > maxHosts {
		return set, fault.New(fault.Invalid, "a secret can have at most %d hosts", maxHosts)
	}
	e := entry{Value: value, Updated: time.Now()}
	for _, text := range hosts {
		host, err := netrule.ParseSecretHost(text)
		if err != nil {
			return set, err
		}
		e.Hosts = append(e.Hosts, host)
	}
	err = s.update(func(c *contents) (err error) {
		old, exists := c.Secrets[name]
		switch {
		case len(hosts) == 0 && !exists:
			return fault.New(fault.Invalid, "a new secret needs at least one host that it may be sent to")
		case !exists && len(c.Secrets) >= maxSecrets:
			return fault.New(fault.Exhausted, "there are %d secrets, which is the limit; remove some", maxSecrets)
		case len(hosts) == 0:
			e.Hosts = old.Hosts
		}
		if c.Secrets[name] = e; c.Authority == "" {
			c.Authority, err = newAuthority()
		}
		return err
	})
	return e.describe(name), err
}

func (e entry) describe(name string) types.Secret {
	return types.Secret{Name: name, Hosts: slices.Clone(e.Hosts), Updated: e.Updated}
}

// Remove withdraws a secret.
func (s *Store) Remove(name string) error {
	return s.update(func(c *contents) error {
		err := c.check(name)
		delete(c.Secrets, name)
		return err
	})
}

// List describes the secrets, by name.
func (s *Store) List() ([]types.Secret, error) {
	list := []types.Secret{}
	for name, e := range s.current.Load().Secrets {
		list = append(list, e.describe(name))
	}
	slices.SortFunc(list, func(a, b types.Secret) int { return strings.Compare(a.Name, b.Name) })
	return list, s.damage
}

// Check fails unless each name is a secret's.
func (s *Store) Check(names []string) error {
	if s.damage != nil && len(names) > 0 {
		return s.damage
	}
	return s.current.Load().check(names...)
}

func (c *contents) check(names ...string) error {
	for _, name := range names {
		if _, ok := c.Secrets[name]; !ok {
			return fault.New(fault.NotFound, "no secret is named %.100q; `kosa8 secret set` makes one", name)
		}
	}
	return nil
}
