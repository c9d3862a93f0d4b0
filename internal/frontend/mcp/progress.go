package mcp

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/internal/base/units"
)

// heartbeat is well within the time for which clients wait on a call that reports nothing.
const heartbeat = 5 * time.Second

// A reporter sends one call's progress, if the client asked for it. The progress is a count of the reports.
type reporter struct {
	ctx     context.Context
	request *mcp.CallToolRequest
	started time.Time

	mu       sync.Mutex
	timer    *time.Timer // nil when nothing is to be sent
	count    float64
	lastSent time.Time
}

func newReporter(ctx context.Context, request *mcp.CallToolRequest) *reporter {
	r := &reporter{ctx: ctx, request: request, started: time.Now()}
	if request.Params.GetProgressToken() != nil {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.timer = time.AfterFunc(heartbeat, func() {
			r.say("still working after %s", time.Since(r.started).Round(time.Second))
		})
	}
	return r
}

func (r *reporter) say(format string, args ...any) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.timer == nil {
		return
	}
	r.count++
	r.lastSent = time.Now()
	r.timer.Reset(heartbeat)
	// A client that has gone is noticed by its closed input.
	_ = r.request.Session.NotifyProgress(r.ctx, &mcp.ProgressNotificationParams{
		ProgressToken: r.request.Params.GetProgressToken(), Progress: r.count, Message: fmt.Sprintf(format, args...),
	})
}

// transfer reports on an image or a copy, at most once a second.
func (r *reporter) transfer(p client.Progress) {
	r.mu.Lock()
	due := time.Since(r.lastSent) >= time.Second
	r.mu.Unlock()
	if due {
		what := "image"
		if p.Stage == "copying" {
			what = "folder"
		}
		r.say("%s the %s: %s", p.Stage, what, units.FormatSize(p.Done))
	}
}

// stop ends the reports, none of which may follow the result.
func (r *reporter) stop() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.timer != nil {
		r.timer.Stop()
		r.timer = nil
	}
}
