package sandbox

import (
	"errors"
	"io"

	"github.com/kosa8-vmm/kosa8/internal/guest"
	"github.com/kosa8-vmm/kosa8/internal/storage/image"
)

// imageTable is a machine's image disk: image i starts at guest.ImageOffset(i), and all else reads as zeros.
// It never changes, so forks share it.
type imageTable []*image.File

func (t imageTable) ReadAt(p []byte, offset int64) (int, error) {
	end, filled := offset+int64(len(p)), int64(0)
	for slot, file := range t {
		start := guest.ImageOffset(slot)
		from, to := max(offset, start), min(end, start+file.Size)
		if from >= to {
			continue
		}
		clear(p[filled : from-offset])
		part := p[from-offset : to-offset]
		if n, err := file.ReadAt(part, from-start); n < len(part) {
			return int(from-offset) + n, errors.Join(io.ErrUnexpectedEOF, err)
		}
		filled = to - offset
	}
	clear(p[filled:])
	return len(p), nil
}

// imageTable opens images that are pinned or in a record. Each is open once, for all machines.
func (m *Manager) imageTable(slots []string) (imageTable, error) {
	table := make(imageTable, len(slots))
	for i, digest := range slots {
		file, err := m.openImage(digest)
		if err != nil {
			return nil, err
		}
		table[i] = file
	}
	return table, nil
}

func (m *Manager) openImage(digest string) (*image.File, error) {
	m.mu.Lock()
	file := m.files[digest]
	m.mu.Unlock()
	if file != nil {
		return file, nil
	}
	opened, err := m.images.Open(digest)
	if err != nil {
		return nil, err
	}
	m.mu.Lock()
	if m.files[digest] == nil {
		m.files[digest] = opened
	}
	file = m.files[digest]
	m.mu.Unlock()
	if file != opened {
		err = opened.Close()
	}
	return file, err
}

// closeImage closes an image that nothing uses, so that its space is freed if it has been removed.
func (m *Manager) closeImage(digest string) {
	m.mu.Lock()
	file := m.files[digest]
	unused := file != nil && !m.imageInUseLocked(digest)
	if unused {
		delete(m.files, digest)
	}
	m.mu.Unlock()
	if unused {
		m.note("close an image", file.Close())
	}
}
