package client

import (
	"github.com/kosa8-vmm/kosa8/internal/api/wire"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/sandbox"
)

// These types are package sandbox's, and are described there.
type (
	ApplyOptions      = sandbox.ApplyOptions
	Change            = sandbox.Change
	Checkpoint        = sandbox.Checkpoint
	CheckpointOptions = sandbox.CheckpointOptions
	Command           = sandbox.Command
	Config            = sandbox.Config
	Container         = sandbox.Container
	Copy              = sandbox.Copy
	Details           = sandbox.Details
	DiffOptions       = sandbox.DiffOptions
	Exit              = sandbox.Exit
	ExploreEvent      = sandbox.ExploreEvent
	File              = sandbox.File
	FileInfo          = sandbox.FileInfo
	ForkOptions       = sandbox.ForkOptions
	Image             = sandbox.Image
	Info              = sandbox.Info
	Login             = sandbox.Login
	Outcome           = sandbox.Outcome // its Sandbox is always nil; use Client.Sandbox with its Name
	Port              = sandbox.Port
	Progress          = sandbox.Progress
	PruneOptions      = sandbox.PruneOptions
	PruneResult       = sandbox.PruneResult
	RegistryOptions   = sandbox.RegistryOptions
	RestoreOptions    = sandbox.RestoreOptions
	Snapshot          = sandbox.Snapshot
	State             = sandbox.State
	TerminalSize      = sandbox.TerminalSize
)

// Status describes the daemon: Running, PID, Version (its release), API (the newest API version that it serves),
// Arch, Home, Started, Sandboxes (a count), Listen (its TCP address, if any) and Lab (it runs under kosa8-lab).
type Status = wire.Status

// Shell returns the command sh -c script.
func Shell(script string) Command { return sandbox.Shell(script) }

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
