package exchange

import (
	"context"
	"slices"
	"strconv"
	"strings"

	"github.com/kosa8-vmm/kosa8/internal/api/delegate"
)

// Progress is how far one share has come. Its pod replaces it whole, before it starts a branch and after one ends,
// and a pod that takes over carries on from it.
type Progress struct {
	Prefix   Prefix             `json:"prefix"` // keeps the progress of different explores from having one digest
	Node     string             `json:"node"`
	Runs     map[int]int        `json:"runs"`     // by index, how often each has been started
	Finished []int              `json:"finished"` // each is in one of the Reports
	Best     *delegate.Standing `json:"best,omitempty"`

	Streams []Stream `json:"-"` // the reports, and the best and the kept branches
	Digest  string   `json:"-"` // as last read
}

const reportsStream = "reports-"

// NextReports names a stream for WriteReports.
func (p *Progress) NextReports() string { return reportsStream + strconv.Itoa(len(p.Finished)) }

// Reports lists those streams.
func (p *Progress) Reports() []Stream {
	return slices.DeleteFunc(slices.Clone(p.Streams), func(s Stream) bool {
		return !strings.HasPrefix(s.Name, reportsStream)
	})
}

// BranchStream names the stream of a branch's difference from the origin.
func BranchStream(index int) string { return "branch-" + strconv.Itoa(index) }

// Branch finds that stream.
func (p *Progress) Branch(index int) (_ Stream, found bool) {
	if i := slices.IndexFunc(p.Streams, func(s Stream) bool { return s.Name == BranchStream(index) }); i >= 0 {
		return p.Streams[i], true
	}
	return Stream{}, false
}

// Commit replaces a share's progress.
func (r *Repository) Commit(ctx context.Context, share int, p *Progress) error {
	_, err := r.put(ctx, p.Prefix.share(share), p, p.Streams)
	return err
}

// Progress returns a share's, or nil if it has none or its digest is still seen.
func (r *Repository) Progress(ctx context.Context, prefix Prefix, share int, seen string) (*Progress, error) {
	p := &Progress{Runs: map[int]int{}}
	err := r.registry.Retry(ctx, func() (err error) {
		p.Digest, err = r.head(ctx, prefix.share(share))
		return err
	})
	if p.Digest == "" || p.Digest == seen {
		return nil, err
	}
	// By its tag, since a registry may drop a manifest as soon as that moves on.
	p.Streams, err = r.get(ctx, r.name.Tag(prefix.share(share)), p)
	return p, err
}
