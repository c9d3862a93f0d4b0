//go:build vm

package client_test

import (
	"bytes"
	"io"
	"strings"
	"testing"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/internal/api/delegate"
	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/sandbox"
)

// A second home stands for a pod. make test-cluster has real ones.
func (f *fixture) testDelegate(t *testing.T) {
	ctx, home := t.Context(), delegate.HomeOfClient(f.Client)
	sh(t, f.web, "echo warm >/dev/shm/state")
	candidates := []types.Candidate{{Command: "echo mine >>/dev/shm/state; echo far >app.txt"}, {Command: "never"}}
	options := types.ExploreOptions{FirstSuccess: true}
	job := get(home.Begin(ctx, "web", candidates, options, false))(t).Job
	attended := make(chan error, 2)
	go func() { attended <- home.Attend(ctx, job.ID, true) }()
	sh(t, f.web, "rm /dev/shm/state") // too late for the branches

	pod := get(sandbox.Open(sandbox.Options{Home: t.TempDir()}))(t)
	defer pod.Close()
	runner := delegate.RunnerOfManager(pod)
	defer runner.Close()
	var origin, branch bytes.Buffer
	must(t, home.ExportOrigin(ctx, job.ID, "", &origin))
	whole := origin.Len()
	must(t, runner.Receive(ctx, &origin))
	must(t, runner.Restore(ctx, "web"))
	must(t, home.Started(ctx, job.ID, delegate.Started{Indexes: []int{1}, Node: "far"}))
	report, tried, err := runner.Try(ctx, job.Branches[0].Name, candidates[0], options)
	must(t, err)
	if must(t, tried.Export(ctx, &branch)); branch.Len() > whole/4 {
		t.Errorf("the branch has %d bytes, and the origin %d", branch.Len(), whole)
	}
	refused(t, home.Deliver(ctx, job.ID, 1, bytes.NewReader(branch.Bytes())), "wrong_state", "not been reported")
	refused(t, second(f.CancelJob(ctx, job.ID, "2")), "wrong_state", "as a whole")
	for _, said := range []string{"first", "again"} {
		log := func(w io.Writer) error { return second(io.WriteString(w, said)) }
		must(t, home.Report(ctx, job.ID, report, delegate.Logs{log, log, log}))
	}
	must(t, home.Attend(ctx, job.ID, false))
	if wanted := get(home.Settle(ctx, job.ID, delegate.Ending{}))(t); len(wanted) != 1 || wanted[0] != 1 {
		t.Fatalf("branches %d are wanted", wanted)
	}
	refused(t, home.Deliver(ctx, job.ID, 1, bytes.NewReader(branch.Bytes()[:branch.Len()-9])), "corrupt", "truncated")
	must(t, home.Deliver(ctx, job.ID, 1, &branch))
	result := get(home.Conclude(ctx, job.ID, delegate.Ending{}))(t).Result
	must(t, <-attended)

	winner := f.Sandbox(*result.Winner)
	expect(t, winner, "cat /dev/shm/state app.txt; echo $WHERE; hostname", "warm\nmine\nfar\nguest\nweb")
	var log strings.Builder
	must(t, f.JobLogs(ctx, job.ID, client.JobLogOptions{Branch: "1", Stdout: &log}))
	details := get(winner.Inspect(ctx))(t)
	if best := result.Best(); log.String() != "first" || *best.LinesAdded != 1 || details.Parent != "web" ||
		details.CopiedFrom == "" || types.Verdict(result.Branches[1]) != "stopped" {
		t.Errorf("got %q, %+v and %+v", &log, result, details)
	}
	must(t, winner.Remove(ctx))
}
