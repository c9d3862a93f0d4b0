package sandbox

import "sync"

// tasks counts work in progress. Unlike a sync.WaitGroup, it may be waited for while more work is added.
type tasks struct {
	mu      sync.Mutex
	running map[chan struct{}]bool
}

func (t *tasks) add() (done func()) {
	finished := make(chan struct{})
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.running == nil {
		t.running = map[chan struct{}]bool{}
	}
	t.running[finished] = true
	return func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		delete(t.running, finished)
		close(finished)
	}
}

func (t *tasks) start(work func()) {
	done := t.add()
	go func() {
		defer done()
		work()
	}()
}

// wait returns once the work that had been added has finished, and says whether there was any.
func (t *tasks) wait() bool {
	t.mu.Lock()
	var pending []chan struct{}
	for finished := range t.running {
		pending = append(pending, finished)
	}
	t.mu.Unlock()
	for _, finished := range pending {
		<-finished
	}
	return len(pending) > 0
}

// drain also waits for the work that is added meanwhile.
func (t *tasks) drain() {
	for t.wait() {
	}
}
