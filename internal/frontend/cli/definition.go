package cli

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/spf13/pflag"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/termtext"
	"github.com/kosa8-vmm/kosa8/internal/frontend/devcontainer"
)

// definitionFlags have create follow a project's Dockerfile or devcontainer.json.
type definitionFlags struct {
	build        client.BuildOptions
	devcontainer string
}

func (f *definitionFlags) register(flags *pflag.FlagSet) {
	valueFlag(flags, &f.build.File, "dockerfile", "", "build the image from `FILE`, in a sandbox", parseText)
	valueFlag(flags, &f.build.Dir, "context", "", "build from `DIR` (default the Dockerfile's folder)", parseText)
	listFlag(flags, &f.build.Args, "build-arg", "", "set the Dockerfile's ARG `KEY=VALUE`", parseText)
	valueFlag(flags, &f.build.Target, "target", "", "build only up to `STAGE`", parseText)
	valueFlag(flags, &f.build.Builder, "builder", "",
		"build with the buildah in `REF` (default $KOSA8_BUILDER, or "+types.DefaultBuilder+")", parseText)
	valueFlag(flags, &f.devcontainer, "devcontainer", "",
		"copy in the project `DIR`, and set it up by its devcontainer.json", parseText)
}

// prepare brings the project's definition into c.config, and returns what to run in the new sandbox.
func (c *createCommand) prepare(ctx context.Context, daemon *client.Client, name string) ([]devcontainer.Step, error) {
	b := &c.build
	switch sources := slices.DeleteFunc([]string{c.config.Image, b.File, c.devcontainer}, isEmpty); {
	case len(sources) > 1:
		return nil, usagef("give only one of --image, --dockerfile and --devcontainer")
	case b.File == "" && c.devcontainer == "" && (b.Dir != "" || b.Target != "" || b.Args != nil):
		return nil, usagef("--context, --build-arg and --target need --dockerfile")
	case c.devcontainer == "":
		return nil, c.buildImage(ctx, daemon, name)
	}
	d, err := devcontainer.Read(c.devcontainer, c.config.Env)
	if err != nil {
		return nil, err
	}
	c.config.Image, c.config.User, c.config.Workspace = d.Image, cmp.Or(c.config.User, d.User), d.Folder
	c.config.Copy = append([]client.Copy{{Dir: d.Project}}, c.config.Copy...)
	for _, port := range d.Ports {
		if !slices.ContainsFunc(c.config.Ports, func(p client.Port) bool { return p.Guest == port }) {
			c.config.Ports = append(c.config.Ports, client.Port{Guest: port})
		}
	}
	b.File, b.Dir, b.Target = d.Dockerfile, cmp.Or(b.Dir, d.Context), cmp.Or(b.Target, d.Target)
	b.Args = append(d.Args, b.Args...)
	said := len(d.Warnings)
	c.warn(d.Warnings...) // before a long build
	if err := c.buildImage(ctx, daemon, name); err != nil {
		return nil, err
	}
	var imageEnv []string
	if d.NeedsImageEnv() {
		if imageEnv, err = c.imageEnv(ctx, daemon); err != nil {
			return nil, err
		}
	}
	c.config.Env = append(d.Finish(imageEnv), c.config.Env...)
	c.warn(d.Warnings[said:]...)
	return d.Steps, nil
}

func isEmpty(text string) bool { return text == "" }

func (c *createCommand) buildImage(ctx context.Context, daemon *client.Client, name string) error {
	b, config := c.build, &c.config
	if b.File == "" {
		return nil
	}
	if _, err := daemon.Sandbox(name).Info(ctx); err == nil {
		return fault.New(fault.Exists, "there is already a sandbox %s; remove it, or choose another name", name)
	}
	b.Name, b.Builder = "localhost/"+name, cmp.Or(b.Builder, os.Getenv("KOSA8_BUILDER"))
	b.CPUs, b.Memory = config.CPUs, config.Memory
	b.Egress, b.EgressAllow, b.HostPorts = config.Egress, config.EgressAllow, config.HostPorts
	bars := c.transfers()
	output := &prefixed{name: "build", to: bars, screen: new(sync.Mutex)}
	b.Registry, b.Output = bars.registry(), output
	built, err := daemon.BuildImage(bars.phases(ctx), b)
	output.flush()
	bars.close()
	config.Image = built.Digest
	return err
}

// imageEnv asks a sandbox that lasts only for this. Its template then serves the real one.
func (c *createCommand) imageEnv(ctx context.Context, daemon *client.Client) ([]string, error) {
	bars := c.transfers()
	defer bars.close()
	config := c.config
	config.Copy, config.Ports, config.Env, config.Secrets, config.Docker = nil, nil, nil, nil, false
	config.Registry, config.TTL = bars.registry(), time.Hour
	s, err := daemon.Create(bars.phases(ctx), "", config)
	if err != nil {
		return nil, err
	}
	defer discard(ctx, s)
	env := termtext.NewTail(1 << 20)
	exit, err := s.Exec(
		ctx,
		client.Command{Args: []string{"cat", "/proc/self/environ"}, Stdout: env, Timeout: time.Minute},
	)
	if err == nil && exit.Code != 0 {
		err = fault.New(fault.Invalid, "${containerEnv:…} in devcontainer.json needs an image with cat")
	}
	return strings.Split(env.String(), "\x00"), err
}

// discard removes a sandbox whose making was cut short. The error that did so is the one to report.
func discard(ctx context.Context, s *client.Sandbox) { _ = s.Remove(context.WithoutCancel(ctx)) }

// runSteps leaves nothing behind if one fails, as any create does.
func (c *createCommand) runSteps(ctx context.Context, s *client.Sandbox, steps []devcontainer.Step) error {
	for _, step := range steps {
		output := &prefixed{name: step.Name, to: c.Stderr, screen: new(sync.Mutex)}
		command := client.Command{Args: step.Args, Detach: step.Detach}
		if !step.Detach {
			command.Stdout, command.Stderr = output, output
		}
		exit, err := s.Exec(ctx, command)
		output.flush()
		if err == nil && exit.Code != 0 {
			err = fault.New(fault.Invalid, "it exited with status %d %s", exit.Code, exit.Error+exit.Warning)
		}
		if err != nil {
			discard(ctx, s)
			return fmt.Errorf("no sandbox was made, since %s failed: %w", termtext.Line(step.Name), err)
		}
		if exit.Job != "" {
			c.notice("%s runs as job %s", step.Name, exit.Job)
		}
	}
	return nil
}
