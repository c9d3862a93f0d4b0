//go:build vm && linux

package sandbox

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// gate is a script that waits until the test lets it go on.
const gate = "echo waiting; until [ -e /tmp/go ]; do sleep 0.1; done"

func awaitLine(t *testing.T, m *Manager, id string, branches ...int) {
	t.Helper()
	eventually(t, "the commands wait", func() bool {
		job := get(m.Job(id))(t)
		for _, index := range branches {
			if job.Branches[index-1].LastLine != "waiting" {
				return false
			}
		}
		return len(branches) > 0 || job.LastLine == "waiting"
	})
}

func jobLog(t *testing.T, m *Manager, id, branch string) string {
	t.Helper()
	var both strings.Builder
	must(t, m.JobLogs(t.Context(), id, JobLogOptions{Branch: branch, Stdout: &both, Stderr: &both}))
	return both.String()
}

func wantPatch(t *testing.T, m *Manager, id, branch, part string) {
	t.Helper()
	var patch strings.Builder
	if must(t, m.JobPatch(t.Context(), id, branch, &patch)); !strings.Contains(patch.String(), part) {
		t.Errorf("the patch of %s lacks %q:\n%s", branch, part, &patch)
	}
}

func verdicts(job Job) (all string) {
	for _, b := range job.Branches {
		all += " " + b.Verdict
	}
	return job.State + ":" + all
}

func TestVMJobKeepsEveryBranchsWork(t *testing.T) {
	m, s := manager(t), create(t, "web", Config{})
	sh(t, s, "echo old >f")
	candidates := []Candidate{
		{Label: "canceled", Command: "echo 1 >f; " + gate, Timeout: time.Hour},
		{Label: "late", Command: "echo 2 >f; sleep 1000", Timeout: 2 * time.Second},
		{Label: "loser", Command: "echo sorry >&2; exit 1", Edits: []Edit{{Path: "f", Old: "old", New: "3"}}},
		{Label: "unfit", Command: "true", Edits: []Edit{{Path: "f", Old: "absent"}}},
		{Label: "winner", Command: "echo 5 >f"},
		{Label: "never", Command: "true"},
	}
	id := get(s.StartExplore(t.Context(), candidates, ExploreOptions{MaxConcurrency: 1, Promote: true}))(t).ID
	awaitLine(t, m, id, 1)
	wantPatch(t, m, id, "1", "+1")
	if info := m.List()[1]; info.Label != "canceled" || info.Job != id || !info.Expires.IsZero() {
		t.Errorf("a branch is %+v", info)
	}
	wantCode(t, m.RemoveJob(id), fault.WrongState)
	get(m.KeepBranch(id, "loser"))(t)
	get(m.CancelJob(t.Context(), id, "never"))(t) // which does not wait for its turn
	get(m.CancelJob(t.Context(), id[:5], "canceled"))(t)
	job := get(m.WaitJob(t.Context(), id))(t)
	table := job.Result.Table()
	if verdicts(job) != "done: canceled timeout failed failed ok canceled" || !job.Result.Promoted ||
		!strings.Contains(table, "the old text is not there") || strings.Contains(table, "(canceled)") {
		t.Errorf("%s\n%s", verdicts(job), table)
	}
	for branch, part := range map[string]string{"canceled": "+1", "late": "+2", "loser": "+3", "winner": "+5"} {
		wantPatch(t, m, id, branch, part)
	}
	if got := jobLog(t, m, id, "loser"); got != "sorry\n" {
		t.Errorf("got %q", got)
	}
	wantNames(t, m, "web", job.Branches[2].Name)
	wantCode(t, errorOf(m.KeepBranch(id, "late")), fault.WrongState)
	must(t, m.RemoveJob(id))
	wantCode(t, errorOf(m.Job(id)), fault.NotFound)

	// Of a job that is canceled as a whole, the best so far stays, but does not replace the parent.
	id = get(
		s.StartExplore(t.Context(), commands("echo 6 >f", gate), ExploreOptions{MaxConcurrency: 1, Promote: true}),
	)(
		t,
	).ID
	awaitLine(t, m, id, 2)
	job = get(m.CancelJob(t.Context(), id, ""))(t)
	if verdicts(job) != "canceled: ok canceled" || job.Result.Promoted || !job.Result.Best().Kept {
		t.Errorf("%s: %+v", verdicts(job), job.Result)
	}
	expect(t, s, "cat f", "5")

	attached, _ := runExplore(t, s, commands("echo 7 >f; echo done"), ExploreOptions{})
	if job = get(
		m.Job(attached.Job),
	)(
		t,
	); job.Result.Table() != attached.Table() ||
		jobLog(t, m, job.ID, "") != "done\n" {
		t.Errorf("an attached explore left %+v", job)
	}
	wantPatch(t, m, job.ID, "", "+7")
}

func TestVMJobsGoOnAfterARestartAndSayWhatACrashLost(t *testing.T) {
	home, crashed := newHome(t), t.TempDir()
	m := openManager(t, home)
	s := get(m.Create(t.Context(), "web", testConfig(Config{})))(t)
	server := Shell("echo before; " + gate + "; echo after >&2; exit 7")
	server.Detach = true
	command := get(s.Exec(t.Context(), server))(t).Job
	awaitLine(t, m, command)
	const once = "echo ran >>runs; "
	candidates := commands(
		once+"echo 1 >score",
		once+"echo 4 >score; sync; seq 3000; "+gate+"; touch later; seq 3",
		once+"echo 2 >score; touch slow; echo waiting",
		once+"echo 3 >score",
	)
	options := ExploreOptions{
		MaxConcurrency: 2, Timeout: time.Hour, Promote: true, Env: []string{"KEY=in-the-plan"},
		ScoreCommand: "echo scored >>runs; if [ -e slow ]; then " + gate + "; fi; cat score",
	}
	id := get(s.StartExplore(t.Context(), candidates, options))(t).ID
	awaitLine(t, m, id, 2, 3)
	eventually(t, "the third is scored", func() bool { return get(m.Job(id))(t).Branches[2].State == "scoring" })
	settle(t, m)
	must(t, m.records.SyncAll())
	copyTree(t, home, crashed)
	must(t, m.Close())

	m = openManager(t, home)
	job := get(m.Job(id))(t)
	sh(t, get(m.Get("web"))(t), "touch /tmp/go")
	exit := get(m.WaitJob(t.Context(), command))(t).Exit
	if got := jobLog(t, m, command, ""); exit == nil || exit.Code != 7 || got != "before\nwaiting\nafter\n" {
		t.Errorf("the command gave %+v and %q", exit, got)
	}
	sh(t, get(m.Get(job.Branches[1].Name))(t), "touch /tmp/go")
	// The job may end, and remove this one, before a command in it could.
	_ = get(m.Get(job.Branches[2].Name))(t).WriteFile(t.Context(), "/tmp/go", strings.NewReader(""), 0)
	job = get(m.WaitJob(t.Context(), id))(t)
	best := job.Result.Best()
	if verdicts(job) != "done: ok ok ok ok" || best.Index != 2 || len(job.Result.Warnings) > 0 ||
		fmt.Sprint(
			best.FilesChanged,
		) != "[{later added false} {runs added false} {score added false} {/tmp/go added false}]" ||
		!strings.HasSuffix(best.Output, "3000\nwaiting\n1\n2\n3\n") || job.Result.Branches[2].Score != 2 {
		t.Fatalf("%s: %+v", verdicts(job), job.Result)
	}
	if lines := strings.Count(jobLog(t, m, id, "2"), "\n"); lines != 3004 {
		t.Errorf("the log has %d lines", lines)
	}
	expect(t, get(m.Get("web"))(t), "cat runs score", "ran\nscored\n4")
	wantNames(t, m, "web")
	must(t, m.Close())
	wantNowhere(t, m.path(jobsDir), "in-the-plan")
	if again := get(openManager(t, home).Job(id))(t); again.Result.Table() != job.Result.Table() {
		t.Errorf("after a restart the result is %+v", again)
	}

	m = openManager(t, crashed)
	job = get(m.WaitJob(t.Context(), id))(t)
	if verdicts(job) != "lost: ok lost lost lost" || !strings.Contains(job.Error, "3 of 4 branches had not finished") ||
		job.Result.Promoted || job.Result.Best().Index != 1 {
		t.Errorf("%s: %+v", verdicts(job), job)
	}
	wantNames(t, m, "web", job.Branches[0].Name, job.Branches[1].Name, job.Branches[2].Name)
	wantPatch(t, m, id, "1", "+ran")
	lost := get(m.Get(job.Branches[1].Name))(t)
	must(t, lost.Start(t.Context()))
	expect(t, lost, "cat score", "4")
	if job = get(
		m.WaitJob(t.Context(), command),
	)(
		t,
	); job.State != "lost" ||
		jobLog(t, m, command, "") != "before\nwaiting\n" {
		t.Errorf("the command is %+v", job)
	}
}

func TestVMDetachedCommands(t *testing.T) {
	m, s := manager(t), create(t, "web", Config{})
	detach := func(c Command) Exit {
		c.Detach = true
		return get(s.Exec(t.Context(), c))(t)
	}
	jobs := len(m.Jobs())
	if exit := detach(Command{Args: []string{"absent"}}); exit.Code != 127 || exit.Job != "" || len(m.Jobs()) != jobs {
		t.Errorf("a program that does not exist gave %+v", exit)
	}
	get(s.Checkpoint(t.Context(), CheckpointOptions{Label: "before"}))(t)
	server := detach(Shell(gate + "; yes | head -c 2000000; touch /tmp/printed; echo waiting; sleep 1000")).Job
	awaitLine(t, m, server)
	// Nobody reads a fork's copy, which must not block; and the job follows the command into the winner.
	runExplore(
		t,
		s,
		commands("touch /tmp/go; until [ -e /tmp/printed ]; do sleep 0.1; done"),
		ExploreOptions{Promote: true},
	)
	eventually(t, "the job has the winner's output", func() bool { return len(jobLog(t, m, server, "")) > 256<<10 })
	if job := get(
		m.Job(server),
	)(
		t,
	); job.State != "running" ||
		!strings.Contains(jobLog(t, m, server, ""), "were missed") {
		t.Errorf("after a promotion: %+v", job)
	}
	if job := get(m.CancelJob(t.Context(), server, ""))(t); job.State != "canceled" {
		t.Errorf("got %+v", job)
	}
	expect(t, s, "pidof sleep || echo none", "none")

	undone := detach(Shell("sleep 1000")).Job
	get(s.Rewind(t.Context(), "before"))(t)
	if job := get(m.WaitJob(t.Context(), undone))(t); job.State != "lost" || !strings.Contains(job.Error, "gone back") {
		t.Errorf("after a rewind: %+v", job)
	}
	limited := Shell("sleep 1000")
	limited.Timeout = time.Second / 10
	if job := get(m.WaitJob(t.Context(), detach(limited).Job))(t); job.Exit == nil || !job.Exit.TimedOut {
		t.Errorf("after a timeout: %+v", job)
	}
}

func TestVMAncestryOutlastsAMiddleFork(t *testing.T) {
	m, s := manager(t), create(t, "web", Config{})
	middle := fork(t, s, 1)[0]
	leaf := fork(t, middle, 1)[0]
	must(t, middle.Remove(t.Context()))
	sh(t, leaf, "seq 100000 >/dev/null")
	if a := m.Activity()[1]; a.Parent != "" || a.Ancestor != "web" || a.CPUMS == 0 || a.Usage.Shared == 0 {
		t.Errorf("got %+v", a)
	}
}
