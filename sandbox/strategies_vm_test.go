//go:build vm

package sandbox

import (
	"testing"

	"github.com/kosa8-vmm/kosa8/cow"
)

// On files, each new machine faults its pages in one by one, which is slow in the lab. So this is one short story;
// every other test also runs on files if $KOSA8_MEMORY says so.
func TestVMWithFileMemory(t *testing.T) {
	for _, strategy := range []cow.Strategy{cow.Files, cow.Workers} {
		t.Run(string(strategy), func(t *testing.T) {
			ctx, home := t.Context(), newHome(t)
			t.Setenv("KOSA8_MEMORY", string(strategy))
			m := openManager(t, home)
			parent := get(m.Create(ctx, "web", testConfig(Config{})))(t)
			startCounter(t, parent)
			expect(t, parent, "echo first >file; count 1", "1")
			get(parent.Checkpoint(ctx, CheckpointOptions{}))(t)

			child := fork(t, parent, 1)[0]
			expect(t, child, "echo child >file; count 10", "11")
			expect(t, parent, "cat file; echo later >file; count 100", "first\n101")
			get(parent.Rewind(ctx, ""))(t)
			expect(t, parent, "cat file; count 0", "first\n1")
			must(t, parent.Remove(ctx))

			result, outcomes := runExplore(t, child, commands("count 1; false", "cat file; count 2"), ExploreOptions{})
			wantWinner(t, result, 2)
			if outcomes[0].StdoutTail != "12\n" || outcomes[1].StdoutTail != "child\n13\n" {
				t.Errorf("got %+v", outcomes)
			}
			removeAll(m)
			wantNothing(t, m)
		})
	}
}
