package hv

import "github.com/kosa8-vmm/kosa8/cow"

// HotPages are the ranges of a Board's Memory that a new copy is expected to use at once. A back
// end may get them ready together, to spare the guest a fault on each. Wrong ones only cost time.
type HotPages struct {
	Written []cow.Extent
	Used    []cow.Extent // read or written, or between pages that are
}

// Every copy pays for its hot pages, so they are bounded.
const (
	MaxHotWritten = 4 << 20
	MaxHotUsed    = 16 << 20
)

// Prefaulter is a VM that can tell which pages its guest uses, and that heeds Board.Hot.
type Prefaulter interface {
	// Prefault gets the hot pages of a paused VM ready again, after a fork of its memory.
	Prefault() error
	// Watch starts the record, before the first Resume. It slows the guest.
	// It returns errors.ErrUnsupported if this VM has no use for hot pages.
	Watch() error
	// Touched ends it, once the VM is paused.
	Touched() (HotPages, error)
}
