package snapshot

import (
	"cmp"
	"context"
	"crypto/sha256"
	"io"
	"slices"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// ExportDifference is Export without the pages that base has in the same places. To import it, give a snapshot with
// the very pages of base as ImportOptions.Base.
func (n *Snapshot) ExportDifference(ctx context.Context, w io.Writer, base *Snapshot) error {
	done, err := n.use()
	if err != nil {
		return err
	}
	defer done()
	streams := map[string]layout{}
	for name, l := range n.manifest.streams {
		if base.underlies(name, l) {
			if l.runs, err = n.changesFrom(ctx, base, name); err != nil {
				return err
			}
		}
		streams[name] = l
	}
	digest, err := base.digest(ctx)
	if err != nil {
		return err
	}
	return n.export(ctx, w, differenceMagic, digest, streams)
}

// underlies reports whether a difference from n has only the changes of a stream.
func (n *Snapshot) underlies(name string, l layout) bool {
	own, has := n.manifest.streams[name]
	return has && own.size == l.size
}

// digest covers every page and its place, and so is the same in every store.
func (n *Snapshot) digest(ctx context.Context) ([]byte, error) {
	done, err := n.use()
	if err != nil {
		return nil, err
	}
	defer done()
	sum, hashes := sha256.New(), hashCache{}
	var entry []byte
	for _, name := range n.Streams() {
		l := n.manifest.streams[name]
		heading := sha256.Sum256([]byte(name))
		sum.Write(le.AppendUint64(heading[:], uint64(l.size)|1<<63))
		for _, r := range l.runs {
			for at := r.at; at < r.end(); at++ {
				hash, ok := hashes.of(n.entry.packs[r.pack], r.slice(at, at+1).page)
				if !ok {
					return nil, n.entry.readError(corrupt("the hash of a page cannot be read"))
				}
				entry = le.AppendUint64(append(entry[:0], hash[:]...), uint64(at))
				sum.Write(entry)
			}
			if err := ctx.Err(); err != nil {
				return nil, err
			}
		}
	}
	return sum.Sum(nil), nil
}

// checkBase reads the digest that follows a difference's record.
func checkBase(ctx context.Context, r io.Reader, base *Snapshot) error {
	wanted := make([]byte, hashSize)
	if _, err := io.ReadFull(r, wanted); err != nil {
		return truncatedAtEOF(err)
	}
	digest, err := base.digest(ctx)
	if err == nil && !slices.Equal(digest, wanted) {
		return fault.New(fault.Conflict, "this is the difference from another snapshot than %q", base.entry.Name)
	}
	return err
}

// overlay completes a stream of which only the changed pages were written. Those that are zero are not in l.
func (w *pageWriter) overlay(l, changed layout, base *Snapshot, name string) (layout, error) {
	for kept, replaced := range align(base.manifest.streams[name].runs, changed.runs) {
		if kept.count == 0 || replaced.count > 0 {
			continue
		}
		p := base.entry.packs[kept.pack]
		if !w.pin(p) {
			return l, errClosed
		}
		kept.pack = w.number(p.id)
		l.runs = append(l.runs, kept)
		w.runs++
	}
	slices.SortFunc(l.runs, func(a, b run) int { return cmp.Compare(a.at, b.at) })
	return l, w.checkLimits(0)
}
