package kvm

import "github.com/kosa8-vmm/kosa8/internal/base/fault"

// Saved state is a list of sections, each a 32-bit length and that many bytes. The format's
// version is that of the machine state around it.

var errDamagedState = fault.New(fault.Corrupt, "the saved vCPU state is damaged")

func appendSection(state, section []byte) []byte {
	return append(le.AppendUint32(state, uint32(len(section))), section...)
}

// sectionReader yields nil once anything was wrong, so that a decoder checks only at its end.
type sectionReader struct {
	rest    []byte
	damaged bool
}

func (r *sectionReader) next() []byte {
	if r.damaged || len(r.rest) < 4 || uint64(le.Uint32(r.rest)) > uint64(len(r.rest)-4) {
		r.damaged = true
		return nil
	}
	section := r.rest[4:][:le.Uint32(r.rest)]
	r.rest = r.rest[4+len(section):]
	return section
}

// exactly returns size bytes in any case.
func (r *sectionReader) exactly(size int) []byte {
	if section := r.next(); len(section) == size {
		return section
	}
	r.damaged = true
	return make([]byte, size)
}

func (r *sectionReader) finish() error {
	if r.damaged || len(r.rest) > 0 {
		return errDamagedState
	}
	return nil
}
