package sandbox

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/kosa8-vmm/kosa8/internal/api/local"
	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/phase"
	"github.com/kosa8-vmm/kosa8/internal/base/termtext"
	"github.com/kosa8-vmm/kosa8/internal/network/netrule"
	"github.com/kosa8-vmm/kosa8/internal/storage/image"
	"github.com/kosa8-vmm/kosa8/internal/storage/image/source"
	"github.com/kosa8-vmm/kosa8/internal/workspace/buildcontext"
)

const (
	builderDisk = 64 << 30
	buildDir    = "/workspace/build"
)

// buildScript has buildah use only settings of ours, whatever its image came with. The context arrives filtered. The
// machine is the isolation, so a RUN needs no more than a chroot.
const buildScript = `set -e
command -v buildah >/dev/null || exit 127
cd ` + buildDir + `
cat >Dockerfile
: >ignore
printf '%s\n' '[storage]' 'driver="overlay"' 'graphroot="/workspace/cache"' 'runroot="/dev/shm/buildah"' >storage.conf
printf '%s\n' 'unqualified-search-registries=["docker.io"]' >registries.conf
for host in $1; do printf '[[registry]]\nlocation="%s"\ninsecure=true\n' "$host"; done >>registries.conf
shift
export CONTAINERS_STORAGE_CONF=$PWD/storage.conf CONTAINERS_REGISTRIES_CONF=$PWD/registries.conf
buildah build --layers --isolation chroot --format docker --ignorefile ignore -f "$PWD/Dockerfile" \
	--iidfile id "$@" context </dev/null || exit 1
buildah push --quiet "$(cat id)" docker-archive:image.tar`

// BuildImage builds a Dockerfile with buildah, and stores the image. Each project has a builder: a sandbox that is
// stopped between builds, and whose disk is the cache.
func (m *Manager) BuildImage(ctx context.Context, options BuildOptions) (Image, error) {
	options, pack, err := buildcontext.Resolve(options)
	if err := cmp.Or(err, types.CheckEnv(options.Args)); err != nil {
		return Image{}, err
	}
	return describeImage(within(ctx, m, func(ctx context.Context) (image.Image, error) {
		builder, release, err := m.takeBuilder(ctx, options)
		if err != nil {
			return image.Image{}, err
		}
		defer release()
		phase.Begin(ctx, "sending the build's context")
		empty := Command{Args: []string{"sh", "-c", `rm -rf "$0" && mkdir -p "$0/context"`, buildDir}}
		if err := runBuilder(ctx, builder, empty, nil); err != nil {
			return image.Image{}, err
		}
		upload := func(r io.Reader) (any, error) { return nil, builder.Upload(ctx, buildDir+"/context", r) }
		if _, err := local.Pipe(ctx, pack, upload); err != nil {
			return image.Image{}, err
		}
		phase.Begin(ctx, "building")
		if err := runBuilder(ctx, builder, buildCommand(options), options.Output); err != nil {
			return image.Image{}, err
		}
		return m.importBuilt(ctx, builder, options)
	}))
}

func buildCommand(o BuildOptions) Command {
	var plainHosts []string // as on the host's loopback, a registry there needs no TLS
	for _, port := range o.HostPorts {
		plainHosts = append(plainHosts, fmt.Sprintf("%s:%d", netrule.HostName, port))
	}
	args := []string{"sh", "-c", buildScript, "sh", strings.Join(plainHosts, " ")}
	for _, arg := range o.Args {
		args = append(args, "--build-arg="+arg)
	}
	if o.Target != "" {
		args = append(args, "--target="+o.Target)
	}
	return Command{Args: args, Stdin: strings.NewReader(o.Text)}
}

func runBuilder(ctx context.Context, builder *Sandbox, c Command, output io.Writer) error {
	end := termtext.NewTail(1 << 10)
	c.Stdout = io.MultiWriter(end, cmp.Or(output, io.Discard))
	c.Stderr = c.Stdout
	switch exit, err := builder.Exec(ctx, c); {
	case err != nil || exit.Code == 0:
		return err
	case exit.Code == notFoundStatus:
		return fault.New(fault.Invalid, "the builder's image %s lacks buildah or sh; name one that has them",
			builder.Info().Image)
	default:
		return fault.New(fault.Invalid, "the build failed; its output ends:\n%s",
			termtext.Block(strings.TrimSpace(end.String()+exit.Warning+" "+exit.Refused)))
	}
}

// takeBuilder returns a project's builder, running, once no other build has it. Projects share none, since a RUN can
// reach the whole cache.
func (m *Manager) takeBuilder(ctx context.Context, o BuildOptions) (_ *Sandbox, release func(), _ error) {
	img, err := m.fetch(ctx, cmp.Or(o.Builder, types.DefaultBuilder), o.Registry)
	if err != nil {
		return nil, nil, err
	}
	defer img.unpin()
	config := Config{
		Image: img.Digest, User: "0", CPUs: o.CPUs, Memory: o.Memory, Disk: builderDisk,
		Egress: o.Egress, EgressAllow: o.EgressAllow, HostPorts: o.HostPorts,
	}
	spec, err := resolve(config)
	if err != nil {
		return nil, nil, err
	}
	key := sha256.Sum256(fmt.Appendf(nil, "%q %s %v %v", o.Origin, img.Digest, spec.shape, spec.Rules))
	name := fmt.Sprintf("kosa8-builder-%x", key[:5])
	found, _ := m.builds.LoadOrStore(name, make(chan struct{}, 1))
	turn := found.(chan struct{})
	select {
	case turn <- struct{}{}:
	case <-ctx.Done():
		return nil, nil, fault.Cause(ctx)
	}
	builder, err := m.Get(name)
	if err == nil {
		err = builder.Start(ctx)
	} else {
		builder, err = m.Create(ctx, name, config)
	}
	if err != nil {
		<-turn
		return nil, nil, err
	}
	return builder, func() {
		ctx := context.WithoutCancel(ctx)
		_, _ = builder.Exec(ctx, Command{Args: []string{"rm", "-rf", buildDir}}) // or else the next build does
		m.logErr("stop a builder", builder.Stop(ctx))
		<-turn
	}, nil
}

func (m *Manager) importBuilt(ctx context.Context, builder *Sandbox, o BuildOptions) (image.Image, error) {
	phase.Begin(ctx, "storing the image")
	// An archive's manifest comes last, so it cannot be converted as it arrives.
	file, err := os.CreateTemp(m.path(scratchDir), "built-")
	if err != nil {
		return image.Image{}, err
	}
	defer os.Remove(file.Name())
	defer file.Close()
	_, err = local.Pipe(ctx,
		func(ctx context.Context, w io.Writer) error { return builder.ReadFile(ctx, buildDir+"/image.tar", w) },
		func(r io.Reader) (int64, error) { return io.Copy(file, io.LimitReader(r, builderDisk)) })
	if err != nil {
		return image.Image{}, err
	}
	stream, err := source.Stream("docker-archive:"+file.Name(), "")
	if err != nil {
		return image.Image{}, err
	}
	defer stream.Close()
	return m.images.Import(ctx, o.Name, stream, imageOptions(o.Registry))
}
