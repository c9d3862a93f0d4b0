package snapshot

import (
	"io"
	"slices"
	"sort"
	"sync"

	"github.com/kosa8-vmm/kosa8/cow"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// cachedChunks lets a reader move between a base's packs and those of many later changes.
const cachedChunks = 64

// pageReader reads stored pages through a cache of chunks. It is for one goroutine at a time.
type pageReader struct {
	cache []cachedChunk // most recently used first
	frame []byte
}

type cachedChunk struct {
	key   chunkKey
	pages []byte
}

// read fills buf from r, starting skip bytes into it. The pack must be pinned.
func (pr *pageReader) read(buf []byte, p *pack, r run, skip int64) error {
	for len(buf) > 0 {
		at := r.at + skip/pageSize
		page, err := pr.page(p, r.slice(at, at+1).page)
		if err != nil {
			if fault.CodeOf(err) == fault.Corrupt {
				p.damaged.Store(true)
			}
			return err
		}
		n := copy(buf, page[skip%pageSize:])
		buf, skip = buf[n:], skip+int64(n)
	}
	return nil
}

func (pr *pageReader) page(p *pack, number uint32) ([]byte, error) {
	f, err := p.open()
	if err != nil {
		return nil, err
	}
	c, rank, ok := f.chunkOf(number)
	if !ok {
		return nil, corrupt("%s lacks page %d", p.path, number)
	}
	key := chunkKey{p, number / chunkPages}
	if !pr.promote(key) {
		slot := &pr.cache[0]
		slot.key = chunkKey{}
		if pr.frame, err = f.frame(pr.frame, c); err != nil {
			return nil, err
		}
		if slot.pages, err = decompress(slot.pages, pr.frame, c.mask.count()*pageSize); err != nil {
			return nil, err
		}
		slot.key = key
	}
	return pageAt(pr.cache[0].pages, rank), nil
}

// promote moves key's slot to the front, or else a slot that may be overwritten.
func (pr *pageReader) promote(key chunkKey) (found bool) {
	i := slices.IndexFunc(pr.cache, func(c cachedChunk) bool { return c.key == key })
	if found = i >= 0; !found {
		if len(pr.cache) < cachedChunks {
			pr.cache = append(pr.cache, cachedChunk{})
		}
		i = len(pr.cache) - 1
	}
	slot := pr.cache[i]
	copy(pr.cache[1:], pr.cache[:i])
	pr.cache[0] = slot
	return found
}

// Stream gives random access to a stream until the snapshot is closed. To copy it all, Load is quicker.
func (n *Snapshot) Stream(name string) (cow.Sparse, error) {
	l, err := n.layout(name)
	if err != nil {
		return nil, err
	}
	return &sparseStream{snapshot: n, layout: l}, nil
}

type sparseStream struct {
	layout
	snapshot *Snapshot

	mu     sync.Mutex
	reader pageReader
}

func (s *sparseStream) ReadAt(buf []byte, offset int64) (int, error) {
	if offset < 0 {
		return 0, fault.New(fault.Invalid, "read at negative offset %d", offset)
	}
	done, err := s.snapshot.use()
	if err != nil {
		return 0, err
	}
	defer done()
	s.mu.Lock()
	defer s.mu.Unlock()
	length := max(0, min(int64(len(buf)), s.size-offset))
	clear(buf[:length])
	first := sort.Search(len(s.runs), func(i int) bool { return s.runs[i].end()*pageSize > offset })
	for _, r := range s.runs[first:] {
		from, to := max(offset, r.at*pageSize), min(offset+length, r.end()*pageSize)
		if from >= to {
			break
		}
		p := s.snapshot.entry.packs[r.pack]
		if err := s.reader.read(buf[from-offset:to-offset], p, r, from-r.at*pageSize); err != nil {
			return 0, s.snapshot.entry.readError(err)
		}
	}
	if length < int64(len(buf)) {
		return int(length), io.EOF
	}
	return int(length), nil
}
