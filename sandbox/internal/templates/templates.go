// Package templates keeps the most recently used templates in RAM, and builds each once for all who ask meanwhile.
package templates

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/phase"
	"github.com/kosa8-vmm/kosa8/internal/base/tasks"
)

const limit = 8

// A Template counts its holders. The host may kill the process that holds its memory, and it is then lost.
type Template interface {
	Retain()
	Release()
	Lost() bool
}

// A Cache holds templates by key.
type Cache[K comparable, T Template] struct {
	builds *tasks.Group

	mu      sync.Mutex // also guards the entries' fields
	entries map[K]*entry[T]
}

type entry[T Template] struct {
	done     chan struct{} // closed when the build has ended
	built    bool
	template T
	err      error
	used     time.Time
}

// New returns an empty Cache whose builds run in a group.
func New[K comparable, T Template](builds *tasks.Group) *Cache[K, T] {
	return &Cache[K, T]{builds: builds, entries: map[K]*entry[T]{}}
}

// Get returns a template, which the caller must release. A build goes on if ctx ends, since others may wait for it.
func (c *Cache[K, T]) Get(ctx context.Context, key K, build func() (T, error)) (none T, _ error) {
	for {
		c.drop(func(k K, e *entry[T]) bool { return k == key && e.template.Lost() })
		c.mu.Lock()
		e, underWay := c.entries[key]
		switch {
		case e == nil:
			e = &entry[T]{done: make(chan struct{})}
			c.entries[key] = e
			c.builds.Go(func() { c.fill(key, e, build) })
		case e.built:
			defer c.mu.Unlock()
			e.used = time.Now()
			e.template.Retain()
			return e.template, nil
		}
		c.mu.Unlock()
		if underWay {
			phase.Begin(ctx, "waiting for the template that another command is making")
		}
		select {
		case <-e.done:
			if e.err != nil {
				return none, e.err
			}
		case <-ctx.Done():
			return none, fault.Cause(ctx)
		}
	}
}

func (c *Cache[K, T]) fill(key K, e *entry[T], build func() (T, error)) {
	template, err := build()
	c.mu.Lock()
	e.template, e.built, e.err, e.used = template, err == nil, err, time.Now()
	if err != nil {
		delete(c.entries, key)
	}
	keys := slices.SortedFunc(maps.Keys(c.entries), func(a, b K) int {
		return c.entries[b].used.Compare(c.entries[a].used)
	})
	c.mu.Unlock()
	close(e.done)
	c.Drop(func(key K) bool { return slices.Index(keys, key) >= limit })
}

// Drop releases the built templates that match, which is called with the lock held.
func (c *Cache[K, T]) Drop(match func(K) bool) {
	c.drop(func(key K, _ *entry[T]) bool { return match(key) })
}

func (c *Cache[K, T]) drop(match func(K, *entry[T]) bool) {
	var dropped []T
	c.mu.Lock()
	for key, e := range c.entries {
		if e.built && match(key, e) {
			dropped = append(dropped, e.template)
			delete(c.entries, key)
		}
	}
	c.mu.Unlock()
	for _, template := range dropped {
		template.Release()
	}
}
