// Package launch runs an explore on Kubernetes: it has the daemon delegate the branches, pushes the origin, starts the
// Job, and hands back to the daemon what the pods commit. Its one lock, the collector's, is a leaf.
package launch

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/internal/api/delegate"
	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/textfile"
	"github.com/kosa8-vmm/kosa8/internal/frontend/cluster"
	"github.com/kosa8-vmm/kosa8/internal/frontend/cluster/exchange"
	"github.com/kosa8-vmm/kosa8/internal/frontend/cluster/kube"
	"github.com/kosa8-vmm/kosa8/internal/storage/parts"
)

const (
	// workerMemory is for the worker itself, and the reserve that it leaves free.
	workerMemory = 512 << 20
	// cleanUpTimeout bounds each step that follows an interruption.
	cleanUpTimeout = 30 * time.Second
	minTTL         = 10 * time.Second
)

// state is all that it takes to follow a Job that has been started.
type state struct {
	Options  cluster.Options
	Job      string // the daemon's
	Plan     exchange.Plan
	Created  time.Time // the Kubernetes Job
	Detached bool
}

// A run is one explore.
type run struct {
	state
	daemon     *client.Client
	home       delegate.Home
	cluster    *kube.Cluster
	repository *exchange.Repository

	notice, tally func(string)
	progress      func(types.Progress)
	log           func(branch, stream string) (io.WriteCloser, error)
}

func (r *run) name() string { return "kosa8-" + r.Job }

func (r *run) connect(ctx context.Context, daemon *client.Client) (err error) {
	r.daemon, r.home = daemon, delegate.HomeOfClient(daemon)
	if r.cluster, err = kube.Connect(r.Options.Context, r.Options.Namespace); err != nil {
		return err
	}
	if r.repository, err = exchange.Open(ctx, r.Options.Registry, nil); err != nil {
		return fmt.Errorf("--registry: %w", err)
	}
	return nil
}

func (r *run) bar(name, stage string) parts.Progress {
	if r.progress == nil {
		return nil
	}
	return func(done, total int64) { r.progress(types.Progress{ID: name, Stage: stage, Done: done, Total: total}) }
}

// Explore is a cluster.Explorer.
func Explore(ctx context.Context, daemon *client.Client, request cluster.Request) (types.Job, error) {
	r := &run{
		state:  state{Options: request.Options, Detached: request.Detach},
		notice: request.Notice, tally: request.Tally,
		progress: request.Explore.Registry.Progress, log: request.Explore.Log,
	}
	spec, guest, err := r.prepare(ctx, daemon, &request)
	if err != nil {
		return types.Job{}, err
	}
	r.notice("warning: this pushes a snapshot to " + r.Options.Registry + ", and " + types.SecretsWarning)
	if len(guest.HostPorts) > 0 {
		r.notice("warning: branches on a cluster cannot reach the sandbox's host ports")
	}
	options := request.Explore
	options.Log, options.Events, options.Env = nil, nil, nil
	begun, err := r.home.Begin(ctx, request.Sandbox, request.Candidates, options, request.Detach)
	if err != nil {
		return types.Job{}, err
	}
	r.Job = begun.Job.ID
	r.complete(&request, &begun)
	spec.Name, spec.Memory = r.name(), spec.Memory+begun.Resident

	ctx, leave := context.WithCancelCause(ctx)
	defer leave(nil)
	wanted := r.attend(ctx, leave)
	if err = r.start(wanted, spec, begun.Earlier); err == nil && r.Detached {
		err = r.detach()
	}
	switch {
	case err != nil:
		return types.Job{}, r.abandon(ctx, fault.Explain(wanted, err))
	case r.Detached:
		return begun.Job, nil
	}
	return r.follow(ctx, wanted)
}

// prepare finds out all that could be wrong before a snapshot is taken.
func (r *run) prepare(ctx context.Context, daemon *client.Client,
	request *cluster.Request) (_ *kube.Spec, guest types.Details, err error) {
	o, variants := &r.Options, len(request.Candidates)
	o.Pods, o.TTL = min(cmp.Or(o.Pods, cluster.DefaultPods), variants), cmp.Or(o.TTL, cluster.DefaultTTL)
	o.ScheduleTimeout = cmp.Or(o.ScheduleTimeout, cluster.DefaultScheduleTimeout)
	if o.Pods > cluster.MaxPods || o.TTL < minTTL {
		return nil, guest, fault.New(fault.Invalid, "--pods can be at most %d, and --cluster-ttl no less than %s",
			cluster.MaxPods, minTTL)
	}
	r.Plan.Shares = max(o.Pods, (variants+types.MaxChildren-1)/types.MaxChildren)
	concurrency := cmp.Or(max(request.Explore.MaxConcurrency, 0), cluster.DefaultConcurrency)
	r.Plan.Options.MaxConcurrency = min(concurrency, (variants+r.Plan.Shares-1)/r.Plan.Shares)
	spec := &kube.Spec{
		Name:  "kosa8-check-" + strings.ToLower(rand.Text()), // which nothing has, as the check would delete it
		Image: cmp.Or(o.WorkerImage, "kosa8"), Repository: o.Registry,
		Shares: r.Plan.Shares, Pods: o.Pods, KVMResource: o.KVMResource, TTL: o.TTL,
	}
	if o.PodTemplate != "" {
		if spec.Template, err = textfile.Read(o.PodTemplate); err != nil {
			return nil, guest, err
		}
	}
	if err := cmp.Or(types.CheckEnv(request.Explore.Env), r.connect(ctx, daemon)); err != nil {
		return nil, guest, err
	}
	if guest, err = daemon.Sandbox(request.Sandbox).Inspect(ctx); err != nil {
		return nil, guest, err
	}
	status, err := daemon.Status(ctx)
	if err != nil {
		return nil, guest, err
	}
	spec.Arch, spec.CPUs = status.Arch, r.Plan.Options.MaxConcurrency*guest.CPUs
	spec.Memory = int64(r.Plan.Options.MaxConcurrency)*guest.Memory + workerMemory
	if err := r.addPrivate(ctx, spec, status, guest.Secrets, request.Explore.Env); err != nil {
		return nil, guest, err
	}
	return spec, guest, r.cluster.Check(ctx, spec)
}

// complete fills in the plan.
func (r *run) complete(request *cluster.Request, begun *delegate.Delegation) {
	p, o := &r.Plan, &request.Explore
	p.Prefix, p.Parent = exchange.NewPrefix(r.Job, time.Now()), begun.Job.Sandbox
	p.Timeout, p.Keep, p.KeepBest, p.WholeLogs = o.Timeout, begun.Keep, begun.KeepBest, o.Log != nil
	p.Options = types.ExploreOptions{
		Image: begun.Image, Dir: o.Dir, MaxConcurrency: p.Options.MaxConcurrency, FirstSuccess: o.FirstSuccess,
		ScoreCommand: o.ScoreCommand, RequireOK: o.RequireOK, AnyScore: o.AnyScore,
	}
	for i, c := range request.Candidates {
		name := begun.Job.Branches[i].Name
		p.Variants = append(p.Variants, exchange.Variant{Name: name, Label: c.Label, Command: c.Command})
	}
}

// abandon deletes the Job, and has the daemon keep nothing. It returns why, with any failure to do so.
func (r *run) abandon(ctx context.Context, why error) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), cleanUpTimeout)
	defer cancel()
	err := r.cluster.Delete(ctx, r.name())
	// If this fails, the daemon has ended the job already, or soon finds it unattended.
	_, _ = r.home.Conclude(ctx, r.Job, delegate.Ending{Abandon: true, Failure: why.Error()})
	r.clean(ctx)
	if err != nil {
		r.notice(fmt.Sprintf("warning: Job %s is left to end by itself, within %s: %v", r.name(), r.Options.TTL, err))
	}
	return why
}

func (r *run) clean(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, cleanUpTimeout)
	defer cancel()
	err := r.repository.Clean(ctx, r.Plan.Prefix, time.Now())
	if err != nil && fault.CodeOf(err) != fault.NotFound && !errors.Is(err, context.Canceled) {
		r.notice(fmt.Sprintf("warning: the tags %s-* stay in the registry, which did not delete them: %v",
			r.Plan.Prefix, err))
	}
}
