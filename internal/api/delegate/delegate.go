// Package delegate describes an explore whose branches its caller runs on other hosts. The home takes a snapshot,
// called the origin, keeps the job, and picks the winner. How the work is spread is the caller's affair.
//
// Packages sandbox and client implement it, but it is no part of their public API. It holds no locks.
package delegate

import (
	"context"
	"io"

	"github.com/kosa8-vmm/kosa8/internal/api/types"
)

// MaxVariants bounds one delegated explore.
const MaxVariants = 64 * types.MaxChildren

// These lead from a *client.Client or a *sandbox.Manager to what it does not export. Each package sets its own.
var (
	HomeOfClient, HomeOfManager func(any) Home
	RunnerOfManager             func(any) Runner
)

// A Home has the parent. After Begin, its calls come in the order in which they are listed.
type Home interface {
	// Begin starts the job, and takes the origin.
	Begin(ctx context.Context, sandbox string, candidates []types.Candidate, options types.ExploreOptions,
		detached bool) (Delegation, error)
	// Attend returns once no more branches are wanted, or with toEnd once the job has ended. It runs beside all the
	// calls below, since a job that nobody attends is soon lost.
	Attend(ctx context.Context, job string, toEnd bool) error
	// ExportOrigin writes the origin whole, or as its difference from that of the earlier job since.
	ExportOrigin(ctx context.Context, job, since string, w io.Writer) error
	// Started says that branches are running.
	Started(ctx context.Context, job string, started Started) error
	// Report gives a branch its outcome, unless it has one.
	Report(ctx context.Context, job string, report Report, logs Logs) error
	// Settle ends the branches that have no outcome, and returns the indexes of those that are to be delivered.
	Settle(ctx context.Context, job string, ending Ending) ([]int, error)
	// Deliver makes a sandbox from what Branch.Export wrote.
	Deliver(ctx context.Context, job string, index int, difference io.Reader) error
	// Conclude keeps and promotes as any explore does, and ends the job.
	Conclude(ctx context.Context, job string, ending Ending) (types.Job, error)
}

// A Delegation is what a caller must know to run the branches.
type Delegation struct {
	Job      types.Job `json:"job"`
	Image    string    `json:"image,omitempty"`   // for the explore's options: a digest, of an image in the origin
	Keep     []int     `json:"keep,omitempty"`    // the branches that are wanted whoever wins
	KeepBest bool      `json:"keep_best"`         // the winner is wanted
	Earlier  []string  `json:"earlier,omitempty"` // jobs whose origins are relatives of this one, newest first
	Resident int64     `json:"resident_bytes"`    // how much of the origin's memory is not zero
}

// Started names branches by their indexes.
type Started struct {
	Indexes []int  `json:"indexes"`
	Node    string `json:"node"`
}

// A Report is how a branch did. The home fills in the outcome's name, label and variant.
type Report struct {
	Outcome      types.Outcome `json:"outcome"`
	Warnings     []string      `json:"warnings,omitempty"`
	Ran          bool          `json:"ran,omitempty"` // its command started
	Scored       bool          `json:"scored,omitempty"`
	ScorerFailed bool          `json:"scorer_failed,omitempty"`
	ForkMS       float64       `json:"fork_ms,omitempty"`
}

// Logs write a branch's stdout, stderr and patch, and are called in that order.
type Logs [3]func(io.Writer) error

// Streams names the parts of Logs.
var Streams = [len(Logs{})]string{"stdout", "stderr", "patch"}

// An Ending says how the caller's work ended. The zero value is as planned.
type Ending struct {
	Failure  string   `json:"failure,omitempty"` // the job is lost, for this reason
	Abandon  bool     `json:"abandon,omitempty"` // the job is canceled, and nothing is kept
	Warnings []string `json:"warnings,omitempty"`
}

// A Runner runs the branches of one origin, on another host than its home.
type Runner interface {
	// Receive stores what ExportOrigin wrote: first a whole origin, and then each difference in turn.
	Receive(ctx context.Context, r io.Reader) error
	// Restore loads the last that was received. It never runs, so all its branches start from the same instant.
	Restore(ctx context.Context, name string) error
	// Try runs and scores one candidate in a branch of that name. It is safe for concurrent use.
	Try(ctx context.Context, name string, c types.Candidate, options types.ExploreOptions) (Report, Branch, error)
	// Close discards the origin.
	Close() error
}

// A Branch has run, and is paused.
type Branch interface {
	// Export writes it as its difference from the origin.
	Export(ctx context.Context, w io.Writer) error
	Remove()
}
