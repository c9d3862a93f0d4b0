//go:build vm

package cluster

import (
	"bufio"
	"io"
	"strings"
	"syscall"

	"github.com/creack/pty"

	"github.com/kosa8-vmm/kosa8/internal/dev/testcluster"
)

func canceled(u user) {
	id := u.explore("small", []string{"true", "sleep 1000"}, "--pods", "1", "-d", "--timeout", "1h").ends(0)
	u.awaitBranches("finished", "running")
	said, _ := u.Command("kosa8", "job", "cancel", id, "2").CombinedOutput()
	u.expect(string(said), "only as a whole")
	u.expect(u.Run("job", "cancel", id), "canceled "+id)
	result, outcomes := u.result(u.Run("job", "result", id, "--json"), 2)
	if outcomes[1].Cause != "canceled" {
		u.t.Errorf("got %+v", outcomes[1])
	}
	u.Run("sandbox", "rm", *result.Winner)
	u.awaitEmptyNamespace()
}

func interrupted(u user) {
	cmd := u.command("small", []string{"true", "sleep 1000"}, "--pods", "1", "--timeout", "1h")
	cmd.Env = append(cmd.Env, "TERM=xterm")
	terminal, err := pty.StartWithSize(cmd, &pty.Winsize{Rows: 30, Cols: 200})
	u.check(err)
	defer terminal.Close()
	for screen, line := bufio.NewReader(terminal), ""; !strings.Contains(line, "0 waiting, 1 running, 1 ok, 0 not"); {
		line, err = screen.ReadString('\n')
		u.check(err)
	}
	job := u.latestJob()
	_, err = terminal.WriteString("\x03")
	u.check(err)
	drawn, _ := io.ReadAll(terminal) // a terminal ends with EIO
	if _ = cmd.Wait(); cmd.ProcessState.ExitCode() != 130 {
		u.t.Errorf("%v: %q", cmd.ProcessState, drawn)
	}
	if u.Get("/apis/batch/v1/namespaces/work/jobs/kosa8-"+job.ID, new(any)) {
		u.t.Error("the Job is still there")
	}
	u.awaitEmptyNamespace()
}

func outageAndLoss(u user) {
	e := u.explore("small", []string{"echo mine >>/dev/shm/state", "sleep 1000"}, "--pods", "1", "--timeout", "1h",
		"--promote", "--json")
	job := u.awaitBranches("finished", "running")
	awaitRound := func() {
		before := u.Registry.Requests.Load()
		testcluster.Until(u.t, "a whole round is over", func() bool { return u.Registry.Requests.Load() > before+15 })
	}
	u.Registry.Down.Store(true)
	awaitRound()
	u.Registry.Down.Store(false)
	u.WithoutAPIServer(awaitRound)
	u.Send("DELETE", "/apis/batch/v1/namespaces/work/jobs/kosa8-"+job.ID, "propagationPolicy: Background")
	result, outcomes := u.result(e.ends(1), 2)
	u.expect(e.stderr.String(), "answered 503", "connection refused")
	u.expect(e.stderr.String(), "was lost: the Job was deleted", "was not promoted")
	if result.Promoted || outcomes[1].Cause != "lost" {
		u.t.Errorf("got %+v", result)
	}
	u.expect(u.shell(*result.Winner, "cat /dev/shm/state"), "warm", "mine")
	u.Run("sandbox", "rm", *result.Winner)
}

func vanished(u user) {
	e := u.explore("small", []string{"sleep 1000", "sleep 1000"}, "--pods", "1", "--timeout", "1h",
		"--cluster-ttl", "10s")
	job := u.awaitBranches("running") // which takes longer than the TTL, so that has been renewed
	u.check(e.Process.Signal(syscall.SIGKILL))
	e.ends(-1)
	u.awaitEmptyNamespace()
	said, _ := u.Command("kosa8", "job", "wait", job.ID).CombinedOutput()
	u.expect(string(said), "was lost", "has gone")
}

func podsThatCannotRun(u user) {
	u.AddNamespace("strict", map[string]string{"pod-security.kubernetes.io/enforce": "baseline"})
	worker := func(name, fields string) []string {
		return []string{"--pod-template", u.write(name, `spec: {hostNetwork: true, containers: [{name: worker,
  resources: {requests: {cpu: 100m}}, `+fields+`}]}`)}
	}
	const elsewhere = "args: [cluster-worker, 127.0.0.1:1/none, none, /run/kosa8/private.json]"
	for _, c := range []struct{ flags, says []string }{
		{[]string{"--pod-template", u.write("big", "{}")}, []string{"no node takes", "cpu=2", "Insufficient cpu"}},
		{[]string{"--kvm-resource", "example.com/other"}, []string{"Insufficient example.com/other"}},
		{[]string{"--namespace", "strict"}, []string{"violates PodSecurity", "--kvm-resource"}},
		{[]string{"--namespace", "default"}, []string{"forbidden", "rbac.yaml"}},
		{[]string{"--worker-image", u.Registry.Direct + "/none"}, []string{"cannot pull the worker's", "not found"}},
		{worker("apart", elsewhere), []string{"cannot pull the snapshot", "connection refused"}},
		{
			worker("plain", "securityContext: {privileged: false}"),
			[]string{"on node lab", "/dev/kvm does not exist", "kvm module. A pod gets KVM"},
		},
	} {
		e := u.explore("small", []string{"true", "true"}, append(c.flags, "--pods", "1", "--schedule-timeout", "3s")...)
		e.ends(1)
		u.expect(e.stderr.String()[strings.LastIndex(e.stderr.String(), "\nkosa8: ")+1:], c.says...)
	}
	u.awaitEmptyNamespace()
}
