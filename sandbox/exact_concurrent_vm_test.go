//go:build vm && linux

package sandbox

import (
	"flag"
	"fmt"
	"math"
	"slices"
	"strings"
	"sync"
	"testing"

	"pgregory.net/rapid"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/history"
)

// `make test` runs the tests named TestVMConcurrent... under the race detector.

// Each round starts every call on one sandbox at once, and removes it when a given number of them have returned.
func TestVMConcurrentCalls(t *testing.T) {
	ctx, m := t.Context(), manager(t)
	origin := create(t, "origin", Config{})
	sh(t, origin, "echo kept >file")
	unchanged := wantNoGrowth(t, m, afterForks(math.MaxInt, 1<<20))
	check := func(s *Sandbox) error {
		var output strings.Builder
		command := Shell(readName + "read text <file; echo $name $text")
		command.Stdout, command.Timeout = &output, waitTimeout
		_, err := s.Exec(ctx, command)
		if err == nil && output.String() != s.Name()+" kept\n" {
			return fmt.Errorf("%s printed %q", s.Name(), &output)
		}
		return err
	}
	calls := []struct {
		name string
		run  func(*Sandbox) error
	}{
		{"fork", func(s *Sandbox) error {
			result, err := s.Fork(ctx, ForkOptions{})
			if err != nil {
				return err
			}
			// Nothing that happens to its parent excuses a child.
			child := result.Sandboxes[0].Sandbox
			if err := check(child); err != nil {
				t.Errorf("the child %s: %v", child.Name(), err)
			}
			return child.Remove(ctx)
		}},
		{"exec", check},
		{"checkpoint", func(s *Sandbox) error { return errorOf(s.Checkpoint(ctx, CheckpointOptions{})) }},
		{"rewind", func(s *Sandbox) error { return errorOf(s.Rewind(ctx, "")) }},
		{"inspect", func(s *Sandbox) error { m.List(); return errorOf(s.Inspect(ctx)) }},
		{"exec", check},
		{"rewind", func(s *Sandbox) error { return errorOf(s.Rewind(ctx, "first")) }},
	}
	for round, removeAfter := range []int{len(calls), 0, 2, 4} {
		s := get(origin.Fork(ctx, ForkOptions{Prefix: fmt.Sprintf("round%d-", round)}))(t).Sandboxes[0].Sandbox
		get(s.Checkpoint(ctx, CheckpointOptions{Label: "first"}))(t)
		var running sync.WaitGroup
		returned := make(chan struct{}, len(calls))
		for _, call := range slices.Concat(calls[round:], calls[:round]) {
			running.Go(func() {
				err := call.run(s)
				removed := fault.CodeOf(err) == fault.NotFound && removeAfter < len(calls)
				rewound := fault.CodeOf(err) == fault.WrongState && call.name == "exec" &&
					strings.Contains(err.Error(), "rewound")
				if err != nil && !removed && !rewound {
					t.Errorf("round %d: %s: %v", round, call.name, err)
				}
				returned <- struct{}{}
			})
		}
		for range removeAfter {
			<-returned
		}
		if removeAfter == len(calls) {
			must(t, check(s))
		}
		removal := s.Remove(ctx)
		running.Wait()
		must(t, removal)
	}
	wantNames(t, m, "origin")
	unchanged()
	must(t, check(origin))
	removeAll(m)
	wantNothing(t, m)
}

// modelContents are a number in a process's memory, and the blocks of a file that is read past the page cache.
type modelContents struct {
	sum    int
	blocks [4]string
}

type modelCheckpoint struct {
	id string
	modelContents
}

type modelSandbox struct {
	*Sandbox
	modelContents
	checkpoints []modelCheckpoint
}

// checkAndWrite compares the guest with the model, and then changes both.
func (s *modelSandbox) checkAndWrite(t *testing.T, value, block int) {
	t.Helper()
	output := sh(t, s.Sandbox, addToCounter(value)+fmt.Sprintf("dd if=cells bs=16k iflag=direct status=none; "+
		"exec dd of=cells bs=4k seek=%d oflag=direct conv=sync,notrunc status=none <<E\n%d\nE\n", block, value))
	s.sum += value
	want := fmt.Sprintln(s.sum)
	for _, text := range s.blocks {
		want += text + strings.Repeat("\x00", 4096-len(text))
	}
	if output != want {
		t.Fatalf("%s has %q, want %+v", s.Name(), strings.ReplaceAll(output, "\x00", ""), s.modelContents)
	}
	s.blocks[block] = fmt.Sprintln(value)
}

// Saves, disk merges and removals go on in the background while the model takes its next steps.
func TestVMConcurrentTreesMatchTheModel(t *testing.T) {
	for name, value := range map[string]string{"seed": "1", "checks": "1", "shrinktime": "1ns", "nofailfile": "true"} {
		if f := flag.Lookup("rapid." + name); f.Value.String() == f.DefValue {
			must(t, f.Value.Set(value))
		}
	}
	// The steps are drawn first and taken afterwards, since shrinking on real guests would take hours.
	type step struct{ Kind, Sandbox, Choice int }
	var plans [][]step
	rapid.Check(t, func(t *rapid.T) {
		var plan []step
		for range 3 {
			for _, kind := range rapid.Permutation([]int{
				writing, forking, forking, checkpointing, rewinding, rewinding, removing,
			}).Draw(t, "kinds") {
				choices := rapid.Permutation([]int{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11}).Draw(t, "choices")
				plan = append(plan, step{kind, choices[0], choices[1]})
			}
		}
		plans = append(plans, plan)
	})
	for _, plan := range plans {
		model := newTreeModel(t)
		for _, step := range plan {
			model.take(t, step.Kind, step.Sandbox, step.Choice)
		}
		for _, s := range model.live {
			s.checkAndWrite(t, 0, 0)
		}
		removeAll(manager(t))
		wantNothing(t, manager(t))
	}
}

// The kinds of step. Each but a removal ends with a check and a write.
const (
	writing = iota
	forking
	checkpointing
	rewinding
	removing
)

type treeModel struct {
	live   []*modelSandbox
	writes int
}

func newTreeModel(t *testing.T) *treeModel {
	root := &modelSandbox{Sandbox: create(t, "root", Config{})}
	startCounter(t, root.Sandbox)
	sh(t, root.Sandbox, "dd if=/dev/zero of=cells bs=16k count=1 oflag=direct status=none")
	return &treeModel{live: []*modelSandbox{root}}
}

func (model *treeModel) take(t *testing.T, kind, pick, choice int) {
	ctx, candidates := t.Context(), model.live
	if kind == rewinding {
		candidates = slices.DeleteFunc(slices.Clone(candidates),
			func(s *modelSandbox) bool { return len(s.checkpoints) == 0 })
	}
	if len(candidates) == 0 {
		kind, candidates = checkpointing, model.live
	}
	s := candidates[pick%len(candidates)]
	switch {
	case kind == forking:
		child := &modelSandbox{Sandbox: fork(t, s.Sandbox, 1)[0], modelContents: s.modelContents}
		t.Logf("fork %s as %s", s.Name(), child.Name())
		model.live = append(model.live, child)
		s = []*modelSandbox{s, child}[choice%2]
	case kind == checkpointing:
		id := get(s.Checkpoint(ctx, CheckpointOptions{}))(t).ID
		t.Logf("checkpoint %s as %s", s.Name(), id)
		s.checkpoints = append(s.checkpoints, modelCheckpoint{id, s.modelContents})
	case kind == rewinding:
		if choice%3 == 0 {
			inner(s.Sandbox).checkpoints.Evict(history.AllDurable)
		}
		target := s.checkpoints[choice%len(s.checkpoints)]
		t.Logf("rewind %s to %s", s.Name(), target.id)
		get(s.Rewind(ctx, target.id))(t)
		s.modelContents = target.modelContents
	case kind == removing && len(model.live) > 1:
		t.Logf("remove %s", s.Name())
		must(t, s.Remove(ctx))
		model.live = slices.DeleteFunc(model.live, func(other *modelSandbox) bool { return other == s })
		return
	}
	model.writes++
	s.checkAndWrite(t, model.writes, choice%len(s.blocks))
}
