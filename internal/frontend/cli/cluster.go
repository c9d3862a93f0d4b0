package cli

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"syscall"

	"github.com/spf13/pflag"
	"github.com/vbauerster/mpb/v8"
	"github.com/vbauerster/mpb/v8/decor"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/frontend/cluster"
)

// clusterProgram has the Kubernetes client, which would slow the start of every command.
const clusterProgram = "kosa8-cluster"

func clusterFlags(flags *pflag.FlagSet, o *cluster.Options) {
	valueFlag(flags, &o.Context, "cluster", "",
		"run the branches on Kubernetes, in your kubeconfig's `CONTEXT`", parseText)
	valueFlag(flags, &o.Registry, "registry", "",
		"with --cluster, send snapshots and outcomes through `REPO`", parseText)
	valueFlag(flags, &o.Namespace, "namespace", "",
		"with --cluster, use namespace `N` (default the context's)", parseText)
	valueFlag(flags, &o.Pods, "pods", "",
		fmt.Sprintf("with --cluster, run `N` pods at once (default %d)", cluster.DefaultPods), parseCount)
	valueFlag(flags, &o.KVMResource, "kvm-resource", "",
		"with --cluster, get /dev/kvm from the device plugin's resource `NAME`, and not by privilege", parseText)
	valueFlag(flags, &o.WorkerImage, "worker-image", "",
		"with --cluster, run pods from `REF` (default: this kosa8, pushed to REPO)", parseText)
	valueFlag(flags, &o.PodTemplate, "pod-template", "",
		"with --cluster, lay the YAML in `FILE` over each pod, as for tolerations", parseText)
	valueFlag(flags, &o.ScheduleTimeout, "schedule-timeout", "",
		"with --cluster, fail once no pod has been able to start for `DURATION` (default 15s)", parseDuration)
	valueFlag(flags, &o.TTL, "cluster-ttl", "",
		"with --cluster, end the Job `DURATION` after this machine stops following it (default 15m)", parseDuration)
}

// checkCluster returns only if the flags are wrong, or this program can do what they ask.
func (c *exploreCommand) checkCluster() error {
	switch o := c.cluster; {
	case o == cluster.Options{}:
		return nil
	case o.Context == "":
		return usagef("--registry, --pods and the like need --cluster")
	case o.Registry == "":
		return usagef("--cluster needs --registry, a repository that this machine and the pods can write to")
	case c.explorer != nil:
		return nil
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	program := filepath.Join(filepath.Dir(self), clusterProgram)
	if err = os.Setenv("KOSA8_BIN", cmp.Or(os.Getenv("KOSA8_BIN"), self)); err == nil { // to start a daemon with
		err = syscall.Exec(program, append([]string{program}, c.args...), os.Environ())
	}
	return fault.New(fault.Unavailable, "cannot run %s: %w; it must be installed beside kosa8", program, err)
}

func (c *exploreCommand) runOnCluster(ctx context.Context, daemon *client.Client, sandbox string,
	candidates []client.Candidate) error {
	bars, o := c.transfers(), c.options
	request := cluster.Request{
		Options: c.cluster, Sandbox: sandbox, Detach: c.detach,
		Explore: types.ExploreOptions{
			Image: o.Image, Registry: bars.registry(), Env: o.Env, Dir: o.Dir, Timeout: o.Timeout, Log: o.Log,
			MaxConcurrency: max(o.MaxConcurrency, 0), FirstSuccess: o.FirstSuccess, ScoreCommand: o.ScoreCommand,
			AnyScore: o.AnyScore, Keep: o.Keep, KeepAll: o.KeepAll, Promote: o.Promote, TTL: o.TTL,
		},
		Notice: func(text string) { fmt.Fprint(bars, line("%s", text)) },
		Tally: func(text string) {
			if c.animated() {
				bars.set("branches", fixed(text), mpb.NopStyle(), decor.Name(""))
			}
		},
	}
	for _, v := range candidates {
		request.Candidates = append(request.Candidates, types.Candidate{Label: v.Label, Command: v.Command})
	}
	job, err := c.explorer(ctx, daemon, request)
	if bars.close(); err != nil {
		return err
	} else if c.detach {
		return c.print(job, line("%s", job.ID))
	}
	status, err := c.showJob(ctx, daemon, job)
	return cmp.Or(err, error(status))
}
