//go:build !linux

package hugepage

import "github.com/kosa8-vmm/kosa8/internal/machine/space"

// Keeper has nothing to keep on a host without spaces.
type Keeper struct{}

// New returns nil.
func New(space.Mapping, int64) *Keeper { return nil }

// Expect does nothing.
func (*Keeper) Expect() {}

// Forking does nothing.
func (*Keeper) Forking() (done func()) { return func() {} }

// Discard does nothing.
func (*Keeper) Discard(_, _ int64) error { return nil }
