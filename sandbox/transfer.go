package sandbox

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"hash"
	"io"
	"os"
	"slices"
	"strings"

	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/atomicfile"
	"github.com/kosa8-vmm/kosa8/internal/network"
	"github.com/kosa8-vmm/kosa8/internal/network/netrule"
	"github.com/kosa8-vmm/kosa8/internal/storage/image"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/records"
	"github.com/kosa8-vmm/kosa8/snapshot"
	"github.com/kosa8-vmm/kosa8/snapshot/oci"
)

// SecretsWarning is what to tell a user who exports or pushes a snapshot.
const SecretsWarning = types.SecretsWarning

// ExportSnapshot writes a snapshot as one stream. See SecretsWarning.
func (m *Manager) ExportSnapshot(ctx context.Context, name string, w io.Writer) error {
	return m.export(ctx, name, func(_ context.Context, write func(io.Writer) error) error { return write(w) })
}

// PushSnapshot uploads a snapshot to a registry as an OCI artifact. See SecretsWarning.
func (m *Manager) PushSnapshot(ctx context.Context, name, ref string, options RegistryOptions) error {
	return m.export(ctx, name, func(ctx context.Context, write func(io.Writer) error) error {
		_, err := oci.Push(ctx, ref, write, m.forSnapshot(options, name, "uploading"))
		return err
	})
}

// export keeps a receipt for the very bytes that leave. Nothing in them could prove where they came from.
func (m *Manager) export(ctx context.Context, name string,
	send func(ctx context.Context, write func(io.Writer) error) error) error {
	return m.do(ctx, func(ctx context.Context) error {
		from, err := m.openSnapshot(name)
		if err != nil {
			return err
		}
		defer from.Close()
		return send(ctx, func(w io.Writer) error {
			sum := sha256.New()
			if err := from.Export(ctx, io.MultiWriter(w, sum)); err != nil {
				return err
			}
			// An export is one way to get work off a full disk.
			err := os.MkdirAll(m.path(exportsDir), 0o700)
			if err == nil {
				err = atomicfile.Write(m.receipt(sum), nil)
			}
			m.logErr("keep an export's receipt", err)
			return nil
		})
	})
}

func (m *Manager) receipt(export hash.Hash) string {
	return m.path(exportsDir, hex.EncodeToString(export.Sum(nil)))
}

// exported reports whether the bytes that were summed came from this home. An older release kept no receipts, but a
// snapshot that is still in the store gives the same bytes again. Only one with the same record can, and
// that is slow, so it is tried only with search.
func (m *Manager) exported(ctx context.Context, sum hash.Hash, record []byte, search bool) bool {
	if _, err := os.Stat(m.receipt(sum)); err == nil || !search {
		return err == nil
	}
	return slices.ContainsFunc(m.chunks.List(snapshot.Snapshots), func(info snapshot.Info) bool {
		own, err := m.chunks.Get(info.Key)
		if err != nil {
			return false
		}
		defer own.Close()
		again := sha256.New()
		return bytes.Equal(own.Blob(sandboxBlob), record) && own.Export(ctx, again) == nil &&
			bytes.Equal(again.Sum(nil), sum.Sum(nil))
	})
}

// ImportSnapshot stores what ExportSnapshot wrote. A snapshot that is damaged, newer, or for a CPU that this host
// cannot stand in for is refused, and changes nothing. Unless this home exported those very bytes, it loses its access
// to host ports and to addresses that are not public, since its maker has no say over this host's network.
// It always loses its secrets, which Restore can grant again.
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
	options := oci.Options{Login: (*image.Login)(o.Login), TempDir: m.path(scratchDir), PublicOnly: o.PublicOnly}
	if o.Progress != nil {
		options.Progress = func(done, total int64) {
			o.Progress(Progress{ID: name, Stage: stage, Done: done, Total: total})
		}
	}
	return options
}

const restrictedWarning = "this home has no receipt for the snapshot, so its host ports and address rules were " +
	"dropped; give them again when you restore it"

func (m *Manager) importSnapshot(ctx context.Context, name string,
	open func(context.Context) (io.ReadCloser, error)) (Snapshot, error) {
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
		sum, restricted := sha256.New(), false
		defer m.pacer.Hurry()()
		info, err := m.chunks.Import(ctx, key, io.TeeReader(stream, sum), snapshot.ImportOptions{
			Vet: func(blobs map[string][]byte, sizes map[string]int64) (err error) {
				about, err = vetSnapshot(func(name string) []byte { return blobs[name] }, sizes)
				return err
			},
			Finish: func(blobs map[string][]byte) (err error) {
				opensHost := len(about.Rules.HostPorts) > 0 || slices.ContainsFunc(about.Rules.Allow, netrule.IsAddress)
				if !m.exported(ctx, sum, blobs[sandboxBlob], opensHost || len(about.Rules.Allow) > 0) {
					restricted = opensHost
					return restrictNetwork(blobs, about)
				}
				if len(about.Rules.Secrets) > 0 {
					about.Rules.Secrets = nil
					blobs[sandboxBlob], err = json.Marshal(about)
				}
				return err
			},
		})
		if err != nil {
			return Snapshot{}, err
		}
		result := about.describe(info)
		if restricted {
			result.Warning = strings.TrimSuffix(restrictedWarning+"; "+result.Warning, "; ")
		}
		return result, nil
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
