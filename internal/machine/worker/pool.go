package worker

import "sync"

// spareCount covers a small fork. A larger one starts the rest itself, side by side.
const spareCount = 4

// pool keeps spare workers while any worker is in use, so a program with no VM has no process.
type pool struct {
	backend string

	mu      sync.Mutex // guards the rest
	inUse   int
	spares  []*process
	filling chan struct{} // closed when fill returns; nil unless it runs
}

// take returns a worker that has accepted a first request. release must be called once for it.
func (w *pool) take(request message) (*process, error) {
	w.mu.Lock()
	w.inUse++
	w.mu.Unlock()
	// The host may have killed a spare while it waited.
	for p := w.nextSpare(); p != nil; p = w.nextSpare() {
		if p.do(vmSocket, request) == nil {
			return p, nil
		}
		p.stop()
	}
	p, err := start(w.backend)
	if err == nil {
		if err = p.do(vmSocket, request); err == nil {
			return p, nil
		}
		p.stop()
	}
	w.release()
	return nil, err
}

func (w *pool) nextSpare() (p *process) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if len(w.spares) > 0 {
		p, w.spares = w.spares[0], w.spares[1:]
	}
	return p
}

// release stops the spares if no worker is left in use.
func (w *pool) release() {
	w.mu.Lock()
	if w.inUse--; w.inUse > 0 {
		w.mu.Unlock()
		return
	}
	spares, filling := w.spares, w.filling
	w.spares, w.filling = nil, nil
	w.mu.Unlock()
	for _, p := range spares {
		p.stop()
	}
	if filling != nil {
		<-filling
	}
}

// refill starts spares in the background, one at a time.
func (w *pool) refill() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.filling == nil && w.inUse > 0 && len(w.spares) < spareCount {
		w.filling = make(chan struct{})
		go w.fill(w.filling)
	}
}

func (w *pool) fill(done chan struct{}) {
	defer close(done)
	for more := true; more; {
		p, err := start(w.backend) // if it fails, take meets the same error and reports it
		w.mu.Lock()
		wanted := w.filling == done
		if wanted && err == nil {
			w.spares = append(w.spares, p)
		}
		if more = wanted && err == nil && len(w.spares) < spareCount; wanted && !more {
			w.filling = nil
		}
		w.mu.Unlock()
		if !wanted && err == nil {
			p.stop()
		}
	}
}
