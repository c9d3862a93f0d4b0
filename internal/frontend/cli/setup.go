//go:build !thin

package cli

import (
	"context"
	"path/filepath"

	"github.com/spf13/cobra"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/guest/bundle"
	"github.com/kosa8-vmm/kosa8/internal/setup/assemble"
	"github.com/kosa8-vmm/kosa8/sandbox"
)

type setupCommand struct {
	*app
	options assemble.Options
	force   bool
}

func (a *app) setupCommand() *cobra.Command {
	c := &setupCommand{app: a}
	cmd := command("setup", "Assemble the guest's kernel and built-in image", c.run)
	cmd.Long = `Assemble the guest bundle in KOSA8_HOME/guest: a kernel, its modules, the agent and the
built-in image. Release packages carry one, so this is needed only after go install.

The kernel and BusyBox come from apt, or else from this machine's own installation. Without
apt, give --mirror: its index must be signed by Debian, and each package must match it.
Nothing is installed on the machine, and root is not needed. If there is a sound bundle
already, setup with no flags leaves it alone.`
	flags := cmd.Flags()
	valueFlag(flags, &c.options.Mirror, "mirror", "",
		"take the packages from the Debian mirror at `URL`, such as https://HOST/debian", parseText)
	listFlag(flags, &c.options.Kernel, "kernel", "",
		"take the kernel and its modules from `SOURCE`: a .deb file, its URL, or an unpacked folder", parseText)
	valueFlag(flags, &c.options.Busybox, "busybox", "",
		"take a static BusyBox from `SOURCE`: the program, a .deb file or its URL", parseText)
	valueFlag(flags, &c.options.Agent, "agent", "",
		"take the agent from `FILE` (default kosa8-guest, beside kosa8)", parseText)
	flags.BoolVar(&c.force, "force", false, "assemble a new bundle even if there is a sound one")
	return cmd
}

func (c *setupCommand) run(ctx context.Context, _ []string) error {
	home, err := sandbox.DefaultHome()
	if err != nil {
		return err
	}
	if !c.force && len(c.options.Kernel) == 0 && c.options.Mirror+c.options.Busybox+c.options.Agent == "" {
		if found, err := bundle.Find(home); err == nil && found.Verify() == nil {
			return c.printBundle(found, "is ready; --force assembles another")
		}
	}
	c.options.Refresh = true
	bar := c.transfers()
	c.options.Progress = func(step string) {
		bar.close()
		bar = c.transfers()
		c.notice("%s", step)
	}
	if c.animated() {
		c.options.Transfer = func(done, total int64) { bar.update(client.Progress{Done: done, Total: total}) }
	}
	made, err := assemble.Bundle(ctx, filepath.Join(home, "guest"), c.options)
	bar.close()
	if err != nil {
		return err
	}
	if found, err := bundle.Find(home); err != nil || found.Dir != made.Dir {
		c.warn("another bundle comes first; to use this one, set KOSA8_BUNDLE=" + made.Dir)
	}
	return c.printBundle(made, "is ready; a running daemon uses it after 'kosa8 daemon stop'")
}

func (c *setupCommand) printBundle(b *bundle.Bundle, state string) error {
	about := map[string]string{"dir": b.Dir, "arch": b.Arch, "kernel_release": b.KernelRelease, "digest": b.Digest}
	return c.print(about, line("the guest bundle in %s (Linux %s) %s", b.Dir, b.KernelRelease, state))
}
