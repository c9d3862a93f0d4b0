package worker

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-containerregistry/pkg/registry"

	"github.com/kosa8-vmm/kosa8/internal/api/delegate"
	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/frontend/cluster/exchange"
	"github.com/kosa8-vmm/kosa8/internal/storage/image"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// A fakeRunner's commands are their own scores. Each branch holds the number of the try that made it.
type fakeRunner struct {
	delegate.Runner
	mu    sync.Mutex
	tries map[string]int
}

type fakeBranch string

func (b fakeBranch) Remove() {}
func (b fakeBranch) Export(_ context.Context, w io.Writer) error {
	_, err := io.WriteString(w, string(b))
	return err
}

func (r *fakeRunner) Try(_ context.Context, name string, c types.Candidate,
	o types.ExploreOptions) (delegate.Report, delegate.Branch, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.tries[name]++
	try := fmt.Sprint(name, " try ", r.tries[name])
	score, err := strconv.ParseFloat(c.Command, 64)
	stdout, unopened := o.Log(name, "stdout")
	if err := errors.Join(err, unopened); err != nil {
		return delegate.Report{}, nil, err
	}
	fmt.Fprint(stdout, try)
	return delegate.Report{Outcome: types.Outcome{OK: true, Score: score, Output: try}, Ran: true}, fakeBranch(try), nil
}

func TestAShareSurvivesTheEndOfItsPodAtAnyRequest(t *testing.T) {
	var requestsLeft atomic.Int64
	var kill atomic.Value
	store := registry.New(registry.Logger(log.New(io.Discard, "", 0)))
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if store.ServeHTTP(w, r); requestsLeft.Add(-1) == 0 {
			kill.Load().(context.CancelFunc)()
		}
	}))
	defer server.Close()
	repository, err := exchange.Open(t.Context(), strings.TrimPrefix(server.URL, "http://")+"/test", &image.Login{})
	must(t, err)
	for requests, killed := int64(1), true; killed; requests++ {
		plan := &exchange.Plan{
			Prefix: exchange.NewPrefix(fmt.Sprintf("%012x", requests), time.Now()), Shares: 1, Keep: []int{1},
			KeepBest: true, Options: types.ExploreOptions{MaxConcurrency: 2},
		}
		for i, score := range []string{"1", "3", "2", "5", "4"} {
			name := fmt.Sprint(requests, "-", i+1)
			plan.Variants = append(plan.Variants, exchange.Variant{Name: name, Command: score})
		}
		runner := &fakeRunner{tries: map[string]int{}}
		pod := func(ctx context.Context) error {
			s := &share{Config: Config{Home: t.TempDir()}, repository: repository, plan: plan, runner: runner}
			todo, err := s.takeOver(ctx)
			if err != nil {
				return err
			}
			return s.run(ctx, todo)
		}
		ctx, cancel := context.WithCancel(t.Context())
		kill.Store(cancel)
		requestsLeft.Store(requests)
		killed = pod(ctx) != nil
		requestsLeft.Store(0)
		cancel()
		must(t, pod(t.Context()))
		wantWholeProgress(t, repository, plan, runner)
	}
}

func TestAShareOutlastsThrottling(t *testing.T) {
	var refusals atomic.Int64
	store := registry.New(registry.Logger(log.New(io.Discard, "", 0)))
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if refusals.Add(-1) < 0 {
			store.ServeHTTP(w, r)
			return
		}
		w.Header().Set("Retry-After", "60") // too long for a single request's retries
		w.WriteHeader(http.StatusTooManyRequests)
	}))
	defer server.Close()
	repository, err := exchange.Open(t.Context(), strings.TrimPrefix(server.URL, "http://")+"/test", &image.Login{})
	must(t, err)
	plan := &exchange.Plan{
		Prefix: "kosa8", Shares: 1, Options: types.ExploreOptions{MaxConcurrency: 1},
		Variants: []exchange.Variant{{Name: "only", Command: "1"}},
	}
	runner := &fakeRunner{tries: map[string]int{}}
	s := &share{Config: Config{Home: t.TempDir()}, repository: repository, plan: plan, runner: runner}
	todo, err := s.takeOver(t.Context())
	refusals.Store(4)
	must(t, errors.Join(err, s.run(t.Context(), todo)))
	if refusals.Load() >= 0 || s.progress.Runs[1] != 1 || len(s.progress.Finished) != 1 {
		t.Errorf("got %+v", s.progress)
	}
}

func wantWholeProgress(t *testing.T, repository *exchange.Repository, plan *exchange.Plan, runner *fakeRunner) {
	t.Helper()
	fetch := func(s exchange.Stream) []byte {
		body := repository.Download(t.Context(), s, nil)
		defer body.Close()
		data, err := io.ReadAll(body)
		must(t, err)
		return data
	}
	progress, err := repository.Progress(t.Context(), plan.Prefix, 0, "")
	must(t, err)
	var reported []int
	for _, stream := range progress.Reports() {
		results, err := exchange.ReadReports(bytes.NewReader(fetch(stream)), stream.Size())
		must(t, err)
		for _, r := range results {
			o, stdout := r.Outcome, new(strings.Builder)
			must(t, r.Logs[0](stdout))
			reported = append(reported, o.Index)
			branch, sent := progress.Branch(o.Index)
			if tries := runner.tries[plan.Variants[o.Index-1].Name]; o.Runs < tries || o.Runs > 2 ||
				stdout.String() != o.Output || sent != (o.Index == 1 || o.Index == 4) ||
				sent && string(fetch(branch)) != o.Output {
				t.Errorf("after %d tries: sent is %t, and the outcome %+v", tries, sent, o)
			}
		}
	}
	if slices.Sort(reported); !slices.Equal(reported, []int{1, 2, 3, 4, 5}) {
		t.Errorf("%s has outcomes for %d", plan.Prefix, reported)
	}
}

func TestASpoolKeepsTheEndOrAllUpToItsLimit(t *testing.T) {
	chunk := bytes.Repeat([]byte("x"), keptEnd/2)
	for whole, want := range map[bool]int{false: keptEnd + 3, true: 3*keptEnd + 3} {
		s := &spool{dir: t.TempDir(), whole: whole}
		defer s.close()
		w, err := s.open("", "stderr")
		must(t, err)
		for _, data := range append(slices.Repeat([][]byte{chunk}, 6), []byte("end")) {
			_, err := w.Write(data)
			must(t, err)
		}
		var kept bytes.Buffer
		if must(t, s.logs()[1](&kept)); kept.Len() != want || !bytes.HasSuffix(kept.Bytes(), []byte("xend")) {
			t.Errorf("whole is %t, and %d bytes are kept", whole, kept.Len())
		}
		if _, err := w.Write(make([]byte, maxLog)); err == nil {
			t.Error("a log has no limit")
		}
	}
}
