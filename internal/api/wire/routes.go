package wire

import (
	"reflect"
	"strings"

	"github.com/kosa8-vmm/kosa8/internal/api/types"
)

// Mode says how a route can be called.
type Mode int

// The modes.
const (
	Plain  Mode = 1 << iota // JSON in and out
	Stream                  // frames, after an upgrade
	Either = Plain | Stream
)

// Route describes one operation.
type Route struct {
	ID, Method, Path, Summary string
	Mode                      Mode
	Request, Result           reflect.Type
}

// Call is a Route whose types the compiler checks on both sides.
type Call[Request, Result any] struct{ *Route }

// Routes lists every Call.
var Routes []*Route

func define[Request, Result any](id string, mode Mode, pattern, summary string) Call[Request, Result] {
	method, path, _ := strings.Cut(pattern, " ")
	route := &Route{id, method, path, summary, mode, reflect.TypeFor[Request](), reflect.TypeFor[Result]()}
	Routes = append(Routes, route)
	return Call[Request, Result]{route}
}

// SandboxPath starts the path of each route that acts on one sandbox.
const SandboxPath = "/v1/sandboxes/{name}"

// sandbox is define for a path under SandboxPath.
func sandbox[Request, Result any](id string, mode Mode, pattern, summary string) Call[Request, Result] {
	method, path, _ := strings.Cut(pattern, " ")
	return define[Request, Result](id, mode, method+" "+SandboxPath+path, summary)
}

// MetricsPath answers in Prometheus's text format, and so is not a Call.
const MetricsPath = "/metrics"

// The daemon.
var (
	GetStatus = define[None, Status]("getStatus", Plain, "GET /v1/status", "Describe the daemon")
	Check     = define[None, None]("check", Plain, "GET /v1/check",
		"Fail unless the daemon's host can run Linux guests")
	StopDaemon = define[None, None]("stopDaemon", Plain, "POST /v1/stop", "Save every sandbox, answer, and exit")
	Prune      = define[types.PruneOptions, types.PruneResult]("prune", Plain, "POST /v1/prune",
		"Remove what is unused")
)

// Sandboxes.
var (
	List = define[None, []types.Info]("listSandboxes", Plain, "GET /v1/sandboxes",
		"List the sandboxes, oldest first")
	Create = define[CreateRequest, types.Info]("createSandbox", Either, "POST /v1/sandboxes",
		"Create a sandbox; the input is one tar archive for each entry of copy")
	Get     = sandbox[None, types.Info]("getSandbox", Plain, "GET", "Describe a sandbox briefly")
	Inspect = sandbox[None, types.Details]("inspectSandbox", Plain, "GET /details", "Describe a sandbox in full")
	Remove  = sandbox[None, None]("removeSandbox", Plain, "DELETE", "Delete a sandbox with its disk and checkpoints")
	Pause   = sandbox[None, types.Info]("pauseSandbox", Plain, "POST /pause", "Stop a sandbox's CPUs")
	Resume  = sandbox[None, types.Info]("resumeSandbox", Plain, "POST /resume", "Undo a pause")
	Stop    = sandbox[None, types.Info]("stopSandbox", Plain, "POST /stop",
		"End a sandbox's processes and keep its disk")
	Start = sandbox[None, types.Info]("startSandbox", Plain, "POST /start",
		"Run a stopped or failed sandbox from its disk")
	Rename  = sandbox[NameRequest, types.Info]("renameSandbox", Plain, "POST /rename", "Change a sandbox's name")
	SetTTL  = sandbox[TTLRequest, types.Info]("setTTL", Plain, "POST /ttl", "Set when a sandbox is removed")
	Publish = sandbox[types.Port, types.Port]("publishPort", Plain, "POST /ports",
		"Open a loopback port on the daemon's host that leads into the guest")
	Fork    = sandbox[ForkRequest, types.ForkResult]("fork", Plain, "POST /fork", "Make running copies of a sandbox")
	Explore = sandbox[ExploreRequest, types.ExploreResult]("explore", Either, "POST /explore",
		"Try each candidate in a fork, and keep the best")
)

// Jobs. The name in a path is a job's id, or the start of it.
var (
	StartExplore = sandbox[ExploreRequest, types.Job]("startExplore", Either, "POST /jobs",
		"Start an explore that needs no caller, and answer once its branches are forked")
	Jobs = define[None, []types.Job]("listJobs", Plain, "GET /v1/jobs",
		"List the explores and detached commands without their results, oldest first")
	GetJob  = define[None, types.Job]("getJob", Plain, "GET /v1/jobs/{name}", "Describe a job as it is now")
	WaitJob = define[None, types.Job](
		"waitJob",
		Plain,
		"POST /v1/jobs/{name}/wait",
		"Describe a job once it has ended",
	)
	CancelJob = define[BranchRequest, types.Job]("cancelJob", Plain, "POST /v1/jobs/{name}/cancel",
		"Kill a job's commands, or one branch's, and answer once their outcomes and patches are kept")
	KeepBranch = define[BranchRequest, types.Job]("keepBranch", Plain, "POST /v1/jobs/{name}/keep",
		"Have a running explore keep a branch, whoever wins")
	RemoveJob = define[None, None]("removeJob", Plain, "DELETE /v1/jobs/{name}", "Delete a job that has ended")
	JobLogs   = define[types.JobLogOptions, None]("jobLogs", Stream, "POST /v1/jobs/{name}/logs",
		"Send the output of a detached command or a branch")
	JobPatch = define[BranchRequest, None]("jobPatch", Stream, "POST /v1/jobs/{name}/patch",
		"Send a branch's changes as a patch for git apply")
	Activity = define[None, []types.Activity]("getActivity", Plain, "GET /v1/activity",
		"List the sandboxes with their memory and CPU time")
)

// Secrets. No route returns a value.
var (
	Secrets   = define[None, []types.Secret]("listSecrets", Plain, "GET /v1/secrets", "List the secrets, by name")
	SetSecret = define[SecretRequest, types.Secret]("setSecret", Plain, "POST /v1/secrets/{name}",
		"Store a secret, or rotate it")
	RemoveSecret = define[None, None]("removeSecret", Plain, "DELETE /v1/secrets/{name}",
		"Withdraw a secret from every sandbox")
)

// Commands and files.
var (
	Exec = sandbox[ExecRequest, ExecResult]("exec", Either, "POST /exec",
		"Run a command, in a new container if image is given")
	Containers = sandbox[None, []types.Container]("listContainers", Plain, "GET /containers",
		"List a sandbox's containers")
	Logs      = sandbox[LogsRequest, None]("containerLogs", Stream, "POST /logs", "Send a detached container's output")
	Kill      = sandbox[KillRequest, None]("killContainer", Plain, "POST /kill", "Signal a container's main process")
	Stat      = sandbox[PathRequest, types.FileInfo]("statFile", Plain, "POST /stat", "Describe a file")
	ReadFile  = sandbox[PathRequest, None]("readFile", Stream, "POST /read", "Send a file's contents")
	WriteFile = sandbox[WriteRequest, None]("writeFile", Stream, "POST /write",
		"Replace a file with the input, making its parent folders")
	Upload = sandbox[PathRequest, None]("upload", Stream, "POST /upload",
		"Unpack the input, a tar archive, in the guest")
	Download = sandbox[PathRequest, None]("download", Stream, "POST /download",
		"Send a tar archive of a file or folder")
	Diff = sandbox[types.DiffOptions, []types.Change]("diff", Plain, "POST /diff",
		"List the changes to the copied folder")
	Patch = sandbox[types.DiffOptions, None]("patch", Stream, "POST /patch",
		"Send those changes as a patch for git apply")
	Changes = sandbox[types.DiffOptions, None]("exportChanges", Stream, "POST /changes",
		"Send those changes in the form that Go's sandbox.ApplyChanges reads")
	Compare = sandbox[CompareRequest, types.Comparison]("compare", Either, "POST /compare",
		"Count the lines of those changes, or of the differences from another sandbox, and give their digest")
)

// The daemon's half of apply and sync. The client's half reads and writes its own folder.
var (
	Origin = sandbox[OriginRequest, types.Origin]("getOrigin", Plain, "POST /origin",
		"Say where the copied folder came from")
	Handover = sandbox[types.HandoverRequest, None](
		"handOver",
		Stream,
		"POST /handover",
		"Send files with what a folder last had of them; the inputs are the wanted files, and if they were applied",
	)
	Survey = sandbox[SurveyRequest, None]("survey", Stream, "POST /survey",
		"Send the list of files that the sandbox has from the client's folder")
	Update = sandbox[types.UpdateRequest, None]("update", Stream, "POST /update",
		"Write the input, the client's changes, to the copied folder: all of them or none")
)

// Checkpoints, snapshots and images.
var (
	Checkpoints = sandbox[None, []types.Checkpoint]("listCheckpoints", Plain, "GET /checkpoints",
		"List a sandbox's checkpoints, oldest first")
	Checkpoint = sandbox[types.CheckpointOptions, types.Checkpoint]("checkpoint", Plain, "POST /checkpoints",
		"Record a sandbox as it is now")
	Rewind = sandbox[RewindRequest, types.Checkpoint]("rewind", Plain, "POST /rewind",
		"Put a sandbox back to a checkpoint")
	Snapshot = sandbox[NameRequest, types.Snapshot]("createSnapshot", Plain, "POST /snapshot",
		"Store a sandbox as a snapshot")
	Snapshots = define[None, []types.Snapshot]("listSnapshots", Plain, "GET /v1/snapshots",
		"List the snapshots, oldest first")
	RemoveSnapshot = define[None, None]("removeSnapshot", Plain, "DELETE /v1/snapshots/{name}", "Delete a snapshot")
	Restore        = define[RestoreRequest, types.Info]("restoreSnapshot", Plain, "POST /v1/snapshots/{name}/restore",
		"Make a running sandbox from a snapshot")
	ExportSnapshot = define[None, None]("exportSnapshot", Stream, "POST /v1/snapshots/{name}/export",
		"Send a snapshot as one file")
	ImportSnapshot = define[None, types.Snapshot]("importSnapshot", Stream, "POST /v1/snapshots/{name}/import",
		"Store the input, an exported snapshot")
	PushSnapshot = define[RegistryRequest, None]("pushSnapshot", Either, "POST /v1/snapshots/{name}/push",
		"Upload a snapshot to a registry")
	PullSnapshot = define[RegistryRequest, types.Snapshot]("pullSnapshot", Either, "POST /v1/snapshots/{name}/pull",
		"Download a snapshot from a registry")
	Images    = define[None, []types.Image]("listImages", Plain, "GET /v1/images", "List the stored images")
	PullImage = define[RegistryRequest, types.Image]("pullImage", Either, "POST /v1/images/pull",
		"Download and convert an image")
	ImportImage = define[RefRequest, types.Image]("importImage", Stream, "POST /v1/images/import",
		"Convert the input, an image from the client's files")
	BuildImage = define[types.BuildOptions, types.Image]("buildImage", Stream, "POST /v1/images/build",
		"Build a Dockerfile; the input is a tar archive of its context, and the output is the builder's")
	RemoveImage = define[RefRequest, None]("removeImage", Plain, "POST /v1/images/remove",
		"Drop an image's name, and the image with its last name")
)
