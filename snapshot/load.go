package snapshot

import (
	"cmp"
	"context"
	"io"
	"math"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// noPack marks a run that Load must fill with zeros.
const noPack = math.MaxUint32

// Load copies a stream into w, in any order and from several goroutines.
//
// If base is nil, w must hold zeros, and only stored pages are written. Otherwise w must hold base's
// stream of the same name and size, and only the pages that differ are written; so whatever w
// shares with a copy of base stays shared. After an error, w holds a mixture.
func (n *Snapshot) Load(ctx context.Context, stream string, w io.WriterAt, base *Snapshot) error {
	l, err := n.layout(stream)
	if err != nil {
		return err
	}
	done, err := n.use()
	if err != nil {
		return err
	}
	defer done()
	runs := slices.Clone(l.runs)
	if base != nil {
		if runs, err = n.changesFrom(ctx, base, stream); err != nil {
			return err
		}
	}
	// In stored order, a chunk is decompressed once however its pages are scattered.
	slices.SortFunc(runs, func(a, b run) int {
		return cmp.Or(cmp.Compare(a.pack, b.pack), cmp.Compare(a.page, b.page))
	})

	group, running := errgroup.WithContext(ctx)
	batches := make(chan []run)
	for range workers() {
		group.Go(func() error { return n.writeBatches(w, l, batches) })
	}
	sendBatches(running, runs, batches)
	return cmp.Or(group.Wait(), ctx.Err())
}

// sendBatches cuts runs into lists of at most batchPages pages, and closes the channel.
func sendBatches(ctx context.Context, runs []run, batches chan<- []run) {
	defer close(batches)
	for len(runs) > 0 && ctx.Err() == nil {
		var batch []run
		for room := int64(batchPages); room > 0 && len(runs) > 0; {
			part := runs[0].slice(0, runs[0].at+room)
			batch, room = append(batch, part), room-part.count
			if runs[0] = runs[0].slice(part.end(), math.MaxInt64); runs[0].count == 0 {
				runs = runs[1:]
			}
		}
		select {
		case batches <- batch:
		case <-ctx.Done():
		}
	}
}

func (n *Snapshot) writeBatches(w io.WriterAt, l layout, batches <-chan []run) error {
	var reader pageReader
	var buf []byte
	for batch := range batches {
		for _, r := range batch {
			e := l.extent(r)
			buf = slices.Grow(buf[:0], int(e.Length))[:e.Length]
			if r.pack == noPack {
				clear(buf)
			} else if err := reader.read(buf, n.entry.packs[r.pack], r, 0); err != nil {
				return n.entry.readError(err)
			}
			if _, err := w.WriteAt(buf, e.Offset); err != nil {
				return err
			}
		}
	}
	return nil
}

// changesFrom lists the runs that turn base's stream into n's.
func (n *Snapshot) changesFrom(ctx context.Context, base *Snapshot, stream string) ([]run, error) {
	from, err := base.layout(stream)
	if err != nil {
		return nil, err
	}
	to := n.manifest.streams[stream]
	if from.size != to.size {
		return nil, fault.New(fault.Invalid, "stream %q has %d bytes, but %d in the base", stream, to.size, from.size)
	}
	done, err := base.use()
	if err != nil {
		return nil, err
	}
	defer done()
	var changes []run
	hashes := hashCache{}
	for ours, theirs := range align(to.runs, from.runs) {
		switch {
		case ours.count == 0:
			changes = append(changes, run{at: theirs.at, count: theirs.count, pack: noPack, repeat: true})
		case theirs.count == 0:
			changes = append(changes, ours)
		case !n.samePlace(ours, base, theirs):
			// Equal pages can lie in two places, for instance after imports that ran at once.
			for at := ours.at; at < ours.end(); at++ {
				page := ours.slice(at, at+1)
				a, knownA := hashes.of(n.entry.packs[page.pack], page.page)
				b, knownB := hashes.of(base.entry.packs[theirs.pack], theirs.slice(at, at+1).page)
				if !knownA || !knownB || a != b {
					changes = appendPage(changes, page)
				}
			}
			if err := ctx.Err(); err != nil {
				return nil, err
			}
		}
	}
	return changes, nil
}

func (n *Snapshot) samePlace(ours run, base *Snapshot, theirs run) bool {
	return ours.count == theirs.count && ours.page == theirs.page && ours.repeat == theirs.repeat &&
		n.manifest.packs[ours.pack] == base.manifest.packs[theirs.pack]
}

// Similarity estimates, without reading any page, how good a base would be for Load: the pages that
// both streams share at the same offset, as a part of those that either holds. It is 0 if the
// stream is missing or its sizes differ.
func (n *Snapshot) Similarity(stream string, base *Snapshot) float64 {
	if base == nil {
		return 0
	}
	a, inOurs := n.manifest.streams[stream]
	b, inBase := base.manifest.streams[stream]
	if !inOurs || !inBase || a.size != b.size {
		return 0
	}
	var same, all int64
	for ours, theirs := range align(a.runs, b.runs) {
		all += max(ours.count, theirs.count)
		if n.samePlace(ours, base, theirs) {
			same += ours.count
		}
	}
	if all == 0 {
		return 1
	}
	return float64(same) / float64(all)
}
