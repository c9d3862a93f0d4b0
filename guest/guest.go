// Package guest runs commands in a vmm machine that booted from the guest bundle, by way of the agent that is its init.
//
// Boot the kernel and initramfs that package bundle finds, with [Cmdline] and [Disks], and call [Client.Start] once.
// A fork or a restored machine needs only a new [Client]. Its wall clock is behind by the time that it spent paused.
// Package sandbox corrects that, and adds images, files and a network.
//
// Nothing that the guest sends is trusted. The package holds no locks.
package guest

import (
	"context"
	"io"
	"net"

	internal "github.com/kosa8-vmm/kosa8/internal/guest"
)

// Cmdline is what the agent needs in vmm.Config.Cmdline. Its value may change between releases.
const Cmdline = internal.Cmdline

// Client talks to the agent of one machine. It is safe for concurrent use, and its connections end with the machine.
type Client struct{ agent *internal.Client }

// NewClient takes the Dial method of a vmm.Machine, and does no I/O.
func NewClient(dial func(ctx context.Context, port uint32) (net.Conn, error)) *Client {
	return &Client{internal.NewClient(dial)}
}

// Start waits for a new machine to boot, mounts its disks and starts the container in which commands run.
func (c *Client) Start(ctx context.Context) error {
	if _, err := c.agent.Ready(ctx); err != nil {
		return err
	}
	if err := c.agent.Mount(ctx); err != nil {
		return err
	}
	return c.agent.StartContainer(ctx, internal.Container{ID: internal.MainContainer})
}

// Command is a program to run as root in /workspace.
type Command struct {
	Args           []string
	Env            []string  // KEY=VALUE
	Stdin          io.Reader // nil means /dev/null
	Stdout, Stderr io.Writer // nil discards
}

// Exec runs a command, and returns its exit code as a shell would give it. If ctx ends first, the command is killed.
func (c *Client) Exec(ctx context.Context, cmd Command) (exitCode int, err error) {
	full := internal.Command{Args: cmd.Args, Env: cmd.Env, Stdin: cmd.Stdin, Stdout: cmd.Stdout, Stderr: cmd.Stderr}
	result, err := c.agent.Exec(ctx, full)
	return result.ExitCode, err
}
