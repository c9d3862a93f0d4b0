//go:build vm

// Package cluster measures explore --cluster on a real Kubernetes, whose one node is the lab: make bench-cluster.
package cluster

import (
	"encoding/json"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/internal/dev/testcluster"
	"github.com/kosa8-vmm/kosa8/internal/dev/testimage"
)

// BenchmarkExplore reports each round on a line. Times are by the lab's clock, as a guest reads it.
func BenchmarkExplore(b *testing.B) {
	u := testcluster.NewUser(b)
	u.StartNode()
	u.StartDaemon()
	u.Run("sandbox", "create", "web", "--image", testimage.Dev(b), "--memory", "512M", "--cpus", "1")
	u.Run("sandbox", "exec", "web", "sh", "-ec", `redis-server --daemonize yes --save ''
		until redis-cli ping; do sleep 0.1; done; python3 -c pass`)
	for _, round := range []struct {
		name     string
		branches int
		flags    []string
	}{{"first", 2, u.Flags}, {"second", 2, u.Flags}, {"third", 42, u.Flags}, {"local", 42, nil}} {
		b.Run(round.name, func(b *testing.B) { explore(b, u.For(b), round.branches, round.flags) })
	}
}

func explore(b *testing.B, u *testcluster.User, branches int, flags []string) {
	number := func(text string) float64 {
		n, err := strconv.ParseFloat(strings.TrimSpace(text), 64)
		if err != nil {
			b.Fatal(err)
		}
		return n
	}
	const clock = "date +%s.%N"
	args := slices.Concat([]string{"explore", "web", "--json", "--max-concurrency", "1"}, flags,
		slices.Repeat([]string{"--variant", clock + "; redis-cli incr n >/dev/null"}, branches))
	if flags != nil {
		args = append(args, "--pods", "1")
	}
	r := u.Registry
	pushed, pulled, requests := r.Pushed.Load(), r.Pulled.Load(), r.Requests.Load()
	cmd := u.Command("kosa8", args...)
	var started, sent float64 // as of the Job's start
	cmd.Stderr = lineWatcher(func(line string) {
		if strings.HasPrefix(line, "started Job") {
			sent, started = float64(r.Pushed.Load()-pushed), number(u.OnNode(clock))
		}
	})
	begun := number(u.OnNode(clock))
	text, err := cmd.Output()
	ended := number(u.OnNode(clock))
	var result client.ExploreResult
	if err != nil || json.Unmarshal(text, &result) != nil {
		b.Fatalf("%v: %s", err, text)
	}
	var starts []float64
	for _, o := range result.Branches {
		starts = append(starts, number(o.StdoutTail))
	}
	slices.Sort(starts)
	u.Run("sandbox", "rm", *result.Winner)
	b.ReportMetric(0, "ns/op")
	b.ReportMetric((starts[branches-1]-starts[0])/float64(branches-1)*1000, "ms/further-branch")
	b.ReportMetric(ended-begun, "s/all")
	if flags == nil {
		return
	}
	const mib = 1 << 20
	b.ReportMetric(started-begun, "s/until-job")
	b.ReportMetric(starts[0]-started, "s/job-to-first-branch")
	b.ReportMetric(ended-starts[branches-1], "s/last-branch-to-home")
	b.ReportMetric(sent/mib, "MiB/client-pushed")
	b.ReportMetric((float64(r.Pushed.Load()-pushed)-sent)/mib, "MiB/pod-pushed")
	b.ReportMetric(float64(r.Pulled.Load()-pulled)/mib, "MiB/pulled")
	b.ReportMetric(float64(r.Requests.Load()-requests), "requests")
}

// A lineWatcher relies on each line being written whole.
type lineWatcher func(line string)

func (see lineWatcher) Write(p []byte) (int, error) {
	for line := range strings.Lines(string(p)) {
		see(line)
	}
	return len(p), nil
}
