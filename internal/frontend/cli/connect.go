package cli

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/kosa8-vmm/kosa8/client"
)

// connect does no I/O: the client starts a daemon when a call needs one.
func (a *app) connect(options client.Options) (*client.Client, error) {
	options.Notice = func(text string) { a.warn(text) }
	return client.New(options)
}

// remote makes a command that calls the daemon.
func (a *app) remote(use, short string, run func(context.Context, *client.Client, []string) error) *cobra.Command {
	return command(use, short, func(ctx context.Context, args []string) error {
		c, err := a.connect(client.Options{})
		if err != nil {
			return err
		}
		return run(ctx, c, args)
	})
}

// onSandbox makes a command whose first argument names a sandbox. Run gets the arguments after that.
func (a *app) onSandbox(use, short string, run func(context.Context, *client.Sandbox, []string) error) *cobra.Command {
	return completing(a.remote(use, short, func(ctx context.Context, c *client.Client, args []string) error {
		return run(ctx, c.Sandbox(args[0]), args[1:])
	}), sandboxNames)
}
