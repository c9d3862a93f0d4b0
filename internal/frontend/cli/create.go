package cli

import (
	"context"
	"errors"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/internal/network/netrule"
)

const imageForms = "a registry reference, oci:DIR, oci-archive:FILE or docker-archive:FILE"

type createCommand struct {
	*app
	definitionFlags
	config client.Config
	env    environment
}

func (a *app) createCommand() *cobra.Command {
	c := &createCommand{app: a}
	cmd := a.remote("create NAME", "Create a running sandbox", c.run)
	cmd.Long = `Create a running sandbox: a Linux microVM with a main container made from an image.

REF is ` + imageForms + `.
Without --image, the sandbox has the built-in image: BusyBox, with a POSIX shell.

By default the guest can reach the public internet, but not this machine or a private
network. It reaches an allowed host port at host.kosa8.internal.`
	cmd.Example = `  kosa8 sandbox create web --image node:22 --copy . -p 3000
  kosa8 sandbox create jail --egress deny --ttl 2h
  kosa8 sandbox create app --dockerfile Dockerfile
  kosa8 sandbox create stack --image docker:dind --docker --copy .`
	flags := cmd.Flags()
	valueFlag(flags, &c.config.Image, "image", "", "make the main container from `REF`", parseText)
	c.register(flags)
	flags.BoolVar(&c.config.Docker, "docker", false, "start the image's dockerd, and wait until it answers")
	valueFlag(flags, &c.config.User, "user", "", "run commands as `USER[:GROUP]` (default the image's)", parseText)
	valueFlag(flags, &c.config.CPUs, "cpus", "", "give the guest `N` CPUs (default 2)", parseCount)
	valueFlag(flags, &c.config.CPUBaseline, "cpu-baseline", "",
		"limit the CPU to `LEVEL`, x86-64-v2, -v3 or -v4, so that its snapshots run on other generations", parseText)
	valueFlag(flags, &c.config.Memory, "memory", "", "give the guest `SIZE` of memory (default 2G)", parseSize)
	valueFlag(flags, &c.config.Disk, "disk", "",
		"give the guest `SIZE` of disk, allocated as it is written (default 16G)", parseSize)
	listFlag(flags, &c.config.Copy, "copy", "",
		"copy the contents of `DIR[:GUEST]` to GUEST, or to /workspace", parseCopy)
	excludeFlag(cmd, &c.config.Exclude, "keep `PATTERN` out of --copy and of every sync")
	c.env.register(flags, "for every command")
	secretFlag(cmd, &c.config.Secrets)
	valueFlag(flags, &c.config.Egress, "egress", "",
		"open or close the public internet: `any|deny` (default any, or deny with --egress-allow)", parseEgress)
	listFlag(flags, &c.config.EgressAllow, "egress-allow", "",
		"let the guest reach `HOST[:PORT]`: a name, *.name, address or CIDR", parseText)
	listFlag(flags, &c.config.HostPorts, "allow-host-port", "",
		"let the guest reach `PORT` on this machine's loopback", netrule.ParsePort)
	listFlag(flags, &c.config.Ports, "publish", "p",
		"publish the guest's `[HOSTPORT:]PORT` on this machine's loopback", parsePublished)
	valueFlag(flags, &c.config.TTL, "ttl", "", "remove the sandbox after `DURATION`", parseDuration)
	completeFlag(cmd, "image", completeWith(imageNames))
	completeFlag(cmd, "cpu-baseline",
		cobra.FixedCompletions([]string{"x86-64-v2", "x86-64-v3", "x86-64-v4"}, cobra.ShellCompDirectiveNoFileComp))
	completeFlag(cmd, "egress", cobra.FixedCompletions([]string{"any", "deny"}, cobra.ShellCompDirectiveNoFileComp))
	return cmd
}

func (c *createCommand) run(ctx context.Context, daemon *client.Client, args []string) (err error) {
	if args[0] == "" { // the daemon would make a name up
		return usagef("NAME is empty")
	}
	if c.config.Env, err = c.env.resolve(); err != nil {
		return err
	}
	start := time.Now()
	steps, err := c.prepare(ctx, daemon, args[0])
	if err != nil {
		return err
	}
	bars := c.transfers()
	c.config.Registry, c.config.CopyProgress, c.config.CopyWarning = bars.registry(), bars.update, bars.warnAbove
	s, err := daemon.Create(bars.phases(ctx), args[0], c.config)
	bars.close()
	if err == nil {
		err = c.runSteps(ctx, s, steps)
	}
	if err != nil {
		return err
	}
	if c.devcontainer != "" {
		info, _ := s.Info(ctx) // if that fails, so does what follows
		for _, port := range info.Ports {
			c.notice("port %d is at 127.0.0.1:%d", port.Guest, port.Host)
		}
	}
	return c.printInfo(ctx, s, line("created %s in %.0fms", s.Name(), elapsed(start)))
}

// parseCopy reads DIR[:GUEST]. A folder's own name may hold a colon.
func parseCopy(text string) (client.Copy, error) {
	folder := client.Copy{Dir: text}
	if _, err := os.Stat(text); err != nil && strings.Contains(text, ":") {
		at := strings.LastIndex(text, ":")
		if folder.Dir, folder.Guest = text[:at], text[at+1:]; folder.Guest == "" {
			return folder, errors.New("no guest folder follows the colon")
		}
	}
	if folder.Dir == "" {
		return folder, errors.New("it names no folder")
	}
	return folder, nil
}

func parseEgress(text string) (string, error) {
	if text != "any" && text != "deny" {
		return "", errors.New("give any or deny")
	}
	return text, nil
}
