package fault

import (
	"errors"
	"runtime/debug"
)

type traced struct {
	error
	trace string
}

func (t traced) Unwrap() error { return t.error }

// WithTrace attaches a stack, or another language's traceback, which stays out of the error's text.
func WithTrace(err error, trace string) error { return traced{err, trace} }

// TraceOf returns "" for an error that has none.
func TraceOf(err error) string {
	t, _ := errors.AsType[traced](err)
	return t.trace
}

// Recover, when deferred, turns a panic into an error with its stack, and gives that to report.
func Recover(report func(error)) {
	if p := recover(); p != nil {
		report(WithTrace(New(Internal, "panic: %v", p), string(debug.Stack())))
	}
}
