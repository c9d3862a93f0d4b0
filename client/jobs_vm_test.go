//go:build vm

package client_test

import (
	"strings"
	"testing"

	"github.com/kosa8-vmm/kosa8/client"
)

func (f *fixture) testJobs(t *testing.T) {
	ctx := t.Context()
	candidates := []client.Candidate{
		{
			Label:   "edit",
			Command: "echo started; sleep 1000",
			Edits:   []client.Edit{{Path: "job.txt", Old: "a", New: "b"}},
		},
	}
	sh(t, f.web, "echo a >job.txt")
	defer sh(t, f.web, "rm job.txt")
	_, err := f.web.StartExplore(ctx, candidates, client.ExploreOptions{Events: func(client.ExploreEvent) {}})
	if client.ErrorCode(err) != "invalid_argument" {
		t.Errorf("a function gave %v", err)
	}
	id := get(f.web.StartExplore(ctx, candidates, client.ExploreOptions{}))(t).ID
	var log transcript
	followed := make(chan error)
	go func() { followed <- f.JobLogs(ctx, id, client.JobLogOptions{Follow: true, Stdout: &log}) }()
	eventually(t, "it has started", func() bool { return log.String() == "started\n" })
	branch := get(f.KeepBranch(ctx, id, "edit"))(t).Branches[0].Name
	if all := get(f.Activity(ctx))(t); all[len(all)-1].Label != "edit" || get(f.Job(ctx, id))(t).State != "running" {
		t.Errorf("got %+v", all)
	}
	get(f.CancelJob(ctx, id, ""))(t)
	must(t, <-followed)
	var patch strings.Builder
	must(t, f.JobPatch(ctx, id, "1", &patch))
	job, all := get(f.WaitJob(ctx, id))(t), get(f.Jobs(ctx))(t)
	if job.Result.Branches[0].Cause != "canceled" || !strings.Contains(patch.String(), "+b") ||
		all[len(all)-1].ID != id {
		t.Errorf("got %+v and %s", job, &patch)
	}
	must(t, f.Sandbox(branch).Remove(ctx))
	must(t, f.RemoveJob(ctx, id))

	get(f.SetSecret(ctx, "KEY", "value", []string{"example.com"}))(t)
	if secrets := get(f.Secrets(ctx))(t); len(secrets) != 1 || secrets[0].Hosts[0] != "example.com:443" {
		t.Errorf("got %+v", secrets)
	}
	must(t, f.RemoveSecret(ctx, "KEY"))
}
