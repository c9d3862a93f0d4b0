// Package types declares what packages sandbox and client have in common, and both give its types their public names.
// It is a leaf, so that a client links no hypervisor. Its JSON is the daemon's API. It holds no locks.
package types

import (
	"context"
	"io"
	"io/fs"
	"net"
	"time"
)

// A Sandbox is a Linux machine with a main container. After Remove, every call fails with not_found.
//
// Package sandbox implements it. It is declared here because an Outcome refers to it, and sandbox.Outcome and
// client.Outcome are one type.
type Sandbox struct{ sandboxMethods }

type sandboxMethods = SandboxMethods

// NewSandbox returns the handle of an implementation.
func NewSandbox(methods SandboxMethods) *Sandbox { return &Sandbox{methods} }

// Implementation undoes NewSandbox.
func Implementation(s *Sandbox) SandboxMethods { return s.sandboxMethods }

// SandboxMethods are the methods of a Sandbox.
type SandboxMethods interface {
	// Name returns the sandbox's name.
	Name() string
	// Info describes the sandbox. It never waits.
	Info() Info
	// Inspect describes the sandbox in full. It asks nothing of the guest.
	Inspect(ctx context.Context) (Details, error)

	// Exec runs a command to its end. A command that fails is not an error: see Exit. Ending ctx kills its process
	// tree. If the sandbox is forked meanwhile, the command also goes on in each child, where its output is dropped.
	Exec(ctx context.Context, command Command) (Exit, error)
	// Spawn starts a command, which ctx governs to its end. Wait must be called, since it copies the output.
	Spawn(ctx context.Context, command Command) (*Process, error)
	// Containers lists the sandbox's containers, oldest first. The first is the main one, whose id is "main".
	Containers(ctx context.Context) ([]Container, error)
	// Logs writes the last few MiB of a detached container's output. With follow, it goes on until the container ends.
	Logs(ctx context.Context, id string, follow bool, stdout, stderr io.Writer) error
	// Kill sends a signal, in Linux's numbering, to the main process of a container other than the main one.
	// Signal 0 means SIGKILL, with which Kill returns once the container has exited.
	Kill(ctx context.Context, id string, signal int) error

	// ReadFile copies a regular file to w. As in all calls on files, the path is as the main container sees it, and a
	// relative one is under /workspace. The guest decides how much it sends, so w should have a limit.
	ReadFile(ctx context.Context, path string, w io.Writer) error
	// WriteFile replaces a file in one step, and makes its parent folders. Mode 0 keeps the old mode, or else is 0644.
	WriteFile(ctx context.Context, path string, r io.Reader, mode fs.FileMode) error
	// Stat describes a file, following links.
	Stat(ctx context.Context, path string) (info FileInfo, err error)
	// Upload unpacks a tar archive at a path in the guest, by the rules of CopyIn.
	Upload(ctx context.Context, path string, tar io.Reader) error
	// Download writes a tar archive of a file or folder. It comes from the guest, so unpack it with distrust.
	Download(ctx context.Context, path string, tar io.Writer) error
	// CopyIn copies a file or folder to the guest with its modes, links and times. As with docker cp, a source that
	// ends in "/." stands for its contents, and a destination that is a folder receives the source inside it.
	CopyIn(ctx context.Context, hostPath, guestPath string) error
	// CopyOut is the reverse of CopyIn. It writes nothing outside hostPath, and returns the names of what it left
	// out: special files, and .git folders, whose hooks the host would run.
	CopyOut(ctx context.Context, guestPath, hostPath string) (skipped []string, err error)

	// Diff lists what has changed in the first folder that Create copied in, or else in /workspace, since the copy or
	// the last Sync.
	Diff(ctx context.Context, options DiffOptions) ([]Change, error)
	// Patch writes Diff's changes as a patch that git apply takes.
	Patch(ctx context.Context, options DiffOptions, w io.Writer) error
	// Compare is Diff and Patch from one reading, with counts of lines and a digest. It can also take part of the
	// changes, or compare two sandboxes.
	Compare(ctx context.Context, options CompareOptions) (Comparison, error)
	// Apply writes Diff's changes to a folder on the host, and returns those that it made. It remembers them, so that
	// a later Apply brings the next change or an undo. If any of those files has also changed on the host, it fails
	// with conflict, names them, and writes nothing.
	Apply(ctx context.Context, dir string, options ApplyOptions) ([]Change, error)
	// ApplyWith is Apply with all its options, and with its warnings.
	ApplyWith(ctx context.Context, dir string, request ApplyRequest) (ApplyResult, error)
	// Sync brings a host folder's changes and new commits into the sandbox; an empty dir is the folder that was copied.
	// If a file has changed on both sides, it fails with conflict, names them, and writes nothing.
	Sync(ctx context.Context, dir string, options SyncOptions) (SyncResult, error)
	// ExportChanges writes Diff's changes for a folder that another process must write. Nothing is remembered.
	ExportChanges(ctx context.Context, options DiffOptions, w io.Writer) error

	// Publish opens a port on the host's loopback address that leads into the guest, and returns it with the host
	// port filled in. If the port is published already, it returns that. Each later fork gets a host port of its own.
	Publish(ctx context.Context, port Port) (published Port, err error)
	// Dial connects to a TCP port on the guest's localhost, without opening one on the host.
	Dial(ctx context.Context, port int) (conn net.Conn, err error)

	// Fork makes running copies of a running or paused sandbox, all from the same instant: memory, processes and
	// disk. It makes all of them or none, and the parent carries on either way.
	Fork(ctx context.Context, options ForkOptions) (*ForkResult, error)
	// Explore forks one branch per candidate, all from the same instant, runs each candidate once, and keeps the
	// branch with the highest score above 0; among equals, the one whose body took least time. A candidate or scorer
	// that fails spoils only its own branch, and having no winner is not an error.
	//
	// If Explore fails, or ctx ends, every branch is gone when it returns. If the process ends, the next Open
	// removes them.
	Explore(ctx context.Context, candidates []Candidate, options ExploreOptions) (*ExploreResult, error)
	// StartExplore is Explore as a job that needs no caller, and returns once the branches are forked. The job goes on
	// after Close and the next Open. It takes no function: no Func, Score, Events or Log.
	StartExplore(ctx context.Context, candidates []Candidate, options ExploreOptions) (Job, error)
	// Checkpoint records the sandbox as it is now, for the cost of a fork, and writes that to disk in the background.
	// A sandbox keeps its last 10 checkpoints.
	Checkpoint(ctx context.Context, options CheckpointOptions) (Checkpoint, error)
	// Checkpoints lists the sandbox's checkpoints, oldest first.
	Checkpoints() ([]Checkpoint, error)
	// Rewind puts a sandbox in any state back to a checkpoint, and leaves it running. The checkpoint is given by id or
	// label (the newest that has it), and is the latest if to is empty. The sandbox keeps its name, its ports and all
	// its checkpoints. If Rewind fails, the sandbox is as it was.
	Rewind(ctx context.Context, to string) (target Checkpoint, err error)
	// Snapshot stores a running or paused sandbox under a name, and returns once that is durable. The sandbox is held
	// only for as long as a fork takes.
	Snapshot(ctx context.Context, name string) (Snapshot, error)

	// Pause stops a sandbox's CPUs and keeps its memory. A paused sandbox can still be forked and checkpointed.
	Pause(ctx context.Context) error
	// Resume undoes Pause, and sets the guest's clock right.
	Resume(ctx context.Context) error
	// Stop ends a sandbox's processes, with SIGTERM and after 10 seconds SIGKILL, and frees its memory and host ports.
	// Its disk and checkpoints stay.
	Stop(ctx context.Context) error
	// Start runs a stopped or failed sandbox again from its disk. Containers that were running start afresh.
	Start(ctx context.Context) error
	// Rename changes a sandbox's name, and with it the guest's host name and identity file.
	Rename(ctx context.Context, name string) error
	// SetTTL has the sandbox removed after ttl from now, or never if ttl is 0.
	SetTTL(ctx context.Context, ttl time.Duration) error
	// Remove deletes a sandbox in any state, with its disk and checkpoints, and cuts short its calls in flight.
	// Its forks are not affected. Its name and ports are free on return, and its memory and disk soon after.
	Remove(ctx context.Context) error
}

// State is where a sandbox is in its life.
type State string

// The states.
const (
	Running State = "running"
	Paused  State = "paused"  // in memory, but using no CPU
	Stopped State = "stopped" // only its disk and checkpoints remain
	Failed  State = "failed"  // as Stopped, after a crash
)

// Info describes a sandbox briefly.
type Info struct {
	ID         string    `json:"id"`
	Name       string    `json:"name"`
	State      State     `json:"state"`
	Reason     string    `json:"reason,omitempty"`   // why it failed, or stopped unasked
	Parent     string    `json:"parent"`             // the name of the sandbox it was forked from, while that exists
	Ancestor   string    `json:"ancestor,omitempty"` // the nearest that exists, once the parent is gone
	Label      string    `json:"label,omitempty"`    // of the candidate that it was forked for
	Job        string    `json:"job,omitempty"`      // the explore that forked it
	Image      string    `json:"image"`
	IP         string    `json:"ip"`
	CPUs       int       `json:"cpus"`
	Memory     int64     `json:"memory_bytes"`
	Disk       int64     `json:"disk_bytes"`
	Generation int       `json:"generation"` // how many forks, rewinds and restores lie behind it
	Created    time.Time `json:"created"`
	Expires    time.Time `json:"expires,omitzero"`
	Ports      []Port    `json:"ports"`

	CPUBaseline string `json:"cpu_baseline,omitempty"`
}

// Details describe a sandbox in full.
type Details struct {
	Info
	Env         []string     `json:"env"`
	Egress      string       `json:"egress"`
	EgressAllow []string     `json:"egress_allow"`
	HostPorts   []int        `json:"host_ports"`
	Refusals    []Refusal    `json:"refusals"` // newest last
	Usage       Usage        `json:"usage"`
	Checkpoints []Checkpoint `json:"checkpoints"`
	Console     string       `json:"console"` // the end of the guest kernel's output

	CopiedFrom string   `json:"copied_from,omitempty"` // the host folder that Sync reads by default
	Exclude    []string `json:"exclude,omitempty"`     // what Sync leaves out
	Secrets    []string `json:"secrets,omitempty"`     // the names of those that it was granted
}

// Usage is the host memory that a sandbox's RAM takes.
type Usage struct {
	Shared     int64 `json:"shared_bytes"` // with forks, checkpoints or a template
	Private    int64 `json:"private_bytes"`
	PageTables int64 `json:"page_table_bytes"`
}

// Refusal is traffic that the egress rules stopped.
type Refusal struct {
	Protocol string    `json:"protocol"` // tcp, udp or dns
	Target   string    `json:"target"`
	Name     string    `json:"name,omitempty"` // the name that led to Target, if known
	Reason   string    `json:"reason"`
	Count    int       `json:"count"`
	Last     time.Time `json:"last"`
}

// ForkOptions configure Fork. The zero value makes one child.
type ForkOptions struct {
	Count  int           `json:"count,omitempty"`  // at most 256
	Prefix string        `json:"prefix,omitempty"` // names the children Prefix1, Prefix2...; default PARENT-fork-N
	TTL    time.Duration `json:"-"`                // 0 gives the children the parent's deadline, if it has one
}

// ForkResult describes a fork.
type ForkResult struct {
	Parent     string  `json:"parent"`
	PauseMS    float64 `json:"pause_ms"`    // how long the parent's workloads were held
	DurationMS float64 `json:"duration_ms"` // until every child took commands
	Sandboxes  []Child `json:"sandboxes"`
	Warning    string  `json:"warning,omitempty"`
}

// Child is a sandbox that a fork made.
type Child struct {
	Name    string   `json:"name"`
	IP      string   `json:"ip"`
	Ports   []Port   `json:"ports"`
	Sandbox *Sandbox `json:"-"`
}
