package explore

import (
	"context"
	"io"
	"slices"
	"strconv"
	"testing"

	"github.com/kosa8-vmm/kosa8/internal/api/delegate"
	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/diskroom"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/jobs"
)

type namedSandbox struct {
	types.SandboxMethods
	name string
}

func (s namedSandbox) Name() string     { return s.name }
func (s namedSandbox) Info() types.Info { return types.Info{ID: s.name} }

func delegated(t *testing.T, count int, options types.ExploreOptions) (*Delegated, error) {
	dir := t.TempDir()
	store, err := jobs.Open(dir, &diskroom.Guard{Dir: dir})
	if err != nil {
		t.Fatal(err)
	}
	candidates, names := slices.Repeat([]types.Candidate{{Command: "true"}}, count), make([]string, count)
	for i := range names {
		names[i] = "b" + strconv.Itoa(i+1)
	}
	if err := CheckDelegated(candidates, options); err != nil {
		return nil, err
	}
	return Delegate(Host{
		Parent: types.NewSandbox(namedSandbox{name: "web"}),
		Within: func(ctx context.Context, step func(context.Context) error) error { return step(ctx) },
	}, store, false, names, candidates, options)
}

func report(t *testing.T, d *Delegated, index int, score float64) {
	t.Helper()
	nothing := func(io.Writer) error { return nil }
	r := delegate.Report{Outcome: types.Outcome{Index: index, OK: true, Score: score, Name: "forged"}, Ran: true}
	if err := d.Report(r, delegate.Logs{nothing, nothing, nothing}); err != nil {
		t.Fatal(err)
	}
}

func TestADelegatedJobWantsOnlyWhatStays(t *testing.T) {
	for _, c := range []struct {
		options types.ExploreOptions
		want    []int
	}{
		{types.ExploreOptions{}, []int{2}},
		{types.ExploreOptions{Keep: "1"}, []int{1}},
		{types.ExploreOptions{Keep: "1", Promote: true}, []int{1, 2}},
		{types.ExploreOptions{KeepAll: true}, []int{1, 2}}, // the third never ran
	} {
		d, _ := delegated(t, 3, c.options)
		report(t, d, 2, 5)
		report(t, d, 1, 3)
		report(t, d, 1, 9) // from a second pod
		if got, err := d.Settle(delegate.Ending{}); err != nil || !slices.Equal(got, c.want) {
			t.Errorf("%+v: got %d, %v", c.options, got, err)
		}
		if err := d.Conclude(t.Context(), delegate.Ending{}); err != nil {
			t.Fatal(err)
		}
		job := d.Job().Describe()
		r := job.Result
		if job.State != types.JobLost || *r.Winner != "b2" || r.Promoted || r.Branches[2].Cause != Lost {
			t.Errorf("%+v: got %+v and %+v", c.options, job, r)
		}
		if err := d.Start(3, "late"); fault.CodeOf(err) != fault.WrongState {
			t.Errorf("after the end: %v", err)
		}
	}
}

func TestDelegatedLimits(t *testing.T) {
	for count, options := range map[int]types.ExploreOptions{
		delegate.MaxVariants + 1: {}, types.MaxChildren + 1: {KeepAll: true}, 2: {Keep: "3"},
	} {
		if _, err := delegated(t, count, options); fault.CodeOf(err) != fault.Invalid {
			t.Errorf("%d variants with %+v: %v", count, options, err)
		}
	}
	d, err := delegated(t, delegate.MaxVariants, types.ExploreOptions{FirstSuccess: true})
	if err != nil {
		t.Fatal(err)
	}
	report(t, d, delegate.MaxVariants, 1)
	if err := d.Conclude(t.Context(), delegate.Ending{}); err != nil {
		t.Fatal(err)
	}
	job := d.Job().Describe()
	if job.State != types.JobDone || len(job.Result.Branches) != delegate.MaxVariants ||
		*job.Result.Winner != "b16384" {
		t.Errorf("the job is %s, with the winner %s", job.State, *job.Result.Winner)
	}
}
