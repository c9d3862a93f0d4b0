package wire

import (
	"github.com/kosa8-vmm/kosa8/internal/api/delegate"
	"github.com/kosa8-vmm/kosa8/internal/api/types"
)

// An explore whose branches the client runs on other hosts: see delegate.Home.
var (
	Delegate = sandbox[DelegateRequest, delegate.Delegation]("delegateExplore", Either, "POST /delegate",
		"Begin an explore whose branches the client runs elsewhere, and take its snapshot")
	AttendJob = define[AttendRequest, None]("attendJob", Plain, "POST /v1/jobs/{name}/attend",
		"Keep a delegated job alive, and answer once no more branches are wanted")
	ExportOrigin = define[SinceRequest, None]("exportOrigin", Stream, "POST /v1/jobs/{name}/origin",
		"Send a delegated job's snapshot, whole or as a difference")
	StartBranches = define[delegate.Started, None]("startBranches", Plain, "POST /v1/jobs/{name}/started",
		"Show branches of a delegated job as running")
	ReportBranch = define[delegate.Report, None]("reportBranch", Stream, "POST /v1/jobs/{name}/report",
		"Give a delegated branch its outcome; the inputs are its stdout, stderr and patch")
	SettleJob = define[delegate.Ending, []int]("settleJob", Plain, "POST /v1/jobs/{name}/settle",
		"End the delegated branches that have no outcome, and list those to deliver")
	DeliverBranch = define[IndexRequest, None]("deliverBranch", Stream, "POST /v1/jobs/{name}/deliver",
		"Make a sandbox of a delegated branch; the input is its difference from the job's snapshot")
	ConcludeJob = define[delegate.Ending, types.Job]("concludeJob", Plain, "POST /v1/jobs/{name}/conclude",
		"Keep and promote what was delivered, and end a delegated job")
)

// DelegateRequest describes an exploration that runs elsewhere.
type DelegateRequest struct {
	ExploreRequest
	Detached bool `json:"detached,omitempty"` // the job outlasts a restart of the daemon
}

// AttendRequest says how long to attend a job.
type AttendRequest struct {
	ToEnd bool `json:"to_end,omitempty"` // answer only once it has ended
}

// SinceRequest names an earlier job, whose snapshot the client has sent.
type SinceRequest struct {
	Since string `json:"since,omitempty"`
}

// IndexRequest names a branch of a job.
type IndexRequest struct {
	Index int `json:"index"` // from 1
}

// NewExploreRequest describes an exploration that has no functions.
func NewExploreRequest(candidates []types.Candidate, options types.ExploreOptions) ExploreRequest {
	request := ExploreRequest{
		ExploreOptions: options, TimeoutMillis: ToMillis(options.Timeout), TTLMillis: ToMillis(options.TTL),
	}
	for _, c := range candidates {
		request.Candidates = append(request.Candidates, Candidate{Candidate: c, TimeoutMillis: ToMillis(c.Timeout)})
	}
	return request
}
