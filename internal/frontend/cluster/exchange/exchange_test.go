package exchange

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"slices"
	"testing"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/api/delegate"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/dev/testimage"
	"github.com/kosa8-vmm/kosa8/internal/storage/image"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestSharesCoverEveryVariantOnce(t *testing.T) {
	plan := Plan{Variants: make([]Variant, 10_000), Shares: 40}
	var all []int
	for share := range plan.Shares {
		all = append(all, plan.Share(share)...)
	}
	if slices.Sort(all); len(slices.Compact(all)) != 10_000 || all[0] != 1 || all[9_999] != 10_000 {
		t.Errorf("the shares have %d variants", len(all))
	}
}

func TestCleanLeavesPlansUntilTheyExpireAndAllThatIsNotOurs(t *testing.T) {
	if testing.Short() {
		t.Skip("it needs a real registry")
	}
	ctx, now := t.Context(), time.Now()
	r, err := Open(ctx, testimage.StartRegistry(t)+"/shared", &image.Login{})
	must(t, err)
	write := func(w io.Writer) error { _, err := fmt.Fprint(w, "pages"); return err }
	snapshot, err := r.Upload(ctx, "origin-0", write, nil)
	must(t, err)
	old, running := NewPrefix("aaaaaaaaaaaa", now.Add(-Life-time.Minute)), NewPrefix("bbbbbbbbbbbb", now)
	ended := NewPrefix("cccccccccccc", now)
	for _, prefix := range []Prefix{old, running, ended} {
		_, err := r.PushPlan(ctx, &Plan{Prefix: prefix}, Origin{snapshot})
		must(t, err)
		must(t, r.Commit(ctx, 0, &Progress{Prefix: prefix}))
	}
	_, err = r.put(ctx, "latest", "another's", nil)
	must(t, err)
	tags, err := r.List(ctx)
	if job, prefix := tags.Find([]string{"dddddddddddd", "aaaaaaaaaaaa", "cccccccccccc"}, now); prefix != ended {
		t.Errorf("found %s (%v)", job, err)
	}
	must(t, r.Clean(ctx, ended, now))
	tags, err = r.List(ctx)
	if slices.Sort(tags); !slices.Equal(tags, Listing{running.share(0), running.plan(), ended.plan(), "latest"}) {
		t.Errorf("the tags are %q (%v)", tags, err)
	}
}

func TestARepositoryHasAHostAndNoTag(t *testing.T) {
	ended, cancel := context.WithCancel(t.Context())
	cancel() // so that nothing is dialled, even if one gets through
	for _, bad := range []string{
		"me/kosa8", "127.0.0.1:1/a:b", "127.0.0.1:1", "127.0.0.1:1/a@sha256:0", "127.0.0.1:1/UPPER",
		"http://127.0.0.1:1/a",
	} {
		if _, err := Open(ended, bad, &image.Login{}); fault.CodeOf(err) != fault.Invalid {
			t.Errorf("%s: %v", bad, err)
		}
	}
}

func FuzzWhatPodsSend(f *testing.F) {
	var reports bytes.Buffer
	nothing := func(io.Writer) error { return nil }
	if err := WriteReports(&reports, []Result{{Logs: delegate.Logs{nothing, nothing, nothing}}}); err != nil {
		f.Fatal(err)
	}
	f.Add(reports.Bytes())
	f.Add(fmt.Appendf(nil, `{"config":{"mediaType":%q},"annotations":{%q:"{}"},"layers":[{}]}`, configType, noteKey))
	f.Fuzz(func(t *testing.T, data []byte) {
		_, badManifest := parseArtifact(data, new(Progress))
		_, badReports := ReadReports(bytes.NewReader(data), int64(len(data)))
		if fault.CodeOf(badManifest) == fault.Internal || fault.CodeOf(badReports) == fault.Internal {
			t.Fatalf("got %v and %v", badManifest, badReports)
		}
	})
}
