// Package cluster describes an explore on Kubernetes. The command line links only this; the work is in its folders:
//
//	launch       starts the Job and follows it, in kosa8-cluster
//	kube         the objects, and the API server
//	exchange     what travels through the registry
//	worker       runs one share of the variants, in a pod
//	workerimage  builds that pod's image
//
// It holds no locks.
package cluster

import (
	"context"
	"time"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/internal/api/types"
)

// Options say where and how the branches run. Only Context and Registry are needed.
type Options struct {
	Context, Namespace string // of the user's kubeconfig
	Registry           string // a repository
	Pods               int    // how many run at once
	KVMResource        string // a device plugin's; without one the pods are privileged
	WorkerImage        string
	PodTemplate        string        // a file
	ScheduleTimeout    time.Duration // how long no pod may be able to start
	TTL                time.Duration // how long the Job outlasts its client
}

// The defaults.
const (
	DefaultPods            = 8
	DefaultConcurrency     = 4 // in each pod
	DefaultScheduleTimeout = 15 * time.Second
	DefaultTTL             = 15 * time.Minute
	// MaxPods bounds Options.Pods, since the client polls the registry for each.
	MaxPods = 1000
)

// A Request is one explore.
type Request struct {
	Options
	Sandbox    string
	Candidates []types.Candidate
	Explore    types.ExploreOptions // its MaxConcurrency is for each pod, and its Events are not called
	Detach     bool

	Notice func(text string) // a line for the user, which is not escaped
	Tally  func(text string) // how the branches stand
}

// An Explorer returns the job once it has ended, or with Detach once it is under way.
type Explorer func(context.Context, *client.Client, Request) (types.Job, error)

// What a pod and its worker agree on.
const (
	WorkerCommand = "cluster-worker"
	// StatusUnfit is the exit status of a worker that would fail in the same way again.
	StatusUnfit = 3
	// ShareVariable is set by an Indexed Job.
	ShareVariable = "JOB_COMPLETION_INDEX"
	NodeVariable  = "KOSA8_NODE"
)
