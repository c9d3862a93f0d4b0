package cli

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/internal/network/netrule"
)

func (a *app) portCommand() *cobra.Command {
	cmd := a.onSandbox("port NAME [[HOSTPORT:]PORT]",
		"Publish a guest's TCP port, or list those that are published", a.port)
	cmd.Long = `Publish a guest's TCP port on this machine's loopback address, or list those that are
published. Without HOSTPORT a free one is chosen. Each fork gets host ports of its own.`
	return cmd
}

func (a *app) port(ctx context.Context, s *client.Sandbox, args []string) error {
	if len(args) == 0 {
		info, err := s.Info(ctx)
		if err != nil {
			return err
		}
		return a.print(list(info.Ports), lines("%s", mapped(info.Ports, portText)))
	}
	port, err := parsePublished(args[0])
	if err != nil {
		return usagef("%w", err)
	}
	if port, err = s.Publish(ctx, port); err != nil {
		return err
	}
	return a.print(port, line("%s", portText(port)))
}

// parsePublished reads [HOSTPORT:]PORT. It also takes Docker's spellings of what kosa8 does anyway.
func parsePublished(text string) (port client.Port, err error) {
	text = strings.TrimSuffix(strings.TrimPrefix(text, "127.0.0.1:"), "/tcp")
	if strings.Count(text, ":") > 1 || strings.Contains(text, "/") {
		return port, errors.New("give [HOSTPORT:]PORT; only TCP ports are published, and only on 127.0.0.1")
	}
	host, guest, both := strings.Cut(text, ":")
	if !both {
		host, guest = "", host
	}
	if host != "" && host != "0" {
		if port.Host, err = netrule.ParsePort(host); err != nil {
			return port, err
		}
	}
	port.Guest, err = netrule.ParsePort(guest)
	return port, err
}

func portText(port client.Port) string {
	return fmt.Sprintf("127.0.0.1:%d -> %d", port.Host, port.Guest)
}

func portsCell(ports []client.Port) string {
	pair := func(port client.Port) string { return fmt.Sprintf("%d:%d", port.Host, port.Guest) }
	return strings.Join(mapped(ports, pair), ",")
}
