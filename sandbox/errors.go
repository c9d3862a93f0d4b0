package sandbox

import (
	"context"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// ErrorCode returns the stable code of an error from this package: invalid_argument, not_found, already_exists,
// wrong_state, conflict, unauthorized, forbidden, resource_exhausted, corrupt, incompatible, unavailable,
// guest_failed, timeout, canceled or internal. It returns "" for nil.
func ErrorCode(err error) string { return string(fault.CodeOf(err)) }

var errClosed = fault.New(fault.Unavailable, "kosa8 is shutting down")

func errNoSandbox(name string) error {
	return fault.New(fault.NotFound, "no sandbox is named %q", name)
}

// errState says that a sandbox is in the wrong state, and how to get it running.
func errState(r *record) error {
	switch {
	case r.State == Paused:
		return fault.New(fault.WrongState, "sandbox %s is paused; resume it first", r.Name)
	case r.State == Running:
		return fault.New(fault.WrongState, "sandbox %s is running", r.Name)
	case r.Reason != "":
		return fault.New(fault.WrongState, "sandbox %s is %s; start or rewind it first. The reason: %s", r.Name, r.State, r.Reason)
	}
	return fault.New(fault.WrongState, "sandbox %s is %s; start it first", r.Name, r.State)
}

// join returns a context that also ends, with the same cause, when other does.
func join(ctx, other context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	stop := context.AfterFunc(other, func() { cancel(context.Cause(other)) })
	return ctx, func() { stop(); cancel(nil) }
}
