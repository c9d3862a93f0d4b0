package client

import (
	"cmp"
	"context"
	"errors"
	"io"
	"slices"
	"strings"

	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/api/wire"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/storage/image/source"
	"github.com/kosa8-vmm/kosa8/internal/workspace/buildcontext"
)

const builtinImage = "builtin"

// PullImage fetches and converts an image from a registry, or from oci:DIR, oci-archive:FILE or docker-archive:FILE.
func (c *Client) PullImage(ctx context.Context, ref string, options RegistryOptions) (Image, error) {
	if source.IsLocal(ref) {
		stored, err := c.importImage(ctx, ref, options.Progress)
		return stored, typed(err)
	}
	return viaRegistry(ctx, c, wire.PullImage, "", ref, options)
}

func (c *Client) importImage(ctx context.Context, ref string, progress func(Progress)) (Image, error) {
	// The daemon may be on a host of another architecture.
	status, err := call(ctx, c, wire.GetStatus, "", wire.None{})
	if errors.Is(err, errNotRunning) && !c.options.NoStart {
		status, err = c.StartDaemon(ctx)
	}
	if err != nil {
		return Image{}, err
	}
	layers, err := source.Stream(ref, status.Arch)
	if err != nil {
		return Image{}, err
	}
	defer layers.Close()
	return transfer(ctx, c, wire.ImportImage, "", wire.RefRequest{Ref: source.Absolute(ref)},
		streams{inputs: []producer{from(layers)}, progress: progress})
}

// withImage makes a call once the daemon can get its image: a local one is sent first and replaced by its digest.
func withImage[T any](ctx context.Context, c *Client, ref *string, options *RegistryOptions,
	call func() (T, error)) (zero T, _ error) {
	if source.IsLocal(*ref) {
		stored, err := c.importImage(ctx, *ref, options.Progress)
		if err != nil {
			return zero, typed(err)
		}
		*ref = stored.Digest
	}
	if options.Login == nil && c.hasImage(ctx, *ref) {
		options.Login = &Login{} // a credential helper may be slow, or ask for a password
	}
	return withLogin(ctx, *ref, options, call)
}

// hasImage reports whether the daemon can do without a registry. If it cannot say, the call that follows tells why.
func (c *Client) hasImage(ctx context.Context, ref string) bool {
	if ref == "" || ref == builtinImage || strings.HasPrefix(ref, "sha256:") {
		return true
	}
	images, _ := c.Images(ctx)
	name := source.Canonical(ref)
	return slices.ContainsFunc(images, func(i Image) bool {
		return slices.Contains(i.Refs, ref) || slices.Contains(i.Refs, name)
	})
}

// BuildImage builds a Dockerfile in a sandbox, and stores the image.
func (c *Client) BuildImage(ctx context.Context, options BuildOptions) (Image, error) {
	options, pack, err := buildcontext.Resolve(options)
	if err == nil {
		err = c.Check(ctx)
	}
	if err != nil {
		return Image{}, typed(err)
	}
	options.Builder = cmp.Or(options.Builder, types.DefaultBuilder)
	return withImage(ctx, c, &options.Builder, &options.Registry, func() (Image, error) {
		input := func(w io.Writer) error { return pack(ctx, w) }
		return transfer(ctx, c, wire.BuildImage, "", options,
			streams{inputs: []producer{input}, stdout: options.Output, progress: options.Registry.Progress})
	})
}

// withLogin makes a call with the login from Docker's configuration, unless it has one. A configuration that cannot
// be read matters only if the registry then refuses, since the image may be public or stored already.
func withLogin[T any](ctx context.Context, ref string, options *RegistryOptions, call func() (T, error)) (T, error) {
	var unreadable error
	if options.Login == nil && ref != "" && ref != builtinImage {
		var login *source.Login
		login, unreadable = source.FindLogin(ctx, ref)
		options.Login = (*Login)(login)
	}
	result, err := call()
	if fault.CodeOf(err) == fault.Unauthorized && fault.CodeOf(unreadable) == fault.Unauthorized {
		err = errors.Join(err, unreadable)
	}
	return result, typed(err)
}

func viaRegistry[T any](ctx context.Context, c *Client, route wire.Call[wire.RegistryRequest, T],
	name, ref string, options RegistryOptions) (T, error) {
	return withLogin(ctx, ref, &options, func() (T, error) {
		request := wire.RegistryRequest{Ref: ref, Registry: options}
		return transfer(ctx, c, route, name, request, streams{progress: options.Progress})
	})
}

// Images lists the stored images.
func (c *Client) Images(ctx context.Context) ([]Image, error) {
	return call(ctx, c, wire.Images, "", wire.None{})
}

// RemoveImage drops a name, and the image with its last name. It refuses while a sandbox uses the image.
func (c *Client) RemoveImage(ctx context.Context, ref string) error {
	return only(call(ctx, c, wire.RemoveImage, "", wire.RefRequest{Ref: source.Absolute(ref)}))
}

// Snapshot stores the sandbox under a name, and returns once that is durable.
func (s *Sandbox) Snapshot(ctx context.Context, name string) (Snapshot, error) {
	return call(ctx, s.client, wire.Snapshot, s.Name(), wire.NameRequest{Name: name})
}

// Restore makes a running sandbox from a snapshot.
func (c *Client) Restore(ctx context.Context, snapshot, name string, options RestoreOptions) (*Sandbox, error) {
	request := wire.RestoreRequest{Name: name, RestoreOptions: options, TTLMillis: wire.ToMillis(options.TTL)}
	return c.handle(call(ctx, c, wire.Restore, snapshot, request))
}

// Snapshots lists the snapshots, oldest first.
func (c *Client) Snapshots(ctx context.Context) ([]Snapshot, error) {
	return call(ctx, c, wire.Snapshots, "", wire.None{})
}

// RemoveSnapshot deletes a snapshot. Sandboxes restored from it are not affected.
func (c *Client) RemoveSnapshot(ctx context.Context, name string) error {
	return only(call(ctx, c, wire.RemoveSnapshot, name, wire.None{}))
}

// ExportSnapshot writes a snapshot as one stream, which holds every secret that its guest has seen.
func (c *Client) ExportSnapshot(ctx context.Context, name string, w io.Writer) error {
	return only(transfer(ctx, c, wire.ExportSnapshot, name, wire.None{}, streams{stdout: w}))
}

// ImportSnapshot stores what ExportSnapshot wrote.
func (c *Client) ImportSnapshot(ctx context.Context, r io.Reader, name string) (Snapshot, error) {
	return transfer(ctx, c, wire.ImportSnapshot, name, wire.None{}, streams{inputs: []producer{from(r)}})
}

// PushSnapshot uploads a snapshot, with every secret that its guest has seen, to a registry.
func (c *Client) PushSnapshot(ctx context.Context, name, ref string, options RegistryOptions) error {
	return only(viaRegistry(ctx, c, wire.PushSnapshot, name, ref, options))
}

// PullSnapshot is ImportSnapshot from a registry.
func (c *Client) PullSnapshot(ctx context.Context, ref, name string, options RegistryOptions) (Snapshot, error) {
	return viaRegistry(ctx, c, wire.PullSnapshot, name, ref, options)
}
