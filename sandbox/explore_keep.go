package sandbox

import (
	"cmp"
	"context"
	"slices"
	"strconv"
	"strings"

	"github.com/kosa8-vmm/kosa8/internal/guest"
)

// promotionLabel marks the checkpoint that undoes a promotion.
const promotionLabel = "before-promote"

// rank sorts by score, and then by speed. A branch that never ran has no speed.
func rank(branches []*branch) []*branch {
	unrun := func(b *branch) int {
		if b.ran {
			return 0
		}
		return 1
	}
	return slices.SortedStableFunc(slices.Values(branches), func(a, b *branch) int {
		return cmp.Or(
			cmp.Compare(b.outcome.Score, a.outcome.Score),
			cmp.Compare(unrun(a), unrun(b)),
			cmp.Compare(a.outcome.DurationMS, b.outcome.DurationMS))
	})
}

// conclude picks the winner, and marks the branches that stay by setting their outcomes' Sandbox.
func (e *exploration) conclude(ctx context.Context, result *ExploreResult) (*ExploreResult, error) {
	if err := cause(ctx); err != nil {
		return nil, err
	}
	ranked := rank(e.branches)
	var winner *branch
	if ranked[0].outcome.Score > 0 {
		winner = ranked[0]
	}
	promoting := e.Promote && winner != nil
	for _, b := range e.toKeep(winner) {
		if b != winner || !promoting {
			b.keep(ctx)
		}
	}
	// Promotion comes last, since nothing can take it back.
	if promoting {
		if err := e.parent.promote(ctx, winner.sandbox); err != nil {
			e.warn("%s was not promoted: %v", winner.outcome.Name, err)
			winner.keep(ctx)
		} else {
			result.Promoted = true
			winner.outcome.Name, winner.outcome.Sandbox, winner.outcome.Kept = e.parent.Name(), e.parent.handle, true
		}
	}
	if err := cause(ctx); err != nil && !result.Promoted {
		return nil, err
	}
	for _, b := range ranked {
		result.Branches = append(result.Branches, b.outcome)
	}
	if winner != nil {
		result.Winner = new(winner.outcome.Name)
	}
	result.Warnings = append([]string{}, e.warnings...)
	return result, nil
}

func (e *exploration) toKeep(winner *branch) []*branch {
	switch {
	case e.KeepAll:
		return e.branches
	case e.Keep == "" && winner == nil:
		return nil
	case e.Keep == "":
		return []*branch{winner}
	}
	for _, key := range []func(Outcome) string{
		func(o Outcome) string { return o.Name },
		func(o Outcome) string { return o.Label },
		func(o Outcome) string { return strconv.Itoa(o.Index) },
	} {
		matches := slices.DeleteFunc(slices.Clone(e.branches), func(b *branch) bool { return key(b.outcome) != e.Keep })
		if len(matches) > 0 {
			return matches
		}
	}
	var names []string
	for _, b := range e.branches {
		names = append(names, b.outcome.Name)
	}
	e.warn("no branch has the name, label or index %q, so all were kept: %s", e.Keep, strings.Join(names, ", "))
	return e.branches
}

// keep makes a branch a sandbox like any other.
func (b *branch) keep(ctx context.Context) {
	s, expires := b.sandbox, deadline(b.e.TTL, b.e.parent.record().Expires)
	if b.e.parent.record().expired() && b.e.TTL == 0 {
		b.e.warn("the parent's TTL has run out, and %s goes with it", b.outcome.Name)
	}
	err := s.transition(ctx, func(ctx context.Context, inst *instance) error {
		if err := s.update(func(r *record) { r.Provisional, r.Expires = false, expires }); err != nil || inst == nil {
			return err
		}
		s.m.expend(inst.vm, false)
		if inst.track = false; !inst.paused {
			s.m.note("stop tracking changes", inst.ask(ctx, func(ctx context.Context, agent *guest.Client) error {
				return agent.StopTracking(ctx)
			}))
		}
		return nil
	})
	if err != nil {
		b.e.warn("%s could not be kept: %v", b.outcome.Name, err)
		return
	}
	b.outcome.Name, b.outcome.Sandbox, b.outcome.Kept = s.Name(), s.handle, true
}

// promote is a rewind to another sandbox's present. The name, ports and checkpoints never leave s, so there is no
// instant at which they lead nowhere.
func (s *sandbox) promote(ctx context.Context, winner *sandbox) error {
	return s.transition(ctx, func(ctx context.Context, inst *instance) error {
		if _, err := s.checkpoint(ctx, inst, promotionLabel); err != nil {
			return err
		}
		source, from, err := winner.capture(ctx, nil)
		if err != nil {
			return err
		}
		defer source.release()
		instances, err := source.become(1, s.policy)
		if err != nil {
			return err
		}
		r := s.record()
		r.State, r.Generation = Running, from.Generation+1
		return s.replace(ctx, instances[0], r)
	}, Running, Paused)
}
