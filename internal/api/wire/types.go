package wire

import (
	"cmp"
	"encoding/json"
	"io/fs"
	"math"
	"slices"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// None is an empty request or result.
type None struct{}

// Millis is a duration in milliseconds.
type Millis float64

// ToMillis converts a duration.
func ToMillis(d time.Duration) Millis { return Millis(d) / Millis(time.Millisecond) }

// Duration keeps the sign of any value, since zero means a default and a negative one must be refused.
func (m Millis) Duration() time.Duration {
	const longest = 1 << 62
	size := min(math.Abs(float64(m))*float64(time.Millisecond), longest)
	if size > 0 {
		size = max(math.Round(size), 1)
	}
	return time.Duration(math.Copysign(size, float64(m)))
}

// Failure is the body of every error.
type Failure struct {
	Error Cause `json:"error"`
}

// Cause says what went wrong.
type Cause struct {
	Code    fault.Code `json:"code"`
	Message string     `json:"message"`
}

// Fail describes an error, with its code unchanged.
func Fail(err error) Failure { return Failure{Cause{fault.CodeOf(err), err.Error()}} }

// Status describes the daemon.
type Status struct {
	Running   bool      `json:"running"`
	PID       int       `json:"pid"`
	Version   string    `json:"version"` // its release
	API       int       `json:"api"`     // the newest API version that it serves
	Arch      string    `json:"arch"`    // of its host and guests: amd64 or arm64
	Home      string    `json:"home"`
	Started   time.Time `json:"started,omitzero"`
	Sandboxes int       `json:"sandboxes"`
	Listen    string    `json:"listen,omitempty"`   // its TCP address, in the form of KOSA8_HOST
	Lab       bool      `json:"lab,omitempty"`      // it runs under kosa8-lab
	Landlock  int       `json:"landlock,omitempty"` // the version of Landlock that keeps it to its home
	Seccomp   bool      `json:"seccomp,omitempty"`  // its system calls are filtered
}

// CreateRequest describes a new sandbox.
type CreateRequest struct {
	Name string `json:"name,omitempty"` // by default one is generated
	types.Config
	TTLMillis Millis       `json:"ttl_ms,omitempty"` // remove the sandbox after this long
	Targets   []CopyTarget `json:"copy,omitempty"`   // streams only
}

// CopyTarget is where one tar archive of the input goes.
type CopyTarget struct {
	Guest  string `json:"guest,omitempty"`  // default /workspace
	Origin string `json:"origin,omitempty"` // the client's folder that it was made from: absolute, and without links
}

// CompareRequest asks how files differ.
type CompareRequest struct {
	types.CompareOptions
	SendPatch bool `json:"patch,omitempty"` // streams only: the output is a patch for git apply
}

// OriginRequest names a folder of the client's.
type OriginRequest struct {
	Folder string `json:"folder,omitempty"` // whose applies are counted; default the one that was copied
}

// SurveyRequest describes the client's folder.
type SurveyRequest struct {
	Fingerprint string `json:"fingerprint,omitempty"` // no files are listed if the last sync had the same
}

// Applied is the second input of a handover whose files the client has written. Otherwise that input is empty.
const Applied = "applied"

// NameRequest gives a new name.
type NameRequest struct {
	Name string `json:"name"`
}

// TTLRequest sets a deadline.
type TTLRequest struct {
	TTLMillis Millis `json:"ttl_ms"` // from now; 0 is never
}

// ForkRequest configures a fork.
type ForkRequest struct {
	types.ForkOptions
	TTLMillis Millis `json:"ttl_ms,omitempty"` // by default the children get the parent's deadline
}

// ExecRequest is a command to run.
type ExecRequest struct {
	types.Command
	TimeoutMillis Millis `json:"timeout_ms,omitempty"` // kill the process tree after this long
	HasStdin      bool   `json:"stdin,omitempty"`      // streams only: the input is the command's stdin
}

// ExecResult says how a command ended. Only a plain call has its output here.
type ExecResult struct {
	types.Exit
	Stdout    *string `json:"stdout,omitempty"` // the last 1 MiB, as text
	Stderr    *string `json:"stderr,omitempty"`
	Truncated *bool   `json:"truncated,omitempty"`
}

// LogsRequest names a detached container.
type LogsRequest struct {
	ID     string `json:"id"`
	Follow bool   `json:"follow,omitempty"` // go on until the container ends
}

// KillRequest signals a container.
type KillRequest struct {
	ID     string `json:"id"`
	Signal int    `json:"signal,omitempty"` // in Linux's numbering; default SIGKILL
}

// PathRequest names a file or folder in the guest.
type PathRequest struct {
	Path string `json:"path"` // a relative one is under /workspace
}

// WriteRequest names a file to write in the guest.
type WriteRequest struct {
	PathRequest
	Mode fs.FileMode `json:"mode,omitempty"` // by default the old mode, or else 0644
}

// RewindRequest names a checkpoint.
type RewindRequest struct {
	To string `json:"to,omitempty"` // an id or label; default the latest
}

// RestoreRequest describes a sandbox to make from a snapshot.
type RestoreRequest struct {
	Name string `json:"name,omitempty"` // by default one is generated
	types.RestoreOptions
	TTLMillis Millis `json:"ttl_ms,omitempty"`
}

// RefRequest names an image.
type RefRequest struct {
	Ref string `json:"ref"`
}

// RegistryRequest names something in a registry.
type RegistryRequest struct {
	Ref      string                `json:"ref"`
	Registry types.RegistryOptions `json:"registry,omitzero"`
}

// ExploreRequest describes an exploration.
type ExploreRequest struct {
	Candidates []Candidate `json:"candidates"`
	types.ExploreOptions
	TimeoutMillis Millis `json:"timeout_ms,omitempty"`     // for each body and each scorer; default 2 minutes
	TTLMillis     Millis `json:"ttl_ms,omitempty"`         // of the branches that are kept
	ScoreCallback bool   `json:"score_callback,omitempty"` // streams only: the client scores each branch
	Logs          bool   `json:"logs,omitempty"`           // streams only: send each branch's whole output and patch
}

// CallsBack reports whether the client must stay for the whole exploration.
func (r ExploreRequest) CallsBack() bool {
	return r.Logs || r.ScoreCallback || slices.ContainsFunc(r.Candidates, func(c Candidate) bool { return c.Callback })
}

// BranchRequest names a branch of a job.
type BranchRequest struct {
	Branch string `json:"branch,omitempty"` // a name, label or index from 1
}

// SecretRequest gives a secret its value.
type SecretRequest struct {
	Value string   `json:"value"`
	Hosts []string `json:"hosts,omitempty"` // each HOST or HOST:PORT; by default those that it had
}

// Candidate is one approach to try: a command, or a callback.
type Candidate struct {
	types.Candidate
	TimeoutMillis Millis `json:"timeout_ms,omitempty"`
	Callback      bool   `json:"callback,omitempty"` // streams only: the client runs it
}

// The kinds of Callback.
const (
	RunCandidate = "candidate"
	RunScorer    = "score"
)

// Callback asks the client to run a function on a branch.
type Callback struct {
	ID      int            `json:"id"`
	Kind    string         `json:"kind"`  // candidate or score
	Index   int            `json:"index"` // the candidate's place, from 1
	Branch  string         `json:"branch"`
	Outcome *types.Outcome `json:"outcome,omitempty"` // with score
}

// Reply answers a Callback.
type Reply struct {
	ID    int             `json:"id"`
	Value json.RawMessage `json:"value,omitempty"` // of a candidate
	Score float64         `json:"score,omitempty"`
	Error string          `json:"error,omitempty"` // the function failed

	Traceback string `json:"traceback,omitempty"` // with error
	ExitCode  int    `json:"exit_code,omitempty"` // if a candidate returned a command's result
}

// Abandon withdraws a Callback.
type Abandon struct {
	ID int `json:"id"`
}

// Signal is sent to a command and its descendants.
type Signal struct {
	Signal int `json:"signal"` // in Linux's numbering
}

// LogHeader is the first line of a frame that holds part of a branch's log.
type LogHeader struct {
	Branch string `json:"branch"`
	Stream string `json:"stream"` // stdout, stderr or patch
	End    bool   `json:"end"`    // this is the log's last frame
}

// Concurrency converts the MaxConcurrency of package client, and so of the command line and MCP, into that of the API
// and package sandbox, where 0 is all. For a client 0 is 4, and a negative value such as AllAtOnce is all.
func Concurrency(forClient int) int { return max(cmp.Or(forClient, 4), 0) }

// AllAtOnce is the command line's default concurrency.
const AllAtOnce = -1
