//go:build !thin

package cli

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/internal/frontend/mcp"
	"github.com/kosa8-vmm/kosa8/internal/network/netrule"
)

func (a *app) mcpCommand() *cobra.Command {
	var options mcp.Options
	run := func(ctx context.Context, c *client.Client, _ []string) error {
		return mcp.Serve(ctx, c, options, a.Stdin, a.Stdout)
	}
	serve := a.remote("serve", "Serve the Model Context Protocol on standard input and output", run)
	// Standard output is the protocol's, even after a failure.
	serve.PreRun = func(*cobra.Command, []string) { a.json = false }
	serve.Long = `Serve the Model Context Protocol on standard input and output, for an agent to start.
The agent reaches no file and no port on this machine unless a flag allows it.`
	serve.Example = "  kosa8 mcp serve --allow-dir ."
	flags := serve.Flags()
	listFlag(flags, &options.Dirs, "allow-dir", "",
		"let the agent copy from `DIR`, apply changes to it, and read images in it", parseText)
	listFlag(flags, &options.HostPorts, "allow-host-port", "",
		"let the agent open this machine's `PORT` to a guest", netrule.ParsePort)
	listFlag(flags, &options.PublishPorts, "allow-publish", "",
		"let the agent publish a guest's port on this machine's `PORT`; 0 is any free one", parsePublishPort)
	listFlag(flags, &options.Registries, "allow-registry", "",
		"let the agent pull images from `HOST[:PORT]` on this machine or a private network", parseText)
	listFlag(
		flags,
		&options.Secrets,
		"allow-secret",
		"",
		"let the agent grant the secret `NAME` to a sandbox",
		parseText,
	)
	valueFlag(flags, &options.MaxWait, "max-wait", "",
		"return a command or an explore as a job if it takes over `DURATION` (default: never)", parseDuration)
	valueFlag(flags, &options.Egress, "egress", "",
		"open or close the public internet for all the agent's sandboxes: `any|deny`", parseEgress)
	listFlag(flags, &options.EgressAllow, "egress-allow", "",
		"fix what all the agent's sandboxes reach, and add `RULE` to that, as in sandbox create", parseText)
	tools := command("tools", "List the tools that serve offers", a.listTools)
	return group("mcp", "Offer sandboxes to an agent through MCP", serve, tools)
}

func parsePublishPort(text string) (int, error) {
	if text == "0" {
		return 0, nil
	}
	return netrule.ParsePort(text)
}

func (a *app) listTools(context.Context, []string) error {
	tools := mcp.Tools()
	rows := table{{"TOOL", "HINT", "DESCRIPTION"}}
	for _, tool := range tools {
		hint := "-"
		if tool.ReadOnly {
			hint = "read-only"
		} else if tool.Destructive {
			hint = "destructive"
		}
		rows.add(tool.Name, hint, tool.Summary())
	}
	return a.print(tools, rows.String())
}
