package agentproto

import (
	"io/fs"
	"time"
)

// Header opens a request.
type Header struct {
	Op Op
	// Session is that of the Wake which must come before this request, or zero for none. It lets the host send a wake
	// and a command together, and lets a fork tell its own requests from those that were sent to its parent.
	Session uint64
	// Body is the Op's encoded message.
	Body string
}

func (m *Header) fields(c *codec) {
	number(c, 1, &m.Op)
	number(c, 2, &m.Session)
	c.text(3, &m.Body)
}

// Error is why a request failed. Code is a fault.Code.
type Error struct{ Code, Message string }

func (m *Error) fields(c *codec) {
	c.text(1, &m.Code)
	c.text(2, &m.Message)
}

// Hello describes the agent.
type Hello struct {
	Protocol int
	Kernel   string // the kernel's release
}

func (m *Hello) fields(c *codec) {
	number(c, 1, &m.Protocol)
	c.text(2, &m.Kernel)
}

// Identity is what workloads read from /run/kosa8/identity, as the lines "name=NAME" and "generation=N".
type Identity struct {
	Name       string
	Generation uint64
	Hostname   string // empty keeps the present one
}

func (m *Identity) fields(c *codec) {
	c.text(1, &m.Name)
	number(c, 2, &m.Generation)
	c.text(3, &m.Hostname)
}

// Clock is the wall time.
type Clock struct{ UnixNano int64 }

func (m *Clock) fields(c *codec) { number(c, 1, &m.UnixNano) }

// Wake makes a copy distinct and lets its workloads run. Its Header names the new session.
type Wake struct {
	Identity     Identity
	Clock        Clock
	Entropy      string
	TrackChanges bool
	KeepTracking bool // the machine was only saved, so the record of its changes goes on
}

func (m *Wake) fields(c *codec) {
	c.message(1, &m.Identity)
	c.message(2, &m.Clock)
	c.text(3, &m.Entropy)
	c.flag(4, &m.TrackChanges)
	c.flag(5, &m.KeepTracking)
}

// SyncAbove asks for a sync if the guest has more than Pending bytes to write.
type SyncAbove struct{ Pending int64 }

func (m *SyncAbove) fields(c *codec) { number(c, 1, &m.Pending) }

// Shutdown gives workloads Grace between their stop signal and SIGKILL.
type Shutdown struct{ Grace time.Duration }

func (m *Shutdown) fields(c *codec) { number(c, 1, &m.Grace) }

// Container says how to start a container. All containers share Workspace and the guest's network.
type Container struct {
	ID    string // 1 to 64 letters, digits, '_', '.' and '-'
	Image string // only for showing
	Slot  int    // where the image is; see SlotOffset

	// Env, User and Dir are the defaults for Args and for every command. Dir is made if missing; "" is Workspace.
	Env       []string
	User, Dir string

	// Args is the container's main process: its output goes to the log, and the container ends with it. Without Args
	// the container is only a place for commands.
	Args []string
	// StopSignal is what a shutdown sends, spelt as in an image's configuration.
	StopSignal string
	// WorkspaceAlias is a second path at which the container has Workspace.
	WorkspaceAlias string
}

func (m *Container) fields(c *codec) {
	c.text(1, &m.ID)
	c.text(2, &m.Image)
	number(c, 3, &m.Slot)
	c.texts(4, &m.Env)
	c.text(5, &m.User)
	c.text(6, &m.Dir)
	c.texts(7, &m.Args)
	c.text(8, &m.StopSignal)
	c.text(9, &m.WorkspaceAlias)
}

// ContainerState is a container and what became of it. The agent also keeps these on its disk.
type ContainerState struct {
	Container
	Running  bool
	ExitCode int
	Created  Clock
}

func (m *ContainerState) fields(c *codec) {
	c.message(1, &m.Container)
	c.flag(2, &m.Running)
	number(c, 3, &m.ExitCode)
	c.message(4, &m.Created)
}

// ContainerList holds every container, oldest first.
type ContainerList struct{ Containers []ContainerState }

func (m *ContainerList) fields(c *codec) { list(c, 1, &m.Containers) }

// Kill carries a signal, in Linux's numbering.
type Kill struct {
	Container string
	Signal    int
}

func (m *Kill) fields(c *codec) {
	c.text(1, &m.Container)
	number(c, 2, &m.Signal)
}

// Logs asks for a container's output.
type Logs struct {
	Container string
	Follow    bool
}

func (m *Logs) fields(c *codec) {
	c.text(1, &m.Container)
	c.flag(2, &m.Follow)
}

// Window is the size of a terminal.
type Window struct{ Rows, Columns uint16 }

func (m *Window) fields(c *codec) {
	number(c, 1, &m.Rows)
	number(c, 2, &m.Columns)
}

// Command says what to run.
type Command struct {
	Container               string
	Args, Env               []string
	User, Dir               string
	Timeout                 time.Duration
	Stdin, Terminal, Detach bool
	Window                  Window
	// Task is an id under which OpAttach finds the command. With Detach, a Started frame then takes the place of the
	// early answer, and the output follows.
	Task uint64
	// Main makes the command PID 1 of a container that was started without Args. An old agent runs it as any other.
	Main bool
}

func (m *Command) fields(c *codec) {
	c.text(1, &m.Container)
	c.texts(2, &m.Args)
	c.texts(3, &m.Env)
	c.text(4, &m.User)
	c.text(5, &m.Dir)
	number(c, 6, &m.Timeout)
	c.flag(7, &m.Stdin)
	c.flag(8, &m.Terminal)
	c.flag(9, &m.Detach)
	c.message(10, &m.Window)
	number(c, 11, &m.Task)
	c.flag(12, &m.Main)
}

// Position counts the bytes of a task's output.
type Position struct{ Stdout, Stderr int64 }

func (m *Position) fields(c *codec) {
	number(c, 1, &m.Stdout)
	number(c, 2, &m.Stderr)
}

// Attach asks for a task's output from a position on, and for its exit.
type Attach struct {
	Task     uint64
	Position Position
}

func (m *Attach) fields(c *codec) {
	number(c, 1, &m.Task)
	c.message(2, &m.Position)
}

// Start says where the output that follows begins.
type Start struct {
	Position  Position
	Restarted bool // as in Exit
}

func (m *Start) fields(c *codec) {
	c.message(1, &m.Position)
	c.flag(2, &m.Restarted)
}

// Trust has certificates in PEM: the gateway's authority, and those to go with it in a bundle.
type Trust struct{ Authority, Others string }

func (m *Trust) fields(c *codec) {
	c.text(1, &m.Authority)
	c.text(2, &m.Others)
}

// Exit is how a command ended.
type Exit struct {
	// ExitCode is as a shell gives it: 128 plus the signal that killed the command, 127 if it was not found, 126 if it
	// could not run. It is 124 after a timeout.
	ExitCode int
	TimedOut bool
	// StartError says why the command did not start. It is also written to Stderr.
	StartError string
	// Duration is measured in the guest.
	Duration time.Duration
	// Restarted says that the main container had ended, and that no command has yet been told of its restart.
	Restarted bool
	// During is what else happened while the command ran. Kills are counted only if it failed.
	During Health
}

func (m *Exit) fields(c *codec) {
	number(c, 1, &m.ExitCode)
	c.flag(2, &m.TimedOut)
	c.text(3, &m.StartError)
	number(c, 4, &m.Duration)
	c.flag(5, &m.Restarted)
	c.message(6, &m.During)
}

// Health is the harm that workloads came to. For OpHealth, that is since a Wake with TrackChanges.
type Health struct {
	ContainerEnded bool // the main one, or the one that was named
	MemoryKills    int
}

func (m *Health) fields(c *codec) {
	c.flag(1, &m.ContainerEnded)
	number(c, 2, &m.MemoryKills)
}

// Target is a container, or a path as that container sees it.
type Target struct{ Container, Path string }

func (m *Target) fields(c *codec) {
	c.text(1, &m.Container)
	c.text(2, &m.Path)
}

// WriteFile replaces a file. A zero Mode keeps the present one.
type WriteFile struct {
	Target
	Mode fs.FileMode
}

func (m *WriteFile) fields(c *codec) {
	c.message(1, &m.Target)
	number(c, 2, &m.Mode)
}

// FileInfo describes a file.
type FileInfo struct {
	Mode     fs.FileMode
	Size     int64
	Modified Clock
}

func (m *FileInfo) fields(c *codec) {
	number(c, 1, &m.Mode)
	number(c, 2, &m.Size)
	c.message(3, &m.Modified)
}

// CopyIn unpacks an archive.
type CopyIn struct {
	Target
	Parents, Baseline bool
}

func (m *CopyIn) fields(c *codec) {
	c.message(1, &m.Target)
	c.flag(2, &m.Parents)
	c.flag(3, &m.Baseline)
}

// Dial names a TCP port of the guest.
type Dial struct{ Port uint16 }

func (m *Dial) fields(c *codec) { number(c, 1, &m.Port) }

// ListChanges asks for at most Limit of the files that changed since the last Wake.
type ListChanges struct {
	Container string
	Limit     int
}

func (m *ListChanges) fields(c *codec) {
	c.text(1, &m.Container)
	number(c, 2, &m.Limit)
}

// The kinds of Change.
const (
	Added    = "added"
	Modified = "modified"
	Deleted  = "deleted"
)

// Change is a file, other than a folder, that changed.
type Change struct {
	Path    string // relative if under Workspace, and otherwise absolute
	Kind    string // "added", "modified" or "deleted"
	Ignored bool   // by git
}

func (m *Change) fields(c *codec) {
	c.text(1, &m.Path)
	c.text(2, &m.Kind)
	c.flag(3, &m.Ignored)
}

// ChangeList answers ListChanges.
type ChangeList struct {
	Changes   []Change
	Truncated bool
}

func (m *ChangeList) fields(c *codec) {
	list(c, 1, &m.Changes)
	c.flag(2, &m.Truncated)
}

// Diff asks how the copied folder differs from its baseline.
type Diff struct {
	All      bool // include what git ignores
	Contents bool // include the old and new bytes, which a patch needs
	Scope    int  // a workspace.Scope, for OpDiffWanted
}

func (m *Diff) fields(c *codec) {
	c.flag(1, &m.All)
	c.flag(2, &m.Contents)
	number(c, 3, &m.Scope)
}

// Survey asks what the baseline has from the host, unless the last sync had this fingerprint.
type Survey struct{ Fingerprint string }

func (m *Survey) fields(c *codec) { c.text(1, &m.Fingerprint) }

// Update brings the host's changes into the copied folder and its baseline.
type Update struct{ Edition uint64 }

func (m *Update) fields(c *codec) { number(c, 1, &m.Edition) }
