package cow

import (
	"errors"
	"maps"
	"slices"
)

// A diskChore is background work. It is comparable, and running it again does no harm.
type diskChore interface{ tidy(*DiskStore) error }

// diskChores is the queue of one worker, which exists only while there is work. DiskStore.mu guards it.
type diskChores struct {
	queue   []diskChore
	queued  map[diskChore]struct{}
	failed  map[diskChore]error // tried again when space has been freed, and by Settle
	working bool
}

// schedule queues a chore. The caller holds mu.
func (s *DiskStore) schedule(chore diskChore) {
	c := &s.chores
	if _, ok := c.queued[chore]; ok {
		return
	}
	delete(c.failed, chore)
	c.queued[chore] = struct{}{}
	c.queue = append(c.queue, chore)
	if !c.working {
		c.working = true
		go s.work()
	}
}

func (s *DiskStore) work() {
	c := &s.chores
	s.mu.Lock()
	defer s.mu.Unlock()
	for len(c.queue) > 0 {
		chore := c.queue[0]
		c.queue = c.queue[1:]
		delete(c.queued, chore)
		s.mu.Unlock()
		err := chore.tidy(s)
		s.mu.Lock()
		if _, again := c.queued[chore]; err != nil && !again {
			c.failed[chore] = err
		} else if _, freed := chore.(*layerFile); freed {
			s.retryFailed()
		}
	}
	c.queue, c.working = nil, false
	s.idle.Broadcast()
}

func (s *DiskStore) retryFailed() {
	for chore := range s.chores.failed {
		s.schedule(chore)
	}
}

// Settle waits until the background work of merging layers, freeing space and syncing new names
// is done. It returns the errors of work that could not be done, which harm no disk.
func (s *DiskStore) Settle() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.retryFailed()
	for s.chores.working {
		s.idle.Wait()
	}
	return errors.Join(slices.Collect(maps.Values(s.chores.failed))...)
}

// A strayFile is the name of a file that nothing refers to.
type strayFile string

func (name strayFile) tidy(s *DiskStore) error {
	// Until the folder is synced, power loss could bring back whatever referred to the file.
	if err := s.folder.syncEntries(); err != nil {
		return err
	}
	return s.folder.removeIfPresent(string(name))
}
