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

// MetricsPath answers in Prometheus's text format, and so is not a Call.
const MetricsPath = "/metrics"

// The daemon.
var (
	GetStatus  = define[None, Status]("getStatus", Plain, "GET /v1/status", "Describe the daemon")
	Check      = define[None, None]("check", Plain, "GET /v1/check", "Fail unless the daemon's host can run Linux guests")
	StopDaemon = define[None, None]("stopDaemon", Plain, "POST /v1/stop", "Save every sandbox, answer, and exit")
	Prune      = define[types.PruneOptions, types.PruneResult]("prune", Plain, "POST /v1/prune", "Remove what is unused")
)

// Sandboxes.
var (
	List    = define[None, []types.Info]("listSandboxes", Plain, "GET /v1/sandboxes", "List the sandboxes, oldest first")
	Create  = define[CreateRequest, types.Info]("createSandbox", Either, "POST /v1/sandboxes", "Create a sandbox; the input is one tar archive for each entry of copy")
	Get     = define[None, types.Info]("getSandbox", Plain, "GET /v1/sandboxes/{name}", "Describe a sandbox briefly")
	Inspect = define[None, types.Details]("inspectSandbox", Plain, "GET /v1/sandboxes/{name}/details", "Describe a sandbox in full")
	Remove  = define[None, None]("removeSandbox", Plain, "DELETE /v1/sandboxes/{name}", "Delete a sandbox with its disk and checkpoints")
	Pause   = define[None, types.Info]("pauseSandbox", Plain, "POST /v1/sandboxes/{name}/pause", "Stop a sandbox's CPUs")
	Resume  = define[None, types.Info]("resumeSandbox", Plain, "POST /v1/sandboxes/{name}/resume", "Undo a pause")
	Stop    = define[None, types.Info]("stopSandbox", Plain, "POST /v1/sandboxes/{name}/stop", "End a sandbox's processes and keep its disk")
	Start   = define[None, types.Info]("startSandbox", Plain, "POST /v1/sandboxes/{name}/start", "Run a stopped or failed sandbox from its disk")
	Rename  = define[NameRequest, types.Info]("renameSandbox", Plain, "POST /v1/sandboxes/{name}/rename", "Change a sandbox's name")
	SetTTL  = define[TTLRequest, types.Info]("setTTL", Plain, "POST /v1/sandboxes/{name}/ttl", "Set when a sandbox is removed")
	Publish = define[types.Port, types.Port]("publishPort", Plain, "POST /v1/sandboxes/{name}/ports", "Open a loopback port on the daemon's host that leads into the guest")
	Fork    = define[ForkRequest, types.ForkResult]("fork", Plain, "POST /v1/sandboxes/{name}/fork", "Make running copies of a sandbox")
	Explore = define[ExploreRequest, types.ExploreResult]("explore", Either, "POST /v1/sandboxes/{name}/explore", "Try each candidate in a fork, and keep the best")
)

// Commands and files.
var (
	Exec       = define[ExecRequest, ExecResult]("exec", Either, "POST /v1/sandboxes/{name}/exec", "Run a command, in a new container if image is given")
	Containers = define[None, []types.Container]("listContainers", Plain, "GET /v1/sandboxes/{name}/containers", "List a sandbox's containers")
	Logs       = define[LogsRequest, None]("containerLogs", Stream, "POST /v1/sandboxes/{name}/logs", "Send a detached container's output")
	Kill       = define[KillRequest, None]("killContainer", Plain, "POST /v1/sandboxes/{name}/kill", "Signal a container's processes")
	Stat       = define[PathRequest, types.FileInfo]("statFile", Plain, "POST /v1/sandboxes/{name}/stat", "Describe a file")
	ReadFile   = define[PathRequest, None]("readFile", Stream, "POST /v1/sandboxes/{name}/read", "Send a file's contents")
	WriteFile  = define[WriteRequest, None]("writeFile", Stream, "POST /v1/sandboxes/{name}/write", "Replace a file with the input, making its parent folders")
	Upload     = define[PathRequest, None]("upload", Stream, "POST /v1/sandboxes/{name}/upload", "Unpack the input, a tar archive, in the guest")
	Download   = define[PathRequest, None]("download", Stream, "POST /v1/sandboxes/{name}/download", "Send a tar archive of a file or folder")
	Diff       = define[types.DiffOptions, []types.Change]("diff", Plain, "POST /v1/sandboxes/{name}/diff", "List the changes to the copied folder")
	Patch      = define[types.DiffOptions, None]("patch", Stream, "POST /v1/sandboxes/{name}/patch", "Send those changes as a patch for git apply")
	Changes    = define[types.DiffOptions, None]("exportChanges", Stream, "POST /v1/sandboxes/{name}/changes", "Send those changes in the form that kosa8 apply reads")
)

// Checkpoints, snapshots and images.
var (
	Checkpoints    = define[None, []types.Checkpoint]("listCheckpoints", Plain, "GET /v1/sandboxes/{name}/checkpoints", "List a sandbox's checkpoints, oldest first")
	Checkpoint     = define[types.CheckpointOptions, types.Checkpoint]("checkpoint", Plain, "POST /v1/sandboxes/{name}/checkpoints", "Record a sandbox as it is now")
	Rewind         = define[RewindRequest, types.Checkpoint]("rewind", Plain, "POST /v1/sandboxes/{name}/rewind", "Put a sandbox back to a checkpoint")
	Snapshot       = define[NameRequest, types.Snapshot]("createSnapshot", Plain, "POST /v1/sandboxes/{name}/snapshot", "Store a sandbox as a snapshot")
	Snapshots      = define[None, []types.Snapshot]("listSnapshots", Plain, "GET /v1/snapshots", "List the snapshots, oldest first")
	RemoveSnapshot = define[None, None]("removeSnapshot", Plain, "DELETE /v1/snapshots/{name}", "Delete a snapshot")
	Restore        = define[RestoreRequest, types.Info]("restoreSnapshot", Plain, "POST /v1/snapshots/{name}/restore", "Make a running sandbox from a snapshot")
	ExportSnapshot = define[None, None]("exportSnapshot", Stream, "POST /v1/snapshots/{name}/export", "Send a snapshot as one file")
	ImportSnapshot = define[None, types.Snapshot]("importSnapshot", Stream, "POST /v1/snapshots/{name}/import", "Store the input, an exported snapshot")
	PushSnapshot   = define[RegistryRequest, None]("pushSnapshot", Either, "POST /v1/snapshots/{name}/push", "Upload a snapshot to a registry")
	PullSnapshot   = define[RegistryRequest, types.Snapshot]("pullSnapshot", Either, "POST /v1/snapshots/{name}/pull", "Download a snapshot from a registry")
	Images         = define[None, []types.Image]("listImages", Plain, "GET /v1/images", "List the stored images")
	PullImage      = define[RegistryRequest, types.Image]("pullImage", Either, "POST /v1/images/pull", "Download and convert an image")
	ImportImage    = define[RefRequest, types.Image]("importImage", Stream, "POST /v1/images/import", "Convert the input, an image from the client's files")
	RemoveImage    = define[RefRequest, None]("removeImage", Plain, "POST /v1/images/remove", "Drop an image's name, and the image with its last name")
)
