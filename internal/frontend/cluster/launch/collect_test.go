package launch

import (
	"context"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-containerregistry/pkg/registry"

	"github.com/kosa8-vmm/kosa8/internal/api/delegate"
	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/frontend/cluster/exchange"
	"github.com/kosa8-vmm/kosa8/internal/storage/image"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// A fakeHome notes the output of each report, and each branch that is delivered.
type fakeHome struct {
	delegate.Home
	got []string
}

func (h *fakeHome) Report(_ context.Context, _ string, r delegate.Report, _ delegate.Logs) error {
	h.got = append(h.got, r.Outcome.Output)
	return nil
}

func (h *fakeHome) Deliver(_ context.Context, _ string, _ int, r io.Reader) error {
	branch, err := io.ReadAll(r)
	h.got = append(h.got, string(branch))
	return err
}

func TestTwoPodsWithOneShareGiveOneOutcomeAndItsOwnBranch(t *testing.T) {
	var refusals atomic.Int64
	store := registry.New(registry.Logger(log.New(io.Discard, "", 0)))
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if refusals.Add(-1) < 0 {
			store.ServeHTTP(w, r)
			return
		}
		w.Header().Set("Retry-After", "60")
		w.WriteHeader(http.StatusTooManyRequests)
	}))
	defer server.Close()
	ctx, home := t.Context(), new(fakeHome)
	repository, err := exchange.Open(ctx, strings.TrimPrefix(server.URL, "http://")+"/test", &image.Login{})
	must(t, err)
	r := &run{home: home, repository: repository}
	r.Options.TTL, r.Plan = time.Hour, exchange.Plan{Prefix: "kosa8", Shares: 1, Variants: make([]exchange.Variant, 3)}
	r.Plan.Options.FirstSuccess = true
	c := newCollector(r)
	commit := func(pod string, index int, score float64) error {
		say := func(w io.Writer) error { _, err := io.WriteString(w, "branch of "+pod); return err }
		result := exchange.Result{Logs: delegate.Logs{say, say, say}}
		result.Outcome = types.Outcome{Index: index, OK: true, Score: score, Output: pod}
		write := func(w io.Writer) error { return exchange.WriteReports(w, []exchange.Result{result}) }
		p := &exchange.Progress{Prefix: r.Plan.Prefix}
		streams := map[string]func(io.Writer) error{p.NextReports(): write, exchange.BranchStream(1): say}
		for name, write := range streams {
			stream, err := repository.Upload(ctx, name, write, nil)
			must(t, err)
			p.Streams = append(p.Streams, stream)
		}
		must(t, repository.Commit(ctx, 0, p))
		return c.collect(ctx)
	}
	must(t, commit("old", 1, 0))
	if must(t, commit("new", 1, 5)); c.complete() {
		t.Error("a second outcome decided the explore")
	}
	if err := commit("stranger", 4, 1); fault.CodeOf(err) != fault.Corrupt {
		t.Errorf("a variant that is not the share's: %v", err)
	}
	if must(t, commit("winner", 2, 1)); !c.complete() {
		t.Error("a success did not decide the explore")
	}
	refusals.Store(5)
	must(t, r.deliver(ctx, 1, "first", c.branches[1]))
	if !slices.Equal(home.got, []string{"old", "winner", "branch of old"}) || refusals.Load() >= 0 {
		t.Errorf("the daemon got %q", home.got)
	}
}
