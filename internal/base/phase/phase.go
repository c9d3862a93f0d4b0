// Package phase lets a slow call say what it is doing. As in net/http/httptrace, the listener rides in the context,
// so a call that nobody watches pays nothing.
package phase

import (
	"context"
	"sync"
)

type key struct{}

// Listen returns a context whose phases go to report, one at a time, and none once stop has returned.
func Listen(ctx context.Context, report func(phase string)) (_ context.Context, stop func()) {
	var mu sync.Mutex
	stopped := false
	ctx = context.WithValue(ctx, key{}, func(phase string) {
		mu.Lock()
		defer mu.Unlock()
		if !stopped {
			report(phase)
		}
	})
	return ctx, func() {
		mu.Lock()
		defer mu.Unlock()
		stopped = true
	}
}

// Watched reports whether ctx has a listener.
func Watched(ctx context.Context) bool { return ctx.Value(key{}) != nil }

// Carry gives work that may outlive a call the listener of that call.
func Carry(work, call context.Context) context.Context {
	return context.WithValue(work, key{}, call.Value(key{}))
}

// Begin says that a phase has begun. It lasts until the next, or the end of the call.
func Begin(ctx context.Context, phase string) {
	if report, ok := ctx.Value(key{}).(func(string)); ok {
		report(phase)
	}
}
