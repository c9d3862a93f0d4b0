package types

import (
	"cmp"
	"strings"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

const (
	// MaxChildren bounds one fork or explore.
	MaxChildren = 256
	// DefaultBranchTimeout is for the body of an explore's branch, and again for its scorer.
	DefaultBranchTimeout = 2 * time.Minute
	// LongestTimeout stands in for any longer one, so that sums of timeouts cannot overflow.
	LongestTimeout = 1000 * time.Hour
)

// ErrNoAnswer ends a wait for the guest.
var ErrNoAnswer = fault.New(fault.Timeout, "the guest did not answer in time")

// Milliseconds converts a duration for a field that ends in MS.
func Milliseconds(d time.Duration) float64 { return float64(d.Microseconds()) / 1000 }

// CheckCommand refuses a command that cannot be run.
func CheckCommand(c Command) error {
	switch {
	case len(c.Args) == 0 && c.Image == "":
		return fault.New(fault.Invalid, "no command was given")
	case c.Image != "" && c.Container != "":
		return fault.New(fault.Invalid,
			"a command runs either in a given container or in a new one from an image, not both")
	case c.Image != "" && c.Detach && (c.Timeout != 0 || c.Terminal != nil):
		return fault.New(fault.Invalid, "a detached container can have neither a timeout nor a terminal")
	case strings.ContainsRune(strings.Join(c.Args, "")+c.Dir+c.User, 0):
		return fault.New(fault.Invalid, "a command cannot contain NUL")
	}
	return cmp.Or(CheckEnv(c.Env), CheckDuration("timeout", c.Timeout))
}

// CheckDuration refuses a negative duration.
func CheckDuration(what string, d time.Duration) error {
	if d < 0 {
		return fault.New(fault.Invalid, "the %s is %s; it cannot be negative", what, d)
	}
	return nil
}

// CheckEnv refuses an entry that is not KEY=VALUE.
// It names a bad entry by position, since its text may be a secret.
func CheckEnv(env []string) error {
	for i, entry := range env {
		if strings.IndexByte(entry, '=') < 1 || strings.ContainsRune(entry, 0) {
			return fault.New(fault.Invalid, "environment entry %d must have the form KEY=VALUE, with no NUL", i+1)
		}
	}
	return nil
}

// CheckSignal refuses a number that is not one of Linux's signals.
func CheckSignal(signal int) error {
	const maxSignal = 64
	if signal < 1 || signal > maxSignal {
		return fault.New(fault.Invalid, "%d is not a signal; signals go from 1 to %d", signal, maxSignal)
	}
	return nil
}
