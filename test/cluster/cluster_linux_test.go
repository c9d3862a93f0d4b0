//go:build vm

package cluster

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/remote"

	"github.com/kosa8-vmm/kosa8/internal/api/delegate"
	"github.com/kosa8-vmm/kosa8/internal/dev/testcluster"
	"github.com/kosa8-vmm/kosa8/internal/dev/testimage"
	"github.com/kosa8-vmm/kosa8/internal/dev/vmtest"
)

func TestCluster(t *testing.T) {
	u, api := user{testcluster.NewUser(t), t}, startAPI(t)
	u.StartNode("--host-port", api.proxyPort)
	u.StartDaemon()
	u.write("shop/stock.txt", "apples\n")
	// A file system in memory stands for a warm server here, and is far quicker to send than one.
	u.create("small", "256M", "--cpu-baseline", "x86-64-v2", "--copy", "shop")
	u.shell("small", "echo warm >/dev/shm/state")

	u.step("TheWholeJobWithAPodKilled", theWholeJob)
	u.step("TheSecondExploreSendsOnlyChanges", secondExplore)
	u.step("APodAsShipped", asShipped)
	u.step("ADevicePluginAndAnEviction", devicePlugin)
	u.step("GrantedSecrets", api.grantedSecrets)
	u.step("FirstSuccessOfTheMostVariants", firstSuccess)
	u.step("Detached", detached)
	u.step("Canceled", canceled)
	u.step("CtrlC", interrupted)
	u.step("AnOutageAndADeletedJob", outageAndLoss)
	u.step("AClientThatVanishes", vanished)
	u.step("PodsThatCannotRun", podsThatCannotRun)
	u.step("MoreVariantsThanOnePodTakes", manyVariants)
	u.step("NothingIsLeft", nothingIsLeft)
}

func theWholeJob(u user) {
	u.create("shop", "512M", "--image", testimage.Dev(u.t), "--copy", "shop")
	defer u.Run("sandbox", "rm", "shop")
	u.shell("shop", `cd /; redis-server --daemonize yes --save ''
		until redis-cli ping; do sleep 0.1; done; redis-cli set apples 10`)
	// Each passes only if it has the warm server to itself. The third, in the first pod, is slow enough to be killed.
	var variants []string
	for i, sold := range []int{1, 2, 7, 3, 11, 4} {
		wait := map[int]int{2: 8}[i]
		variants = append(variants, fmt.Sprintf(`sleep %d; [ $(redis-cli get apples) = 10 ] && `+
			`echo sold %d >>stock.txt && redis-cli set sold %[2]d && [ $(redis-cli decrby apples %[2]d) -ge 0 ]`,
			wait, sold))
	}
	e := u.explore("shop", variants, "--pods", "2", "--max-concurrency", "1", "--score", "redis-cli get sold",
		"--log-dir", "logs", "--json")
	pod := u.runningPod(u.awaitBranches("finished", "", "running"), "0")
	container := strings.TrimPrefix(pod.Status.ContainerStatuses[0].ContainerID, "containerd://")
	u.OnNode("ctr -n k8s.io tasks kill -s KILL " + container)
	result, outcomes := u.result(e.ends(0), len(variants))
	u.expect(e.stderr.String(), "every secret that the guest has seen", "pod "+pod.Name+" failed on node lab")
	if spec, _ := json.Marshal(pod); strings.Contains(string(spec), u.Registry.Password) {
		u.t.Errorf("the login is in the pod: %s", spec)
	}
	for i, o := range outcomes {
		if o.Node != testcluster.NodeName || o.OK != (i != 4) || o.Runs != 1+map[int]int{2: 1}[i] ||
			o.Variant != variants[i] || o.Kept != (i == 2) || o.LinesAdded == nil || *o.LinesAdded != 1 {
			u.t.Errorf("got %+v", o)
		}
		u.expect(u.read("logs/"+o.Name+".stdout"), "OK")
		u.expect(u.read("logs/"+o.Name+".patch"), "+sold ")
	}
	winner := *result.Winner
	defer u.Run("sandbox", "rm", winner)
	for sandbox, want := range map[string]string{"shop": "10", winner: "3\n7"} {
		if got := u.shell(sandbox, "redis-cli mget apples sold"); got != want {
			u.t.Errorf("%s has %q in memory, want %q", sandbox, got, want)
		}
	}
	u.expect(u.Run("job", "result", result.Job), "NODE", "*"+winner, "ok (2 runs)", "winner: "+winner)
	u.expect(u.Run("job", "diff", result.Job, "5"), "+sold 11")
	u.expect(u.Run("sandbox", "inspect", winner, "--json"), `"parent": "shop"`)
	if u.Run("apply", winner, "shop"); u.read("shop/stock.txt") != "apples\nsold 7\n" {
		u.t.Errorf("the winner's file is %q", u.read("shop/stock.txt"))
	}
}

func secondExplore(u user) {
	var pushed []int64
	for round := range 3 {
		before := u.Registry.Pushed.Load()
		variants := []string{"sleep 100", fmt.Sprintf("echo $WORD%d >>/dev/shm/state", round)}
		if round > 0 {
			variants[0] = "false"
		}
		e := u.explore("small", variants, "--pods", "1", "--promote", "-e", "WORD0=a", "-e", "WORD1=b", "-e", "WORD2=c",
			"--timeout", "3s")
		u.expect(e.ends(0), "winner: small", "promoted", []string{"timeout", "failed", "failed"}[round])
		u.expect(e.stderr.String(), []string{"pushed the snapshot", "what has changed", "what has changed"}[round])
		pushed = append(pushed, u.Registry.Pushed.Load()-before)
	}
	if pushed[1] > pushed[0]/4 || pushed[2] > pushed[0]/4 {
		u.t.Errorf("the rounds pushed %d bytes", pushed)
	}
	repository, err := name.NewRepository(u.Registry.Direct + "/team/explores")
	u.check(err)
	tags, err := remote.List(repository)
	lasting := func(tag string) bool { return strings.HasSuffix(tag, "-plan") || strings.Contains(tag, "worker") }
	if u.check(err); len(slices.DeleteFunc(slices.Clone(tags), lasting)) > 0 {
		u.t.Errorf("the tags are %q", tags)
	}
	if got := u.shell("small", "cat /dev/shm/state; hostname"); got != "warm\na\nb\nc\nsmall" {
		u.t.Errorf("three rounds left %q", got)
	}
}

// With no template, a pod has a network of its own and requests the node's only CPU.
func asShipped(u user) {
	u.awaitEmptyNamespace()
	u.Flags = slices.DeleteFunc(slices.Clone(u.Flags), func(flag string) bool {
		return strings.HasPrefix(flag, "--pod-template=")
	})
	e := u.explore("small", []string{"sleep 3", "echo loser >>/dev/shm/state; false"},
		"--pods", "1", "--max-concurrency", "1", "--keep", "2", "--json")
	spec := u.runningPod(u.awaitBranches("running"), "0").Spec
	if spec.HostNetwork || spec.Containers[0].Resources.Requests.Cpu().String() != "1" {
		u.t.Errorf("the pod has %+v", spec)
	}
	result, outcomes := u.result(e.ends(0), 2)
	if *result.Winner != outcomes[0].Name || outcomes[0].Kept || !outcomes[1].Kept {
		u.t.Errorf("got %+v", result)
	}
	u.expect(u.shell(outcomes[1].Name, "cat /dev/shm/state"), "warm", "loser")
	u.Run("sandbox", "rm", outcomes[1].Name)
}

// This one also takes its image from make image, and runs its variants in a container.
func devicePlugin(u user) {
	ref, err := name.ParseReference(u.Registry.Direct + "/worker")
	u.check(err)
	u.check(remote.Write(ref, testimage.Load(u.t, vmtest.Checkout(u.t)+"/build/image")))
	other := testimage.Node(u.t)
	e := u.explore("small", []string{"sleep 8; node -p 6*7 >answer", "exit 3"}, "--pods", "1", "--json", "--keep-all",
		"--kvm-resource", testcluster.KVMResource, "--worker-image", ref.Name(), "--image", other)
	pod := u.runningPod(u.awaitBranches("running", "finished"), "0")
	if security := pod.Spec.Containers[0].SecurityContext; security.Privileged != nil {
		u.t.Errorf("the pod has %+v", security)
	}
	u.Post(podsPath+"/"+pod.Name+"/eviction", "{apiVersion: policy/v1, kind: Eviction, metadata: {name: "+pod.Name+"}}")
	_, outcomes := u.result(e.ends(0), 2)
	u.expect(e.stderr.String(), "Eviction API")
	if first, second := outcomes[0], outcomes[1]; first.Runs != 2 || second.Runs != 1 || *second.ExitCode != 3 {
		u.t.Errorf("got %+v", outcomes)
	}
	u.expect(u.shell(outcomes[0].Name, "cat answer"), "42")
	u.expect(u.shell(outcomes[1].Name, "cat /dev/shm/state"), "warm")
	u.Run("sandbox", "rm", outcomes[0].Name, outcomes[1].Name)
}

func firstSuccess(u user) {
	// Of 64 shares, the second starts with variants 2 and 66.
	variants := slices.Repeat([]string{"sleep 1000 # " + strings.Repeat("x", 200)}, delegate.MaxVariants)
	variants[1], variants[65] = "false", "true"
	e := u.explore("small", variants, "--pods", "2", "--max-concurrency", "1",
		"--first-success", "--timeout", "1h", "--json")
	result, outcomes := u.result(e.ends(0), len(variants))
	if *result.Winner != outcomes[65].Name || !strings.Contains(outcomes[0].Error, "another branch passed first") {
		u.t.Errorf("%s won, and the first is %+v", *result.Winner, outcomes[0])
	}
	u.Run("sandbox", "rm", *result.Winner)
	u.awaitEmptyNamespace()
}

func detached(u user) {
	variants := []string{"echo quick; false", "sleep 5; echo mine >>/dev/shm/state"}
	id := u.explore("small", variants, "--pods", "1", "-d").ends(0)
	u.awaitBranches("finished")
	u.Run("daemon", "stop")
	u.StartDaemon()
	result, _ := u.result(u.Run("job", "wait", id, "--json", "--log-dir", "later"), 2)
	u.expect(u.Run("job", "logs", id, "1"), "quick")
	u.expect(u.read("later/"+result.Branches[1].Name+".stdout"), "quick")
	u.expect(u.shell(*result.Winner, "cat /dev/shm/state"), "warm", "mine")
	u.Run("sandbox", "rm", *result.Winner)
}

// The second pod runs only once the first has ended.
func manyVariants(u user) {
	variants := make([]string, 260)
	for i := range variants {
		variants[i] = fmt.Sprintf("echo %d >>/dev/shm/state; tail -n 2 /dev/shm/state", i+1)
	}
	e := u.explore("small", variants, "--pods", "1", "--json", "--any-score",
		"--score", "n=$(tail -n 1 /dev/shm/state); echo $((-(n - 7) * (n - 7)))")
	result, outcomes := u.result(e.ends(0), len(variants))
	last := u.shell("small", "tail -n 1 /dev/shm/state")
	for _, o := range outcomes {
		if o.StdoutTail != fmt.Sprintf("%s\n%d\n", last, o.Index) || o.Runs != 1 {
			u.t.Fatalf("got %+v", o)
		}
	}
	u.expect(u.shell(*result.Winner, "tail -n 1 /dev/shm/state"), "7")
	u.Run("sandbox", "rm", *result.Winner)
}

func nothingIsLeft(u user) {
	u.awaitEmptyNamespace()
	if left := u.Run("sandbox", "ls", "-q"); left != "small" {
		u.t.Errorf("the sandboxes are %q", left)
	}
	u.Run("sandbox", "rm", "small")
	testcluster.Until(u.t, "the origins have gone with their parents", func() bool {
		return !strings.Contains(u.OnNode("ls $KOSA8_HOME/snapshots"), "job.")
	})
}
