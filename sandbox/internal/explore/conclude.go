package explore

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// conclude picks the winner, and marks the branches that stay by setting their outcomes' Sandbox.
func (e *Exploration) conclude(ctx context.Context) (*types.ExploreResult, error) {
	ranked, winner, result := rank(e.branches), e.winner(), e.newResult()
	promoting := e.Promote && winner != nil && winner.sandbox != nil
	if state, _ := e.ending(); promoting && state != types.JobDone {
		promoting = false
		e.warn("%s was not promoted, since the job was %s", winner.Outcome.Name, state)
	}
	keep, asked := e.toKeep(winner), e.job.Summary().Branches
	for i, b := range e.branches {
		stays := slices.Contains(keep, b) || asked[i].Keep || b.Outcome.Cause == Lost && b.Ran
		if stays && (b != winner || !promoting) {
			b.keep(ctx)
		}
	}
	// Promotion comes last, since nothing can take it back.
	if promoting {
		if checkpoint, err := e.host.Promote(ctx, winner.sandbox); err != nil {
			e.warn("%s was not promoted: %v", winner.Outcome.Name, err)
			winner.keep(ctx)
		} else {
			result.Promoted, result.Checkpoint = true, checkpoint
			winner.Outcome.Name, winner.Outcome.Sandbox, winner.Outcome.Kept = e.host.Parent.Name(), e.host.Parent, true
		}
	}
	if err := fault.Cause(ctx); err != nil && !result.Promoted {
		return nil, err
	}
	e.doubt(winner)
	if winner != nil {
		result.Winner = new(winner.Outcome.Name)
	}
	return e.fill(result, ranked), nil
}

func (e *Exploration) newResult() *types.ExploreResult {
	return &types.ExploreResult{
		Parent:   e.job.Summary().Sandbox,
		ForkMS:   e.forkMS,
		Job:      e.job.ID(),
		Warnings: []string{},
	}
}

func (e *Exploration) fill(result *types.ExploreResult, branches []*branch) *types.ExploreResult {
	for _, b := range branches {
		result.Branches = append(result.Branches, b.Outcome)
	}
	for _, b := range e.branches {
		result.Warnings = append(result.Warnings, b.Warnings...)
	}
	result.Warnings = append(result.Warnings, e.warnings...)
	return result
}

// ending is the state that the job will have, and what was lost.
func (e *Exploration) ending() (state, loss string) {
	var lost, stopped int
	for _, b := range e.branches {
		if b.Outcome.Cause == Lost {
			lost++
		} else if b.Stopped {
			stopped++
		}
	}
	switch {
	case e.loss != "":
		return types.JobLost, e.loss
	case lost+stopped > 0:
		return types.JobLost, fmt.Sprintf("kosa8 ended while the job ran, and could not carry it on: "+
			"%d of %d branches had not finished, and %d that had lost only their memory. "+
			"Those that were kept have what they had synced to disk", lost, len(e.branches), stopped)
	case e.job.Canceled():
		return types.JobCanceled, ""
	}
	return types.JobDone, ""
}

// end stores how the exploration ended. One that failed has its outcomes, but no winner.
func (e *Exploration) end(result *types.ExploreResult, failure error) {
	state, why := e.ending()
	if failure != nil {
		for _, b := range e.branches {
			b.Outcome.Kept = false
		}
		state, why, result = types.JobCanceled, failure.Error(), e.fill(e.newResult(), rank(e.branches))
	}
	stored := *result
	stored.Branches = slices.Clone(result.Branches)
	for i, o := range stored.Branches {
		if _, plain := o.Value.(json.RawMessage); !plain { // any other is the caller's own
			stored.Branches[i].Value = nil
		}
	}
	if err := e.job.End(state, &stored, func(j *types.Job) { j.Error = why }); err != nil {
		result.Warnings = append(result.Warnings, "the result could not be stored: "+err.Error())
	}
}

func (e *Exploration) toKeep(winner *branch) []*branch {
	switch {
	case e.KeepAll:
		return e.branches
	case e.Keep == "" && winner == nil:
		return nil
	case e.Keep == "":
		return []*branch{winner}
	}
	if matches := e.named(e.Keep); matches != nil {
		return matches
	}
	var names []string
	for _, b := range e.branches {
		names = append(names, b.Outcome.Name)
	}
	e.warn("no branch has the name, label or index %q, so all were kept: %s", e.Keep, strings.Join(names, ", "))
	return e.branches
}

// named finds the branches with a name, or else a label, or else an index.
func (e *Exploration) named(wanted string) []*branch {
	for _, key := range []func(types.Outcome) string{
		func(o types.Outcome) string { return o.Name },
		func(o types.Outcome) string { return o.Label },
		func(o types.Outcome) string { return strconv.Itoa(o.Index) },
	} {
		matches := slices.DeleteFunc(slices.Clone(e.branches), func(b *branch) bool { return key(b.Outcome) != wanted })
		if len(matches) > 0 {
			return matches
		}
	}
	return nil
}

// keep makes a branch a sandbox like any other.
func (b *branch) keep(ctx context.Context) {
	if b.sandbox == nil {
		b.e.warn("%s could not be kept: it did not come home", b.Outcome.Name)
		return
	}
	expires := b.e.host.Parent.Info().Expires
	if b.e.TTL != 0 {
		expires = time.Now().Add(b.e.TTL)
	} else if !expires.IsZero() && !time.Now().Before(expires) {
		b.e.warn("the parent's TTL has run out, and %s goes with it", b.Outcome.Name)
	}
	if err := b.e.host.Keep(ctx, b.sandbox, expires); err != nil {
		b.e.warn("%s could not be kept: %v", b.Outcome.Name, err)
		return
	}
	b.Outcome.Name, b.Outcome.Sandbox, b.Outcome.Kept = b.sandbox.Name(), b.sandbox, true
}
