package ledger

import (
	"cmp"
	"math"
	"slices"
	"time"
)

// maxAncestors bounds a sandbox's record. What an older one applied counts as a stranger's work.
const maxAncestors = 256

// Lineage says which sandboxes one was forked from, and when. The zero value is that of a sandbox that was created.
type Lineage struct {
	Line      string     `json:"line,omitempty"` // the id of the one that was created
	Ancestors []Ancestor `json:"ancestors,omitempty"`
}

// An Ancestor's work up to a time, in Unix nanoseconds, is part of its descendants' past.
type Ancestor struct {
	ID    string `json:"id"`
	Until int64  `json:"until"`
}

// Fork returns the lineage of the children of the sandbox that has l and id. They are forked no sooner than at.
func (l Lineage) Fork(id string, at time.Time) Lineage {
	kept := l.Ancestors[max(0, len(l.Ancestors)+1-maxAncestors):]
	return Lineage{l.LineOf(id), append(slices.Clip(kept), Ancestor{id, at.UnixNano()})}
}

// LineOf names the line of the sandbox that has l and id.
func (l Lineage) LineOf(id string) string { return cmp.Or(l.Line, id) }

// A past is a sandbox's ancestors, oldest first, and then itself. Whatever a sandbox once had stays in its past,
// which makes a rewind one more edit.
type past []Ancestor

func (l Lineage) past(id string) past {
	return append(slices.Clip(l.Ancestors), Ancestor{id, math.MaxInt64})
}

// authorship says in which sandbox, and when, a version of a file came to be.
type authorship struct {
	Author string `json:"author"`
	Time   int64  `json:"time"`
}

// attribute errs towards the sandbox itself if the time is late. That can cost a conflict, but never a file.
func (p past) attribute(when int64) authorship {
	when = min(when, math.MaxInt64-1)
	return authorship{p[slices.IndexFunc(p, func(a Ancestor) bool { return when < a.Until })].ID, when}
}

func (p past) includes(a authorship) bool {
	return slices.ContainsFunc(
		p,
		func(ancestor Ancestor) bool { return ancestor.ID == a.Author && a.Time < ancestor.Until },
	)
}
