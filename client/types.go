package client

import (
	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/api/wire"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// These are the same types as package sandbox's. To see the fields and methods of one, follow its link, or run:
//
//	go doc github.com/kosa8-vmm/kosa8/internal/api/types.Config
type (
	Activity          = types.Activity
	ApplyOptions      = types.ApplyOptions
	ApplyRequest      = types.ApplyRequest
	ApplyResult       = types.ApplyResult
	BuildOptions      = types.BuildOptions
	Change            = types.Change
	Checkpoint        = types.Checkpoint
	CheckpointOptions = types.CheckpointOptions
	Command           = types.Command
	CompareOptions    = types.CompareOptions
	Comparison        = types.Comparison
	Config            = types.Config
	Container         = types.Container
	Copy              = types.Copy
	Details           = types.Details
	DiffOptions       = types.DiffOptions
	Edit              = types.Edit
	Exit              = types.Exit
	ExploreEvent      = types.ExploreEvent
	File              = types.File
	FileChange        = types.FileChange
	FileInfo          = types.FileInfo
	ForkOptions       = types.ForkOptions
	Image             = types.Image
	Info              = types.Info
	Job               = types.Job
	JobBranch         = types.JobBranch
	JobLogOptions     = types.JobLogOptions
	Login             = types.Login
	Outcome           = types.Outcome // its Sandbox is always nil; use Client.Sandbox with its Name
	Port              = types.Port
	Progress          = types.Progress
	PruneOptions      = types.PruneOptions
	PruneResult       = types.PruneResult
	RegistryOptions   = types.RegistryOptions
	RestoreOptions    = types.RestoreOptions
	Secret            = types.Secret
	Snapshot          = types.Snapshot
	State             = types.State
	SyncOptions       = types.SyncOptions
	SyncResult        = types.SyncResult
	TerminalSize      = types.TerminalSize
)

// Status describes the daemon: Running, PID, Version (its release), API (the newest API version that it serves),
// Arch, Home, Started, Sandboxes (a count), Listen (its TCP address, if any) and Lab (it runs under kosa8-lab).
type Status = wire.Status

// Shell returns the command sh -c script.
func Shell(script string) Command { return types.Shell(script) }

// Error is a failure in the daemon, or on the way to it.
type Error struct {
	Code    string `json:"code"` // one of those that sandbox.ErrorCode lists; later daemons may add more
	Message string `json:"message"`
	cause   error
}

func (e *Error) Error() string { return e.Message }

// Unwrap leads to the cause of a failure in this process, such as context.Canceled or a writer's error.
func (e *Error) Unwrap() error {
	if e.cause == nil {
		return fault.New(fault.Code(e.Code), "%s", e.Message)
	}
	return fault.New(fault.Code(e.Code), "%w", e.cause)
}

// ErrorCode returns an error's code, or "" for nil.
func ErrorCode(err error) string { return string(fault.CodeOf(err)) }

// typed makes an *Error of any error but nil.
func typed(err error) error {
	if _, done := err.(*Error); done || err == nil { //nolint:errorlint // One that is wrapped has a longer message.
		return err
	}
	return &Error{ErrorCode(err), err.Error(), err}
}

func only[T any](_ T, err error) error { return err }
