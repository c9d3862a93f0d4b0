package sandbox

import "time"

// Timing tells Options.Observer how long one operation took.
type Timing struct {
	Op       string // create, fork, checkpoint, rewind or restore; an explore reports its fork
	Sandbox  string
	Children int
	Total    time.Duration
	Phases   []Phase // in order
	Err      error
}

// Phase is one step of an operation: admit, image, template, load, sync, hold, capture, clone, wake or copy.
type Phase struct {
	Name     string
	Duration time.Duration
}

// A stopwatch builds a Timing. Laps on a nil one are ignored.
type stopwatch struct {
	Timing
	start, last time.Time
}

func startWatch(op, sandbox string) *stopwatch {
	now := time.Now()
	return &stopwatch{Timing{Op: op, Sandbox: sandbox}, now, now}
}

func (w *stopwatch) lap(phase string) {
	if w == nil {
		return
	}
	now := time.Now()
	w.Phases = append(w.Phases, Phase{phase, now.Sub(w.last)})
	w.last = now
}

func (m *Manager) report(w *stopwatch, err error) {
	w.Total, w.Err = time.Since(w.start), err
	if err != nil {
		m.log.Warn(w.Op+" failed", "sandbox", w.Sandbox, "error", err)
	} else {
		m.log.Info(w.Op, "sandbox", w.Sandbox, "children", w.Children, "duration", w.Total)
	}
	if m.options.Observer != nil {
		m.options.Observer(w.Timing)
	}
}
