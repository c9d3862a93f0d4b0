package types

import (
	"io"
	"io/fs"
	"time"
)

// Command is a program to run in a sandbox.
type Command struct {
	Args []string `json:"args"`
	Env  []string `json:"env,omitempty"`  // KEY=VALUE, added to the image's and the sandbox's
	Dir  string   `json:"dir,omitempty"`  // default /workspace, or the image's WorkingDir if nothing was copied there
	User string   `json:"user,omitempty"` // NAME or UID, with an optional :GROUP; default the image's

	// Container is the id of the container to run in. The default is the main one.
	Container string `json:"container,omitempty"`
	// Image runs the command in a new container instead, as docker run does: Args follow the image's Entrypoint,
	// and default to its Cmd. The container is removed afterwards, unless Detach is set.
	Image    string          `json:"image,omitempty"`
	Registry RegistryOptions `json:"registry,omitzero"`
	// Detach returns once the command has started. With Image its output goes to Logs; otherwise it is a job.
	Detach bool `json:"detach,omitempty"`

	Terminal *TerminalSize `json:"terminal,omitempty"` // run on a terminal, with all output on Stdout
	Timeout  time.Duration `json:"-"`                  // kill the process tree after this long; 0 is never
	Stdin    io.Reader     `json:"-"`                  // nil is empty
	Stdout   io.Writer     `json:"-"`                  // nil discards
	Stderr   io.Writer     `json:"-"`
}

// TerminalSize is in characters.
type TerminalSize struct {
	Rows uint16 `json:"rows"`
	Cols uint16 `json:"cols"`
}

// Exit says how a command ended.
type Exit struct {
	// Code is the command's status, or as in a shell 124 (timed out), 126 or 127 (not started) or 128 plus a signal.
	Code       int     `json:"exit_code"`
	TimedOut   bool    `json:"timed_out"`
	Error      string  `json:"error,omitempty"` // why it could not start; also written to Stderr
	ID         string  `json:"id,omitempty"`    // of a detached container
	Job        string  `json:"job,omitempty"`   // the id of a detached command's job
	DurationMS float64 `json:"duration_ms"`
	// Warning says what Code cannot: the main container ended or was restarted, or memory or the host's disk ran out.
	Warning string `json:"warning,omitempty"`
	// Refused names the traffic that the sandbox's egress rules stopped while the command ran.
	Refused string `json:"refused,omitempty"`
}

// A Process is a command that has been started.
type Process struct{ processMethods }

type processMethods = ProcessMethods

// NewProcess returns the handle of an implementation.
func NewProcess(methods ProcessMethods) *Process { return &Process{methods} }

// ProcessMethods are the methods of a Process.
type ProcessMethods interface {
	// Wait copies the command's output until it ends. It may be called more than once.
	Wait() (Exit, error)
	// Signal sends a signal, in Linux's numbering, to the command and all its descendants.
	Signal(signal int) error
	// Resize changes the size of the command's terminal.
	Resize(size TerminalSize) error
}

// Container describes a container in a sandbox. All of them share /workspace and localhost.
type Container struct {
	ID       string    `json:"id"`
	Image    string    `json:"image"`
	State    string    `json:"state"` // running or exited
	Args     []string  `json:"args"`
	ExitCode int       `json:"exit_code"`
	Created  time.Time `json:"created"`
}

// FileInfo describes a file in a sandbox.
type FileInfo struct {
	Size     int64       `json:"size"`
	Mode     fs.FileMode `json:"mode"`
	IsDir    bool        `json:"is_dir"`
	Modified time.Time   `json:"modified"`
}

// Shell returns the command sh -c script.
func Shell(script string) Command { return Command{Args: []string{"sh", "-c", script}} }
