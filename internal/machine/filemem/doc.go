// Package filemem is cow's file strategy: memory that is a private mapping of files.
//
// A layer is a nameless sparse file that holds each page at its offset in the memory. It is
// written once, before anything maps it. An image says which layer each page comes from. A Memory
// is an image plus, if it has a Holder, the pages written since. A fork moves those to a new layer.
//
// Lock order: Memory.mu, then the Holder's locks. image.mu is taken last.
package filemem

import (
	"os"

	"github.com/kosa8-vmm/kosa8/internal/base/extent"
)

// PageSize is the unit in which new memory is tracked and mapped. Tests raise it to stand in for
// a host with larger pages.
var PageSize = int64(os.Getpagesize())

// Extent is a range of bytes.
type Extent = extent.Extent

// Piece is one host mapping.
type Piece struct {
	Extent
	// File has the contents, at the same offset. Nil means zeros.
	File *os.File
	// Keep means that the range is already mapped like this, and that none of it was written.
	Keep bool
}

// Holder has a memory mapped, in this process or another. The caller has checked all ranges.
type Holder interface {
	Gather(data []byte, from []Extent) error
	Scatter(data []byte, to []Extent) error
	// Discard may undo the writes to whole pages since the last Remap.
	Discard(Extent) error
	// Dirty returns the pages that may have been written since the last Remap.
	Dirty() (Pages, error)
	// Zeros returns those of the pages that hold nothing but zeros.
	Zeros(Pages) (Pages, error)
	// Store writes the pages to the file.
	Store(*os.File, Pages) error
	// Remap replaces the mapping. The pieces are in order and cover the memory.
	Remap([]Piece) error
	SetExpendable(bool) error
	Close()
}

// Mapper is a hypervisor that shows a View to a guest, and finds the guest's writes by protecting
// pages. It is called only while the guest is paused.
type Mapper interface {
	// Map shows the guest what it does not see yet, without leave to write. The pieces are in order, and cover the
	// memory. None spans two files.
	Map(pieces []Extent) error
	// Unmap hides at least these ranges, which are in order, because their host mappings are about to change.
	// They include every page that the guest may write.
	Unmap(changing []Extent) error
}
