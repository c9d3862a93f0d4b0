// Package fault gives errors a stable code, which every front end reports unchanged. It holds no locks.
package fault

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"syscall"
)

// Code names a kind of failure. Codes are part of the API: add, but never rename.
type Code string

// The codes.
const (
	Invalid      Code = "invalid_argument"   // the request itself is wrong
	NotFound     Code = "not_found"          // no such sandbox, image, snapshot or file
	Exists       Code = "already_exists"     // the name is taken
	WrongState   Code = "wrong_state"        // the sandbox is paused, stopped or failed
	Conflict     Code = "conflict"           // host files changed meanwhile
	Unauthorized Code = "unauthorized"       // a login or token is missing or wrong
	Forbidden    Code = "forbidden"          // a rule does not allow it
	Exhausted    Code = "resource_exhausted" // memory, disk or a stated limit
	Corrupt      Code = "corrupt"            // stored or downloaded data is truncated or damaged
	Incompatible Code = "incompatible"       // a newer format, another platform or CPU
	Unavailable  Code = "unavailable"        // no usable hypervisor, bundle, daemon or registry
	GuestFailed  Code = "guest_failed"       // the guest crashed or broke the protocol
	Timeout      Code = "timeout"
	Canceled     Code = "canceled"
	Internal     Code = "internal"
)

type coded struct {
	code Code
	error
}

func (c coded) Unwrap() error { return c.error }

// New formats an error as fmt.Errorf does, and gives it a code.
func New(code Code, format string, args ...any) error {
	return coded{code, fmt.Errorf(format, args...)}
}

// CodeOf returns the outermost code in err's chain, or the closest fit if there is none.
func CodeOf(err error) Code {
	if c, ok := errors.AsType[coded](err); ok {
		return c.code
	}
	switch {
	case err == nil:
		return ""
	case errors.Is(err, context.DeadlineExceeded):
		return Timeout
	case errors.Is(err, context.Canceled):
		return Canceled
	case errors.Is(err, syscall.ENOSPC), errors.Is(err, syscall.EDQUOT),
		errors.Is(err, syscall.ENOMEM), errors.Is(err, syscall.EMFILE):
		return Exhausted
	}
	return Internal
}

// CodeOfFile is CodeOf for the failure of a file that a user named. It gives otherwise if no code fits.
func CodeOfFile(err error, otherwise Code) Code {
	switch code := CodeOf(err); {
	case code != Internal:
		return code
	case errors.Is(err, fs.ErrNotExist):
		return NotFound
	case errors.Is(err, fs.ErrPermission):
		return Forbidden
	}
	return otherwise
}

// Cause returns why ctx ended, with a code even if the caller's own cause has none.
func Cause(ctx context.Context) error {
	err := context.Cause(ctx)
	if CodeOf(err) == Internal {
		return New(CodeOf(ctx.Err()), "%w", err)
	}
	return err
}

// Explain replaces an error that only echoes the end of ctx with the reason for that end.
func Explain(ctx context.Context, err error) error {
	if err != nil && ctx.Err() != nil {
		return Cause(ctx)
	}
	return err
}
