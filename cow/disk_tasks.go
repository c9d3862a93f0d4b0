package cow

import (
	"errors"
	"maps"
	"slices"
)

// A diskTask is background work. It is comparable, and running it again does no harm.
type diskTask interface{ run(*DiskStore) error }

// diskTasks is the queue of one worker, which exists only while there is work. DiskStore.mu guards it.
type diskTasks struct {
	queue   []diskTask
	queued  map[diskTask]struct{}
	failed  map[diskTask]error // tried again when space has been freed, and by Settle
	working bool
}

// schedule queues a task. The caller holds mu.
func (s *DiskStore) schedule(task diskTask) {
	c := &s.tasks
	if _, ok := c.queued[task]; ok {
		return
	}
	delete(c.failed, task)
	c.queued[task] = struct{}{}
	c.queue = append(c.queue, task)
	if !c.working {
		c.working = true
		go s.work()
	}
}

func (s *DiskStore) work() {
	c := &s.tasks
	s.mu.Lock()
	defer s.mu.Unlock()
	for len(c.queue) > 0 {
		task := c.queue[0]
		c.queue = c.queue[1:]
		delete(c.queued, task)
		s.mu.Unlock()
		err := task.run(s)
		s.mu.Lock()
		if _, again := c.queued[task]; err != nil && !again {
			c.failed[task] = err
		} else if _, freed := task.(*layerFile); freed {
			s.retryFailed()
		}
	}
	c.queue, c.working = nil, false
	s.idle.Broadcast()
}

func (s *DiskStore) retryFailed() {
	for task := range s.tasks.failed {
		s.schedule(task)
	}
}

// Settle waits until the background work of merging layers, freeing space and syncing new names
// is done. It returns the errors of work that could not be done, which harm no disk.
func (s *DiskStore) Settle() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.retryFailed()
	for s.tasks.working {
		s.idle.Wait()
	}
	return errors.Join(slices.Collect(maps.Values(s.tasks.failed))...)
}

// A strayFile is the name of a file that nothing refers to.
type strayFile string

func (name strayFile) run(s *DiskStore) error {
	// Until the folder is synced, power loss could bring back whatever referred to the file.
	if err := s.folder.syncEntries(); err != nil {
		return err
	}
	return s.folder.removeIfPresent(string(name))
}
