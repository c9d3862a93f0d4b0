package cli

import (
	"context"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/internal/api/local"
	"github.com/kosa8-vmm/kosa8/internal/base/textfile"
	"github.com/kosa8-vmm/kosa8/internal/network/netrule"
)

func (a *app) secretCommand() *cobra.Command {
	remove := a.removal("rm NAME...", "Withdraw secrets from every sandbox", (*client.Client).RemoveSecret)
	return group("secret", "Keep keys on this machine, for sandboxes to use but not see",
		a.setSecretCommand(), a.remote("ls", "List the secrets, without their values", a.listSecrets),
		completing(remove, secretNames))
}

func (a *app) setSecretCommand() *cobra.Command {
	var hosts []string
	run := func(ctx context.Context, c *client.Client, args []string) error {
		if err := netrule.CheckSecretName(args[0]); err != nil {
			return usagef("%w", err)
		}
		value, err := a.secretValue(ctx, args[0])
		if err != nil {
			return err
		}
		secret, err := c.SetSecret(ctx, args[0], value, hosts)
		if err != nil {
			return err
		}
		return a.print(secret, line("set %s for %s", secret.Name, strings.Join(secret.Hosts, ", ")))
	}
	cmd := a.remote("set NAME", "Store a secret, or rotate it", run)
	cmd.Args = func(cmd *cobra.Command, args []string) error {
		if len(args) > 1 { // which is not quoted
			return usagef("the value is no argument, which other users could read; pipe it in, or export it")
		}
		return checkArgs(cmd, args)
	}
	cmd.Long = `Store a secret. Its value is what is piped in, or else the variable NAME, or else what
you type. A sandbox created with --secret NAME has a placeholder in $NAME, which the
gateway replaces in the headers of HTTPS requests to the secret's hosts.

Setting it again rotates it for every running sandbox at once. A server that sends a
header back gives the value away, so name only hosts that do not.`
	cmd.Example = `  kosa8 secret set ANTHROPIC_API_KEY --host api.anthropic.com
  gh auth token | kosa8 secret set GITHUB_TOKEN --host github.com --host api.github.com`
	listFlag(cmd.Flags(), &hosts, "host", "",
		"send it to `HOST[:PORT]`; the port defaults to 443, and the hosts to those that it had", parseText)
	return completing(cmd, secretNames)
}

// secretValue never takes a value from an argument.
func (a *app) secretValue(ctx context.Context, name string) (string, error) {
	fd, isTerminal := terminalOf(a.Stdin)
	if !isTerminal && a.Stdin != nil {
		lines, err := local.Call(ctx, func() ([]string, error) { return textfile.ReadLines("standard input", a.Stdin) })
		if value := strings.TrimSpace(strings.Join(lines, "\n")); value != "" || err != nil {
			return value, err
		}
	}
	if value := strings.TrimSpace(os.Getenv(name)); value != "" {
		return value, nil
	}
	before, err := term.GetState(fd)
	if !isTerminal || err != nil {
		return "", usagef("no value was piped in, and the variable %s is empty", name)
	}
	defer func() { _ = term.Restore(fd, before) }() // Ctrl-C leaves the read behind
	fmt.Fprintf(a.Stderr, "value of %s: ", name)
	defer fmt.Fprintln(a.Stderr)
	typed, err := local.Call(ctx, func() ([]byte, error) { return term.ReadPassword(fd) })
	return strings.TrimSpace(string(typed)), err
}

func (a *app) listSecrets(ctx context.Context, c *client.Client, _ []string) error {
	secrets, err := c.Secrets(ctx)
	if err != nil {
		return err
	}
	rows := table{{"NAME", "UPDATED", "HOSTS"}}
	for _, s := range secrets {
		rows.add(s.Name, age(s.Updated), strings.Join(s.Hosts, ", "))
	}
	return a.print(list(secrets), rows.String())
}

func secretFlag(cmd *cobra.Command, names *[]string) {
	listFlag(cmd.Flags(), names, "secret", "", "let the guest and its forks use the secret `NAME`", parseText)
	completeFlag(cmd, "secret", completeWith(secretNames))
}

func secretNames(ctx context.Context, c *client.Client, _ []string) []string {
	secrets, _ := c.Secrets(ctx)
	return mapped(secrets, func(secret client.Secret) string { return secret.Name })
}
