package sandbox

import (
	"context"
	"encoding/json"
	"io"

	"github.com/kosa8-vmm/kosa8/internal/network"
	"github.com/kosa8-vmm/kosa8/internal/storage/image"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/records"
	"github.com/kosa8-vmm/kosa8/snapshot"
	"github.com/kosa8-vmm/kosa8/snapshot/oci"
	"github.com/kosa8-vmm/kosa8/vmm"
)

// SecretsWarning is what to tell a user who exports or pushes a snapshot.
const SecretsWarning = "a snapshot holds the sandbox's memory, disk and environment, and so every secret that the guest has seen"

// ExportSnapshot writes a snapshot as one stream. See SecretsWarning.
func (m *Manager) ExportSnapshot(ctx context.Context, name string, w io.Writer) error {
	return m.do(ctx, func(ctx context.Context) error {
		from, err := m.openSnapshot(name)
		if err != nil {
			return err
		}
		defer from.Close()
		return from.Export(ctx, w)
	})
}

// PushSnapshot uploads a snapshot to a registry as an OCI artifact. See SecretsWarning.
func (m *Manager) PushSnapshot(ctx context.Context, name, ref string, options RegistryOptions) error {
	return m.do(ctx, func(ctx context.Context) error {
		from, err := m.openSnapshot(name)
		if err != nil {
			return err
		}
		defer from.Close()
		export := func(w io.Writer) error { return from.Export(ctx, w) }
		_, err = oci.Push(ctx, ref, export, m.forSnapshot(options, name, "uploading"))
		return err
	})
}

// ImportSnapshot stores what ExportSnapshot wrote. A snapshot that is damaged, newer, or for a CPU that this host
// cannot stand in for is refused, and changes nothing. One from another home loses its access to host ports and to
// addresses that are not public, since its maker has no say over this host's network.
func (m *Manager) ImportSnapshot(ctx context.Context, r io.Reader, name string) (Snapshot, error) {
	return m.importSnapshot(ctx, name, func(context.Context) (io.ReadCloser, error) { return io.NopCloser(r), nil })
}

// PullSnapshot is ImportSnapshot from a registry.
func (m *Manager) PullSnapshot(ctx context.Context, ref, name string, options RegistryOptions) (Snapshot, error) {
	return m.importSnapshot(ctx, name, func(ctx context.Context) (io.ReadCloser, error) {
		return oci.Pull(ctx, ref, m.forSnapshot(options, name, "downloading"))
	})
}

func (m *Manager) forSnapshot(o RegistryOptions, name, stage string) oci.Options {
	options := oci.Options{Login: (*image.Login)(o.Login), TempDir: m.path(scratchDir)}
	if o.Progress != nil {
		options.Progress = func(done, total int64) { o.Progress(Progress{ID: name, Stage: stage, Done: done, Total: total}) }
	}
	return options
}

func (m *Manager) importSnapshot(ctx context.Context, name string, open func(context.Context) (io.ReadCloser, error)) (Snapshot, error) {
	return within(ctx, m, func(ctx context.Context) (Snapshot, error) {
		key, err := m.newSnapshotKey(name)
		if err != nil {
			return Snapshot{}, err
		}
		stream, err := open(ctx)
		if err != nil {
			return Snapshot{}, err
		}
		defer stream.Close()
		var about snapshotRecord
		vet := func(blobs map[string][]byte, sizes map[string]int64) (err error) {
			if about, err = parseSnapshot(func(name string) []byte { return blobs[name] }, sizes); err != nil {
				return err
			}
			if err := vmm.CheckState(blobs[stateBlob]); err != nil || about.Origin == m.origin {
				return err
			}
			return restrictNetwork(blobs, about)
		}
		info, err := m.chunks.Import(ctx, key, stream, snapshot.ImportOptions{Vet: vet})
		if err != nil {
			return Snapshot{}, err
		}
		return about.describe(info), nil
	})
}

// restrictNetwork rewrites a foreign snapshot so that it can reach no more than the public internet.
func restrictNetwork(blobs map[string][]byte, about snapshotRecord) (err error) {
	about.Rules = about.Rules.PublicOnly()
	if blobs[sandboxBlob], err = json.Marshal(about); err != nil {
		return err
	}
	var machine guestRecord
	if err := records.Decode("the snapshot", blobs[guestBlob], &machine); err != nil {
		return err
	}
	machine.Network = network.State{} // it lists the addresses that allowed names led to
	blobs[guestBlob], err = json.Marshal(machine)
	return err
}
