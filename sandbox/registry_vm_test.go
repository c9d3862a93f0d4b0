//go:build vm

package sandbox

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/dev/testimage"
)

// The image is not the sandbox's own, so it is pulled, converted and attached to machines that are running.
func TestVMLongExploreWithNodeFromARegistry(t *testing.T) {
	ctx, project := t.Context(), t.TempDir()
	ref := testimage.Registry(t, testimage.Node(t))
	const test = `require('assert').strictEqual(2 + 3, 5); console.log('1 passing')`
	must(t, os.WriteFile(filepath.Join(project, "test.js"), []byte(test), 0o644))
	m := openManager(t, newHome(t))
	s := get(m.Create(ctx, "web", testConfig(Config{Copy: []Copy{{Dir: project}}})))(t)

	var downloaded int64
	// Under emulation Node takes a minute to start, so the loser fails before that.
	result, outcomes := runExplore(t, s, commands("node --babel test.js", "node test.js"), ExploreOptions{
		Timeout:  10 * time.Minute,
		Image:    ref,
		Registry: RegistryOptions{Login: &Login{}, Progress: func(p Progress) { downloaded = max(downloaded, p.Done) }},
	})
	winner := wantWinner(t, result, 2)
	if winner.StdoutTail != "1 passing\n" || !strings.Contains(outcomes[0].StderrTail, "bad option: --babel") ||
		downloaded < 10<<20 {
		t.Errorf("after %d bytes of progress, got %+v", downloaded, outcomes)
	}

	wantCode(t, m.RemoveImage(ref), fault.WrongState)
	must(t, winner.Sandbox.Remove(ctx))
	if pruned := get(
		m.Prune(ctx, PruneOptions{}),
	)(
		t,
	); len(pruned.Images) != 1 || pruned.Images[0] != ref ||
		pruned.FreedBytes < 100<<20 {
		t.Errorf("pruned %+v", pruned)
	}
	if left := get(m.Images())(t); len(left) != 1 || left[0].Refs[0] != builtinRef {
		t.Errorf("the images are %+v", left)
	}
	must(t, s.Remove(ctx))
	must(t, m.RemoveImage(builtinRef)) // only its template still had it
	expect(t, get(m.Create(ctx, "again", testConfig(Config{})))(t), "echo ok", "ok")
}
