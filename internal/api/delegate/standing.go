package delegate

import (
	"cmp"

	"github.com/kosa8-vmm/kosa8/internal/api/types"
)

// A Standing is all that ranks a branch, so that every host picks the same winner.
type Standing struct {
	Index      int     `json:"index"`
	CanWin     bool    `json:"can_win"` // if none is better
	Passed     bool    `json:"passed"`  // as FirstSuccess means it
	Score      float64 `json:"score"`
	Ran        bool    `json:"ran"`
	DurationMS float64 `json:"duration_ms"`
}

// Standing judges a report by an explore's options.
func (r *Report) Standing(options *types.ExploreOptions) Standing {
	o := &r.Outcome
	barred := (options.RequireOK || options.AnyScore) && (!o.OK || o.Cause != "")
	canWin := !barred && (o.Score > 0 || options.AnyScore && r.Scored)
	return Standing{o.Index, canWin, canWin && o.OK, o.Score, r.Ran, o.DurationMS}
}

// Compare puts those first that can win, and sorts by score, and then by speed. A branch that never ran has no speed.
func Compare(a, b Standing) int {
	unless := func(good bool) int {
		if good {
			return 0
		}
		return 1
	}
	return cmp.Or(
		cmp.Compare(unless(a.CanWin), unless(b.CanWin)),
		cmp.Compare(b.Score, a.Score),
		cmp.Compare(unless(a.Ran), unless(b.Ran)),
		cmp.Compare(a.DurationMS, b.DurationMS),
		cmp.Compare(a.Index, b.Index))
}
