package sandbox

import "github.com/kosa8-vmm/kosa8/internal/api/types"

// A Sandbox is a Linux machine with a main container. After Remove, every call fails with not_found. Its methods:
//
//	Describe    Name, Info, Inspect
//	Commands    Exec, Spawn, Containers, Logs, Kill
//	Files       ReadFile, WriteFile, Stat, Upload, Download, CopyIn, CopyOut
//	Changes     Diff, Patch, Apply, ExportChanges
//	Network     Publish, Dial
//	Copies      Fork, Explore, StartExplore, Checkpoint, Checkpoints, Rewind, Snapshot
//	Lifecycle   Pause, Resume, Stop, Start, Rename, SetTTL, Remove
//
// [types.SandboxMethods] describes each:
//
//	go doc github.com/kosa8-vmm/kosa8/internal/api/types.SandboxMethods
type Sandbox = types.Sandbox

// A Process is a command that has been started. [types.ProcessMethods] describes Wait, Signal and Resize.
type Process = types.Process

// Package client shares these types. To see the fields and methods of one, follow its link, or run:
//
//	go doc github.com/kosa8-vmm/kosa8/internal/api/types.Config
type (
	Activity          = types.Activity          // what a sandbox uses of the host
	ApplyOptions      = types.ApplyOptions      // configure Sandbox.Apply
	ApplyRequest      = types.ApplyRequest      // configures Sandbox.ApplyWith
	ApplyResult       = types.ApplyResult       // what Sandbox.ApplyWith did
	BuildOptions      = types.BuildOptions      // configure Manager.BuildImage
	Candidate         = types.Candidate         // one approach for Sandbox.Explore to try
	Change            = types.Change            // a file that differs
	Checkpoint        = types.Checkpoint        // a point that a sandbox can be rewound to
	CheckpointOptions = types.CheckpointOptions // configure Sandbox.Checkpoint
	Child             = types.Child             // a sandbox that a fork made
	Command           = types.Command           // a program to run in a sandbox
	CompareOptions    = types.CompareOptions    // configure Sandbox.Compare
	Comparison        = types.Comparison        // what Sandbox.Compare found
	Config            = types.Config            // describes a new sandbox; the zero value is valid
	Container         = types.Container         // describes a container in a sandbox
	Copy              = types.Copy              // a folder to put in a new sandbox
	Details           = types.Details           // describe a sandbox in full
	DiffOptions       = types.DiffOptions       // configure Sandbox.Diff, Patch and ExportChanges
	Edit              = types.Edit              // replaces exact text in a file
	Exit              = types.Exit              // how a command ended
	ExploreEvent      = types.ExploreEvent      // the progress of Sandbox.Explore
	ExploreOptions    = types.ExploreOptions    // configure Sandbox.Explore
	ExploreResult     = types.ExploreResult     // what Sandbox.Explore found; see its Best and Table
	File              = types.File              // a file that a Candidate writes
	FileChange        = types.FileChange        // a file that differs, and by how much
	FileInfo          = types.FileInfo          // describes a file in a sandbox
	ForkOptions       = types.ForkOptions       // configure Sandbox.Fork
	ForkResult        = types.ForkResult        // describes a fork
	Image             = types.Image             // describes a stored image
	Info              = types.Info              // describes a sandbox briefly
	Job               = types.Job               // an explore or a detached command, with what came of it
	JobBranch         = types.JobBranch         // how far one branch of a Job has come
	JobLogOptions     = types.JobLogOptions     // configure Manager.JobLogs
	Login             = types.Login             // a registry's credentials
	Outcome           = types.Outcome           // how one branch of an explore did
	Port              = types.Port              // leads from a TCP port on the host to one in the guest
	Progress          = types.Progress          // reports on one part of a transfer
	PruneOptions      = types.PruneOptions      // configure Manager.Prune
	PruneResult       = types.PruneResult       // what Manager.Prune removed
	Refusal           = types.Refusal           // traffic that the egress rules stopped
	RegistryOptions   = types.RegistryOptions   // configure a transfer of an image or snapshot
	RestoreOptions    = types.RestoreOptions    // configure Manager.Restore
	Secret            = types.Secret            // describes a value that stays on the host
	Snapshot          = types.Snapshot          // describes a stored sandbox
	State             = types.State             // where a sandbox is in its life
	SyncOptions       = types.SyncOptions       // configure Sandbox.Sync
	SyncResult        = types.SyncResult        // what Sandbox.Sync did
	TerminalSize      = types.TerminalSize      // in characters
	Usage             = types.Usage             // the host memory that a sandbox's RAM takes
)

// The states.
const (
	Running = types.Running
	Paused  = types.Paused  // in memory, but using no CPU
	Stopped = types.Stopped // only its disk and checkpoints remain
	Failed  = types.Failed  // as Stopped, after a crash
)
