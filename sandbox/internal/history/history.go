// Package history keeps one sandbox's checkpoints: which there are, which are durable, and which stay in RAM.
package history

import (
	"context"
	"slices"
	"strings"
	"sync"
	"time"
	"unicode"

	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/tasks"
)

const (
	// Kept is how many of a user's checkpoints are listed, and again how many automatic ones.
	Kept     = 10
	maxLabel = 200
)

// UnquiescedWarning goes with any copy of a machine whose guest did not confirm its hold.
const UnquiescedWarning = "the guest did not freeze its workloads within 1s, so it was copied with VMGenID alone: " +
	"a running program may briefly read the same kernel randomness in each copy"

// A Record is what a sandbox's record stores of a checkpoint.
type Record struct {
	ID         string    `json:"id"`
	Label      string    `json:"label,omitempty"`
	Created    time.Time `json:"created"`
	Slots      []string  `json:"slots"`
	Unquiesced bool      `json:"unheld,omitempty"`
	Automatic  bool      `json:"automatic,omitempty"`
}

// A Snapshot is a checkpoint's machine in RAM. It counts its holders, and is lost if the host kills its process.
type Snapshot interface {
	comparable
	Retain()
	Release()
	Lost() bool
}

// A List holds checkpoints, each in RAM, on disk or both. Set its exported fields before use.
type List[S Snapshot] struct {
	Saves, Cleanups *tasks.Group
	Delete          func(id string) // removes a checkpoint from disk

	mu      sync.Mutex
	entries []*entry[S] // oldest first
}

type entry[S any] struct {
	Record
	cancel context.CancelCauseFunc // stops the save
	saved  chan struct{}           // closed when the save has ended; nil if an earlier process made it

	// List.mu guards these.
	snapshot S // zero unless it is in RAM
	durable  bool
	err      error
}

func (e *entry[S]) describe() types.Checkpoint {
	d := types.Checkpoint{ID: e.ID, Label: e.Label, Created: e.Created, Durable: e.durable, Automatic: e.Automatic}
	if e.err != nil {
		d.Error = e.err.Error()
	}
	if e.Unquiesced {
		d.Warning = UnquiescedWarning
	}
	return d
}

// CheckLabel refuses what cannot label a checkpoint or a branch.
func CheckLabel(label string) error {
	if len(label) > maxLabel || strings.ContainsFunc(label, unicode.IsControl) {
		return fault.New(fault.Invalid, "the label %.40q must be one line of at most %d bytes", label, maxLabel)
	}
	return nil
}

// Recover fills a new List with checkpoints that are on disk.
func (l *List[S]) Recover(records []Record) {
	for _, r := range records {
		l.entries = latest(append(l.entries, &entry[S]{Record: r, durable: true}))
	}
}

// A Pending checkpoint is being saved. Calling it describes the checkpoint, with wait only once it is durable. One
// that was waited for and could not be saved is dropped, so that a failed call leaves nothing.
type Pending func(ctx context.Context, wait bool) (types.Checkpoint, error)

// Add takes over a snapshot, and saves it in the background unless ctx ends or newer checkpoints displace it.
func (l *List[S]) Add(ctx context.Context, r Record, snapshot S, save func(context.Context) error) Pending {
	e := &entry[S]{Record: r, snapshot: snapshot, saved: make(chan struct{})}
	ctx, e.cancel = context.WithCancelCause(ctx)
	snapshot.Retain()
	l.mu.Lock()
	displaced := ""
	if peers := ofKind(l.entries, r.Automatic); len(peers) >= Kept {
		displaced = peers[len(peers)-Kept].ID
	}
	l.entries = append(l.entries, e)
	l.mu.Unlock()
	l.Saves.Go(func() {
		defer close(e.saved)
		defer e.cancel(nil)
		defer snapshot.Release()
		err := fault.Explain(ctx, save(ctx))
		l.mu.Lock()
		e.durable, e.err = err == nil, err
		l.mu.Unlock()
		l.trim()
	})
	l.trim()
	return func(ctx context.Context, wait bool) (types.Checkpoint, error) {
		if wait {
			if err := l.await(ctx, e); err != nil {
				return types.Checkpoint{}, err
			}
		}
		l.mu.Lock()
		defer l.mu.Unlock()
		c := e.describe()
		c.Displaced = displaced
		return c, nil
	}
}

func (l *List[S]) await(ctx context.Context, e *entry[S]) error {
	select {
	case <-e.saved:
	case <-ctx.Done():
		return fault.Cause(ctx)
	}
	if e.err != nil {
		l.mu.Lock()
		l.entries = slices.DeleteFunc(l.entries, func(other *entry[S]) bool { return other == e })
		l.mu.Unlock()
		l.free(e)
	}
	return e.err
}

// Describe lists the checkpoints that users see, oldest first.
func (l *List[S]) Describe() []types.Checkpoint {
	l.mu.Lock()
	defer l.mu.Unlock()
	list := []types.Checkpoint{}
	for _, e := range latest(l.entries) {
		list = append(list, e.describe())
	}
	return list
}

// Records lists every checkpoint, oldest first.
func (l *List[S]) Records() (records []Record) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, e := range l.entries {
		records = append(records, e.Record)
	}
	return records
}

// InRAM lists the checkpoints that Open need not load.
func (l *List[S]) InRAM() (list []types.Checkpoint) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, e := range l.entries {
		if e.snapshot != *new(S) {
			list = append(list, e.describe())
		}
	}
	return list
}

// Open returns a checkpoint's snapshot, from load if it is no longer in RAM. The caller must release it.
// Calls must not overlap.
func (l *List[S]) Open(id string, load func() (S, error)) (none S, _ error) {
	l.evict(func(e *entry[S]) bool { return e.ID == id && e.snapshot.Lost() })
	find := func(e *entry[S]) bool { return e.ID == id }
	var found entry[S]
	l.mu.Lock()
	if i := slices.IndexFunc(l.entries, find); i >= 0 {
		if found = *l.entries[i]; found.snapshot != none {
			found.snapshot.Retain()
		}
	}
	l.mu.Unlock()
	if found.snapshot != none {
		return found.snapshot, nil
	}
	if !found.durable {
		return none, fault.New(fault.NotFound,
			"checkpoint %s is lost: the host killed its copy in memory before it was saved", id)
	}
	snapshot, err := load()
	l.mu.Lock()
	defer l.mu.Unlock()
	if i := slices.IndexFunc(l.entries, find); i >= 0 && err == nil {
		snapshot.Retain()
		l.entries[i].snapshot = snapshot
	}
	return snapshot, err
}

// An Eviction says which checkpoints leave RAM.
type Eviction int

// The evictions, mildest first.
const (
	OlderDurable Eviction = iota // the durable ones, but for the newest checkpoint
	AllDurable
	All
)

// Evict frees RAM.
func (l *List[S]) Evict(which Eviction) {
	l.evict(func(e *entry[S]) bool {
		return which == All || e.durable && (which == AllDurable || e != l.entries[len(l.entries)-1])
	})
}

// evict calls match with the lock held.
func (l *List[S]) evict(match func(*entry[S]) bool) {
	var none S
	var evicted []S
	l.mu.Lock()
	for _, e := range l.entries {
		if e.snapshot != none && match(e) {
			evicted, e.snapshot = append(evicted, e.snapshot), none
		}
	}
	l.mu.Unlock()
	for _, snapshot := range evicted {
		snapshot.Release()
	}
}

// Clear deletes every checkpoint, once its save has stopped.
func (l *List[S]) Clear() {
	l.mu.Lock()
	entries := l.entries
	l.entries = nil
	l.mu.Unlock()
	for _, e := range entries {
		l.free(e)
	}
}

func ofKind[S any](all []*entry[S], automatic bool) []*entry[S] {
	return slices.DeleteFunc(slices.Clone(all), func(e *entry[S]) bool { return e.Automatic != automatic })
}

// latest returns the checkpoints that users see. One displaces only another of its own kind.
func latest[S any](all []*entry[S]) (listed []*entry[S]) {
	newer := map[bool]int{}
	for _, c := range slices.Backward(all) {
		if newer[c.Automatic]++; newer[c.Automatic] <= Kept {
			listed = append(listed, c)
		}
	}
	slices.Reverse(listed)
	return listed
}

// surplus splits checkpoints into those to keep and those to drop. An older durable one stays, out of sight, until
// enough newer ones are durable: a full disk or a crash must not cost what was already safe.
func surplus[S any](all []*entry[S]) (keep, drop []*entry[S]) {
	listed, durable := latest(all), map[bool]int{}
	for _, c := range slices.Backward(all) {
		if c.durable {
			durable[c.Automatic]++
		}
		if slices.Contains(listed, c) || c.durable && durable[c.Automatic] <= Kept {
			keep = append(keep, c)
		} else {
			drop = append(drop, c)
		}
	}
	slices.Reverse(keep)
	return keep, drop
}

func (l *List[S]) trim() {
	var dropped []*entry[S]
	l.mu.Lock()
	l.entries, dropped = surplus(l.entries)
	l.mu.Unlock()
	for _, e := range dropped {
		l.Cleanups.Go(func() { l.free(e) })
	}
	l.evict(func(e *entry[S]) bool { return !slices.Contains(latest(l.entries), e) })
}

// free deletes a checkpoint that is no longer listed. The sandbox's record may still name it, which recovery ignores.
func (l *List[S]) free(e *entry[S]) {
	if e.saved != nil {
		e.cancel(fault.New(fault.NotFound,
			"checkpoint %s was displaced by %d newer ones before it was saved", e.ID, Kept))
		<-e.saved
	}
	var none S
	l.mu.Lock()
	snapshot := e.snapshot
	e.snapshot = none
	l.mu.Unlock()
	if snapshot != none {
		snapshot.Release()
	}
	l.Delete(e.ID)
}
