package cli

import (
	"context"
	"os"
	"os/signal"
	"sync/atomic"
	"syscall"
)

// An interruption is the signal that ended a command's context.
type interruption syscall.Signal

func (i interruption) Error() string {
	if syscall.Signal(i) == syscall.SIGINT {
		return "interrupted"
	}
	return syscall.Signal(i).String()
}

func (interruption) Unwrap() error { return context.Canceled }

// signals ends a command's context at the first signal, so that it can clean up. A second one kills the process.
type signals struct {
	received chan os.Signal
	handler  atomic.Pointer[func(syscall.Signal) bool]
	cancel   context.CancelCauseFunc
}

func watchSignals(ctx context.Context) (context.Context, *signals) {
	s := &signals{received: make(chan os.Signal, 8)}
	ctx, s.cancel = context.WithCancelCause(ctx)
	signal.Notify(s.received, syscall.SIGINT, syscall.SIGTERM)
	if !signal.Ignored(syscall.SIGHUP) { // as under nohup
		signal.Notify(s.received, syscall.SIGHUP)
	}
	go func() {
		defer signal.Stop(s.received)
		for {
			select {
			case <-ctx.Done():
				return
			case received := <-s.received:
				number := received.(syscall.Signal)
				if handle := s.handler.Load(); handle == nil || !(*handle)(number) {
					s.cancel(interruption(number))
				}
			}
		}
	}()
	return ctx, s
}

// divert offers each signal, extra ones included, to handle first. It must not block, and says whether it took it.
func (s *signals) divert(handle func(syscall.Signal) bool, extra ...os.Signal) {
	s.handler.Store(&handle)
	if len(extra) > 0 {
		signal.Notify(s.received, extra...)
	}
}

func (s *signals) stop() {
	s.cancel(nil)
	signal.Stop(s.received)
}
