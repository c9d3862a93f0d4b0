package snapshot

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/kosa8-vmm/kosa8/cow"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/phase"
)

// Contents is what a snapshot holds. None of it may change while it is being saved.
type Contents struct {
	// Blobs are small and opaque: at most 1,024, and 16 MiB in all.
	Blobs map[string][]byte
	// Streams are large: at most 1,024. Only their extents are read.
	Streams map[string]cow.Sparse
}

func (c Contents) check() error {
	if max(len(c.Blobs), len(c.Streams)) > maxNames {
		return oversized("over %d blobs or streams", maxNames)
	}
	total := 0
	for name, blob := range c.Blobs {
		if err := checkName(name); err != nil {
			return err
		}
		total += len(blob)
	}
	if total > maxBlobBytes {
		return oversized("its blobs hold over %d MiB", maxBlobBytes>>20)
	}
	for name, stream := range c.Streams {
		if err := checkName(name); err != nil {
			return err
		}
		if stream == nil || stream.Size() < 0 || stream.Size() > maxStreamSize {
			return fault.New(fault.Invalid, "stream %q is nil, or its size is not between 0 and 1 PiB", name)
		}
	}
	return nil
}

// Save stores contents under a key that is not taken, and returns once they would survive a power
// cut. Saves run one at a time, so that each can share the pages of the one before.
func (s *Store) Save(ctx context.Context, key Key, contents Contents) (Info, error) {
	return s.lockAndSave(ctx, saveRequest{key: key, contents: contents, created: time.Now()})
}

// Replace is Save that atomically takes the place of any snapshot with that key.
func (s *Store) Replace(ctx context.Context, key Key, contents Contents) (Info, error) {
	return s.lockAndSave(ctx, saveRequest{key: key, contents: contents, created: time.Now(), replace: true})
}

type saveRequest struct {
	key      Key
	contents Contents
	created  time.Time
	replace  bool
	verify   func() error // optional; runs once every stream is read, before the commit

	// With a base, contents has only the pages that have changed.
	base    *Snapshot
	changed map[string]layout
}

func (s *Store) lockAndSave(ctx context.Context, req saveRequest) (Info, error) {
	if err := s.admit(req); err != nil {
		return Info{}, err
	}
	phase.Begin(ctx, "opening the store")
	if err := s.saving.Acquire(ctx, 1); err != nil {
		return Info{}, err
	}
	defer s.saving.Release(1)
	return s.save(ctx, req)
}

func (s *Store) admit(req saveRequest) error {
	if err := req.key.check(); err != nil {
		return err
	}
	if err := req.contents.check(); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.vacantLocked(req)
}

func (s *Store) vacantLocked(req saveRequest) error {
	switch {
	case s.closed:
		return errClosed
	case s.entries[req.key] != nil && !req.replace:
		return fault.New(fault.Exists, "%s %q already exists: remove it or choose another name",
			req.key.Namespace, req.key.Name)
	}
	return nil
}

func (s *Store) save(ctx context.Context, req saveRequest) (info Info, err error) {
	w := &pageWriter{store: s, hashes: hashCache{}, pinned: map[*pack]bool{}, numbers: map[packID]uint32{}}
	defer func() {
		w.close(err != nil)
		if err != nil {
			err = fmt.Errorf("store %s %q: %w", req.key.Namespace, req.key.Name, err)
		}
	}()
	if err := s.index.refresh(ctx, s); err != nil {
		return Info{}, err
	}
	// Without its monotonic reading, the time compares the same before and after a restart.
	created := time.Unix(0, req.created.UnixNano())
	m := &manifest{created: created, blobs: req.contents.Blobs, streams: map[string]layout{}}
	for _, name := range sortedNames(req.contents.Streams) {
		phase.Begin(ctx, "storing "+name)
		l, err := w.writeStream(ctx, req.contents.Streams[name])
		if err == nil && req.base != nil && req.base.underlies(name, l) {
			l, err = w.overlay(l, req.changed[name], req.base, name)
		}
		if m.streams[name] = l; err != nil {
			return Info{}, err
		}
	}
	if req.verify != nil {
		if err := req.verify(); err != nil {
			return Info{}, err
		}
	}
	if err := w.sealPack(); err != nil {
		return Info{}, err
	}
	m.packs, m.added = w.packIDs, w.added
	return s.commit(ctx, req, m)
}

// commit needs m's packs to be durable and pinned.
func (s *Store) commit(ctx context.Context, req saveRequest, m *manifest) (Info, error) {
	record, err := m.encode(manifestMagic)
	if err != nil {
		return Info{}, err
	}
	file, err := s.folder.create(req.key.fileName())
	if err != nil {
		return Info{}, err
	}
	defer file.discard()
	if err := file.write(record); err != nil {
		return Info{}, err
	}
	if err := file.sync(); err != nil {
		return Info{}, err
	}
	if err := ctx.Err(); err != nil {
		return Info{}, err
	}
	info, released, err := s.publish(req, m, file)
	if err != nil {
		return Info{}, err
	}
	err = s.folder.sync()
	_ = s.unpin(released...) // Collect reports a pack that cannot be deleted
	switch {
	case err == nil:
		return info, nil
	case req.replace:
		return Info{}, fmt.Errorf("it is in place, but may not survive a power cut: %w", err)
	}
	return Info{}, errors.Join(err, s.Remove(req.key))
}

func (s *Store) publish(req saveRequest, m *manifest, file *draft) (_ Info, released []*pack, _ error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.vacantLocked(req); err != nil {
		return Info{}, nil, err
	}
	if err := file.publish(); err != nil {
		return Info{}, nil, err
	}
	e := s.newEntryLocked(req.key, m, file.size)
	return e.Info, s.setLocked(req.key, e), nil
}
