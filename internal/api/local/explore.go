package local

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"

	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// Call turns a panic into an error, and stops waiting for a function that outlasts its context.
func Call[T any](ctx context.Context, call func() (T, error)) (zero T, _ error) {
	type result struct {
		value T
		err   error
	}
	done := make(chan result, 1)
	go func() {
		r := result{err: errors.New("the function ended its goroutine")}
		defer func() { done <- r }()
		defer fault.Recover(func(panicked error) { r.err = panicked })
		r.value, r.err = call()
	}()
	select {
	case r := <-done:
		return r.value, fault.Explain(ctx, r.err)
	case <-ctx.Done():
		return zero, fault.Cause(ctx)
	}
}

// Returned is what a candidate in another process returned.
type Returned struct {
	Value    any
	ExitCode int // if it was a command's result
}

// Unpack returns a candidate's value, and its exit code if it is a command's result.
func Unpack(value any) (_ any, exitCode int) {
	switch v := value.(type) {
	case Returned:
		return v.Value, v.ExitCode
	case types.Exit:
		return v, v.Code
	}
	return value, 0
}

// CheckScore refuses a score that cannot be ranked.
func CheckScore(score float64) error {
	if math.IsNaN(score) || math.IsInf(score, 0) {
		return fmt.Errorf("%v is not a finite number", score)
	}
	return nil
}

// A Log is one stream of a branch. It never fails a write: a log that cannot be kept earns a warning, and does not
// spoil the branch.
type Log struct {
	name string
	to   io.WriteCloser // nil if there is none
	err  error
}

// OpenLog opens a log through ExploreOptions.Log, which may be nil.
func OpenLog(open func(branch, stream string) (io.WriteCloser, error), branch, stream string) *Log {
	l := &Log{name: stream + " log of " + branch}
	if open != nil {
		if l.to, l.err = open(branch, stream); l.err != nil {
			l.to = nil
		}
	}
	return l
}

func (l *Log) Write(p []byte) (int, error) {
	if l.to != nil && l.err == nil && len(p) > 0 {
		_, l.err = l.to.Write(p)
	}
	return len(p), nil
}

// Close warns if the log is incomplete, as it is if its source failed.
func (l *Log) Close(sourceErr error, warn func(format string, args ...any)) {
	if l.err = cmp.Or(l.err, sourceErr); l.to != nil {
		l.err = cmp.Or(l.err, l.to.Close())
	}
	if l.err != nil {
		warn("the %s is incomplete: %v", l.name, l.err)
	}
}
