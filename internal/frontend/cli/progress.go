package cli

import (
	"context"
	"fmt"
	"io"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/vbauerster/mpb/v8"
	"github.com/vbauerster/mpb/v8/decor"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/phase"
	"github.com/kosa8-vmm/kosa8/internal/base/termtext"
)

const barWidth = 30

// A display is rows that are redrawn in place on a terminal, and erased at the end. It costs nothing until it has one.
type display struct {
	terminal io.Writer

	mu       sync.Mutex
	progress *mpb.Progress
	rows     map[string]*row
	closed   bool
}

type row struct {
	bar    *mpb.Bar
	status atomic.Pointer[func() string]
}

func (a *app) liveDisplay() *display { return &display{terminal: a.Stderr, rows: map[string]*row{}} }

// set gives a row its status. A new row is drawn as its name, its status, the filler and the suffix.
func (d *display) set(name string, status func() string, filler mpb.BarFillerBuilder, suffix decor.Decorator) *mpb.Bar {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.closed {
		return nil
	}
	if r := d.rows[name]; r != nil {
		r.status.Store(&status)
		return r.bar
	}
	if d.progress == nil {
		d.progress = mpb.New(mpb.WithOutput(d.terminal), mpb.WithRefreshRate(100*time.Millisecond))
	}
	r := new(row)
	r.status.Store(&status)
	current := func(decor.Statistics) string { return termtext.Line((*r.status.Load())()) }
	bar, err := d.progress.Add(0, filler.Build(), mpb.BarWidth(barWidth), mpb.AppendDecorators(suffix),
		mpb.PrependDecorators(decor.Name(termtext.Line(name), decor.WCSyncSpaceR),
			decor.Any(current, decor.WCSyncSpaceR)))
	if err != nil { // the terminal is gone
		return nil
	}
	r.bar, d.rows[name] = bar, r
	return bar
}

func (d *display) close() {
	d.mu.Lock()
	defer d.mu.Unlock()
	if !d.closed && d.progress != nil {
		for _, r := range d.rows {
			r.bar.Abort(true)
		}
		d.progress.Wait()
	}
	d.closed = true
}

func fixed(text string) func() string { return func() string { return text } }

// showEvent keeps one row for each branch of an explore.
func showEvent(d *display, event client.ExploreEvent, variants []string) {
	set := func(branch string, status func() string, variant string) {
		d.set(branch, status, mpb.NopStyle(), decor.Name(termtext.Cell(variant, maxCellWidth)))
	}
	switch event.Kind {
	case "forked":
		for i, branch := range event.Branches[:min(len(event.Branches), len(variants))] {
			set(branch, fixed("waiting"), variants[i])
		}
	case "started":
		start := time.Now()
		set(event.Branch, func() string { return fmt.Sprintf("running %.1fs", time.Since(start).Seconds()) }, "")
	case "scoring":
		set(event.Branch, fixed("scoring"), "")
	case "finished":
		if o := event.Outcome; o != nil && o.OK {
			set(event.Branch, fixed(fmt.Sprintf("ok %.0fms", o.DurationMS)), "")
		} else if o != nil {
			set(event.Branch, fixed(types.Verdict(*o)), "")
		}
	}
}

// transfers shows downloads and uploads: as bars on a terminal, and elsewhere as a line for each step.
type transfers struct {
	*app
	*display
	stages map[string]string
}

func (a *app) transfers() *transfers { return &transfers{a, a.liveDisplay(), map[string]string{}} }

func (t *transfers) registry() client.RegistryOptions {
	return client.RegistryOptions{Progress: t.update}
}

// phases returns a context in which a slow call shows what it is doing, on a terminal, until t is closed.
func (t *transfers) phases(ctx context.Context) context.Context {
	if !t.animated() {
		return ctx
	}
	ctx, _ = phase.Listen(ctx, func(name string) {
		start := time.Now()
		status := func() string { return fmt.Sprintf("%s %.0fs", name, time.Since(start).Seconds()) }
		t.set("", status, mpb.NopStyle(), decor.Name(""))
	})
	return ctx
}

// Write keeps whole lines from being drawn over.
func (t *transfers) Write(lines []byte) (int, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.progress == nil || t.closed {
		return t.Stderr.Write(lines)
	}
	return t.progress.Write(lines)
}

func (t *transfers) warnAbove(warning string) { fmt.Fprint(t, line("warning: %s", warning)) }

func (t *transfers) update(p client.Progress) {
	name := shortDigest(p.ID)
	if t.animated() {
		counters := decor.Any(func(s decor.Statistics) string {
			return size(s.Current) + " of " + size(max(s.Total, s.Current))
		})
		if bar := t.set(name, fixed(p.Stage), mpb.BarStyle(), counters); bar != nil {
			bar.SetTotal(p.Total, false)
			bar.SetCurrent(p.Done)
		}
		return
	}
	t.mu.Lock() // a copy reports from another goroutine than an image does
	defer t.mu.Unlock()
	if t.stages[p.ID] != p.Stage && p.Stage != "done" {
		t.stages[p.ID] = p.Stage
		t.notice("%s %s", p.Stage, name)
	}
}

func shortDigest(digest string) string {
	const length = 12
	if hex, ok := strings.CutPrefix(digest, "sha256:"); ok && len(hex) > length {
		return hex[:length]
	}
	return digest
}
