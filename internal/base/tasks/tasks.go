// Package tasks waits for background work. Its one lock is a leaf.
package tasks

import (
	"maps"
	"slices"
	"sync"
)

// A Group counts work in progress. Unlike a sync.WaitGroup, it may be waited for while more work is added.
type Group struct {
	mu      sync.Mutex
	running map[chan struct{}]bool
}

// Add counts work until done is called.
func (g *Group) Add() (done func()) {
	finished := make(chan struct{})
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.running == nil {
		g.running = map[chan struct{}]bool{}
	}
	g.running[finished] = true
	return func() {
		g.mu.Lock()
		defer g.mu.Unlock()
		delete(g.running, finished)
		close(finished)
	}
}

// Go does work in a goroutine.
func (g *Group) Go(work func()) {
	done := g.Add()
	go func() {
		defer done()
		work()
	}()
}

// Wait returns once the work that had been added has finished, and says whether there was any.
func (g *Group) Wait() bool {
	g.mu.Lock()
	pending := slices.Collect(maps.Keys(g.running))
	g.mu.Unlock()
	for _, finished := range pending {
		<-finished
	}
	return len(pending) > 0
}

// Drain also waits for the work that is added meanwhile.
func (g *Group) Drain() {
	for g.Wait() {
	}
}
