// Package cow provides copy-on-write memory and disks. It knows nothing of hypervisors.
//
// Memory and disks share no locks. Each type's comment gives its own lock order.
package cow

import (
	"io"

	"github.com/kosa8-vmm/kosa8/internal/base/extent"
)

// Extent is a range of bytes: a struct with the int64 fields Offset and Length.
type Extent = extent.Extent

// Sparse is a fixed number of bytes, most of which may never have been written.
type Sparse interface {
	io.ReaderAt
	Size() int64
	// Extents lists, in order, the ranges that may hold data. All other bytes are zero.
	Extents() ([]Extent, error)
}

// RAM is a Sparse that can be written.
type RAM interface {
	Sparse
	io.WriterAt
}
