//go:build vm

package cluster

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/internal/dev/testcluster"
)

const podsPath = "/api/v1/namespaces/" + testcluster.Namespace + "/pods"

type user struct {
	*testcluster.User
	t *testing.T
}

func (u user) step(name string, run func(user)) {
	u.t.Run(name, func(t *testing.T) { run(user{u.For(t), t}) })
}

func (u user) check(err error) {
	u.t.Helper()
	if err != nil {
		u.t.Fatal(err)
	}
}

func (u user) expect(text string, parts ...string) {
	u.t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			u.t.Errorf("%q is not in %q", part, text[max(0, len(text)-3000):])
		}
	}
}

func (u user) write(name, text string) string {
	path := filepath.Join(u.Home, name)
	u.check(os.MkdirAll(filepath.Dir(path), 0o755))
	u.check(os.WriteFile(path, []byte(text), 0o644))
	return path
}

func (u user) read(name string) string {
	u.t.Helper()
	data, err := os.ReadFile(filepath.Join(u.Home, name))
	u.check(err)
	return string(data)
}

func (u user) create(name, memory string, flags ...string) {
	u.t.Helper()
	u.Run(append([]string{"sandbox", "create", name, "--cpus", "1", "--memory", memory}, flags...)...)
}

func (u user) shell(sandbox, script string) string {
	u.t.Helper()
	return u.Run("sandbox", "exec", sandbox, "sh", "-ec", script)
}

// An explore is the command, under way.
type explore struct {
	*exec.Cmd
	user
	stdout, stderr strings.Builder
}

func (u user) command(sandbox string, variants []string, flags ...string) *exec.Cmd {
	file := u.write("variants.txt", strings.Join(variants, "\n"))
	return u.Command("kosa8", slices.Concat([]string{"explore", sandbox, "--variants-file", file}, u.Flags, flags)...)
}

func (u user) explore(sandbox string, variants []string, flags ...string) *explore {
	e := &explore{Cmd: u.command(sandbox, variants, flags...), user: u}
	e.Stdout, e.Stderr = &e.stdout, &e.stderr
	u.check(e.Start())
	return e
}

// ends returns standard output, once the command has exited as it should.
func (e *explore) ends(status int) string {
	e.t.Helper()
	if _ = e.Wait(); e.ProcessState.ExitCode() != status {
		e.t.Fatalf("%v, and not status %d:\n%.3000s\n%s", e.ProcessState, status, &e.stdout, &e.stderr)
	}
	e.t.Logf("%s%.1500s", &e.stderr, &e.stdout)
	return strings.TrimSpace(e.stdout.String())
}

// result also returns the outcomes in the variants' order, which must be one for each.
func (u user) result(text string, variants int) (result client.ExploreResult, outcomes []client.Outcome) {
	u.t.Helper()
	u.check(json.Unmarshal([]byte(text), &result))
	outcomes = slices.Clone(result.Branches)
	slices.SortFunc(outcomes, func(a, b client.Outcome) int { return a.Index - b.Index })
	for i, o := range outcomes {
		if o.Index != i+1 || len(outcomes) != variants {
			u.t.Fatalf("%d variants have %d outcomes, and number %d is for %d", variants, len(outcomes), i+1, o.Index)
		}
	}
	return result, outcomes
}

// latestJob is the zero value while there is none that is running.
func (u user) latestJob() client.Job {
	var jobs []client.Job
	u.check(json.Unmarshal([]byte(u.Run("job", "ls", "--json")), &jobs))
	if len(jobs) == 0 || jobs[len(jobs)-1].State != "running" || !jobs[len(jobs)-1].Delegated {
		return client.Job{}
	}
	return jobs[len(jobs)-1]
}

// awaitBranches waits until the first branches of the latest job are in these states. An empty one stands for any.
func (u user) awaitBranches(states ...string) (job client.Job) {
	u.t.Helper()
	seen := false
	testcluster.Until(u.t, "the branches are "+strings.Join(states, ", "), func() bool {
		if job = u.latestJob(); job.ID == "" {
			return seen
		}
		seen = true
		return slices.EqualFunc(states, job.Branches[:len(states)], func(want string, b client.JobBranch) bool {
			return want == "" || want == b.State
		})
	})
	if job.ID == "" {
		u.t.Fatalf("the job ended too soon:\n%s", u.Run("job", "ls", "--json"))
	}
	return job
}

func (u user) runningPod(job client.Job, share string) corev1.Pod {
	u.t.Helper()
	var pods corev1.PodList
	testcluster.Until(u.t, "the kubelet has reported the pod", func() bool {
		u.Get(podsPath+"?fieldSelector=status.phase=Running&labelSelector=batch.kubernetes.io/job-name=kosa8-"+job.ID+
			",batch.kubernetes.io/job-completion-index="+share, &pods)
		return len(pods.Items) == 1
	})
	return pods.Items[0]
}

func (u user) awaitEmptyNamespace() {
	u.t.Helper()
	testcluster.Until(u.t, "no Job, pod or Secret is left", func() bool { return u.Left(testcluster.Namespace) == 0 })
}
