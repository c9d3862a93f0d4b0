package sandbox

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io"
	"slices"
	"strconv"
	"time"

	"github.com/kosa8-vmm/kosa8/cow"
	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/phase"
	"github.com/kosa8-vmm/kosa8/internal/guest"
	"github.com/kosa8-vmm/kosa8/internal/storage/image"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/history"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/records"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/registry"
	"github.com/kosa8-vmm/kosa8/snapshot"
	"github.com/kosa8-vmm/kosa8/vmm"
)

// What a snapshot holds besides the parts of every stored machine.
const (
	sandboxBlob = "sandbox"
	diskStream  = "disk"
)

func imageStream(slot int) string { return "image-" + strconv.Itoa(slot) }

// snapshotRecord is a snapshot's account of the sandbox that it was made from.
type snapshotRecord struct {
	Version int `json:"version"`
	spec
	Created    time.Time     `json:"created"`
	Generation int           `json:"generation"`
	Ports      []Port        `json:"ports,omitempty"`
	Images     []image.Image `json:"images"` // by slot
	Unquiesced bool          `json:"unheld,omitempty"`
}

func snapshotKey(name string) (snapshot.Key, error) {
	return snapshot.Key{Namespace: snapshot.Snapshots, Name: name}, registry.CheckName("snapshot", name)
}

// newSnapshotKey spares the work of making a snapshot whose name is taken. The store has the last word.
func (m *Manager) newSnapshotKey(name string) (snapshot.Key, error) {
	key, err := snapshotKey(name)
	if err != nil {
		return key, err
	}
	if _, err := m.chunks.Stat(key); fault.CodeOf(err) != fault.NotFound {
		return key, fault.New(fault.Exists,
			"a snapshot named %s exists already; remove it or choose another name", name)
	}
	return key, nil
}

func (m *Manager) openSnapshot(name string) (*snapshot.Snapshot, error) {
	key, err := snapshotKey(name)
	if err != nil {
		return nil, err
	}
	return m.chunks.Get(key)
}

// wholeFile presents an image as a stream.
type wholeFile struct{ *image.File }

func (f wholeFile) Size() int64                    { return f.File.Size }
func (f wholeFile) Extents() ([]cow.Extent, error) { return []cow.Extent{{Length: f.File.Size}}, nil }

func (s *sandbox) Snapshot(ctx context.Context, name string) (Snapshot, error) {
	m := s.m
	return within(ctx, m, func(ctx context.Context) (Snapshot, error) {
		key, err := m.newSnapshotKey(name)
		if err != nil {
			return Snapshot{}, err
		}
		stored, _, err := s.storeSnapshot(ctx, key, "")
		return stored, err
	})
}

// storeSnapshot also returns the sandbox's record as of that instant. extraImage, if given, gets a slot in the copy.
func (s *sandbox) storeSnapshot(ctx context.Context, key snapshot.Key, extraImage string) (Snapshot, record, error) {
	m := s.m
	snap, r, err := s.capture(ctx, nil)
	if err != nil {
		return Snapshot{}, r, err
	}
	defer snap.Release()
	if extraImage != "" {
		if snap.Slots, err = withSlot(snap.Slots, extraImage); err != nil {
			return Snapshot{}, r, err
		}
	}
	contents, err := snap.contents()
	if err != nil {
		return Snapshot{}, r, err
	}
	table, err := m.imagePool.Table(snap.Slots)
	if err != nil {
		return Snapshot{}, r, err
	}
	about := snapshotRecord{
		Version: records.Version, spec: r.spec, Created: time.Now(),
		Generation: r.Generation, Ports: ports(unbound(r.Ports)), Unquiesced: snap.unquiesced,
	}
	for slot, file := range table {
		contents.Streams[imageStream(slot)] = wholeFile{file}
		about.Images = append(about.Images, file.Image)
	}
	contents.Streams[diskStream] = snap.vm.Disk(dataDisk).Writable
	if contents.Blobs[sandboxBlob], err = json.Marshal(about); err != nil {
		return Snapshot{}, r, err
	}
	defer m.pacer.Hurry()()
	info, err := m.chunks.Save(ctx, key, contents)
	if err != nil {
		return Snapshot{}, r, err
	}
	return about.describe(info), r, nil
}

func (r snapshotRecord) describe(info snapshot.Info) Snapshot {
	d := Snapshot{Name: info.Name, Image: r.Image, Created: r.Created, CPUs: r.CPUs, Memory: r.Memory}
	d.Size, d.Stored = info.Size, info.Stored
	if r.Unquiesced {
		d.Warning = history.UnquiescedWarning
	}
	return d
}

// Snapshots lists the snapshots, oldest first.
func (m *Manager) Snapshots() ([]Snapshot, error) {
	return within(context.Background(), m, func(context.Context) ([]Snapshot, error) {
		list := []Snapshot{}
		for _, info := range m.chunks.List(snapshot.Snapshots) {
			switch d, err := m.describeSnapshot(info.Name); {
			case err == nil:
				list = append(list, d)
			case fault.CodeOf(err) != fault.NotFound:
				list = append(list, Snapshot{Name: info.Name, Created: info.Created, Error: err.Error()})
			}
		}
		return list, nil
	})
}

func (m *Manager) describeSnapshot(name string) (Snapshot, error) {
	from, err := m.openSnapshot(name)
	if err != nil {
		return Snapshot{}, err
	}
	defer from.Close()
	var about snapshotRecord
	err = records.Decode("the snapshot", from.Blob(sandboxBlob), &about)
	return about.describe(from.Info()), err
}

// RemoveSnapshot deletes a snapshot. Sandboxes restored from it are not affected.
func (m *Manager) RemoveSnapshot(name string) error {
	return m.do(context.Background(), func(context.Context) error {
		key, err := snapshotKey(name)
		if err != nil {
			return err
		}
		defer m.garbage.Store(true)
		return m.chunks.Remove(key)
	})
}

// parseSnapshot checks that a snapshot's description is whole, and agrees with its streams and its machine.
func parseSnapshot(blob func(string) []byte, sizes map[string]int64) (about snapshotRecord, _ error) {
	var machine guestRecord
	if err := records.Decode("the snapshot", blob(sandboxBlob), &about); err != nil {
		return about, err
	}
	if err := records.Decode("the snapshot", blob(guestBlob), &machine); err != nil {
		return about, err
	}
	images := len(about.Images)
	fits := images > 0 && images <= guest.MaxImages && images == len(machine.Slots) &&
		len(sizes) == images+2 && sizes[memoryStream] == about.Memory && sizes[diskStream] == about.DiskSize &&
		about.Generation >= 0 && !slices.ContainsFunc(about.Ports, func(p Port) bool { return p.Host != 0 })
	for slot, img := range about.Images {
		fits = fits && img.Digest == machine.Slots[slot] && img.Size == sizes[imageStream(slot)]
	}
	err := errors.Join(about.check(), checkPorts(about.Ports))
	if !fits || !about.describes(blob(stateBlob)) {
		err = errors.New("its parts do not agree")
	}
	if err != nil {
		return about, fault.New(fault.Corrupt, "the snapshot is damaged: %w", err)
	}
	return about, nil
}

// describes reports whether a stored machine state is of a sandbox's machine with this shape. Limits and admission go
// by the shape, and the machine by its state.
func (s shape) describes(state []byte) bool {
	type disk struct {
		Size      int64
		Protected bool
	}
	var stored struct {
		Shape struct {
			shape
			Disks               []disk
			Network, Standalone bool
		}
	}
	err := json.Unmarshal(state, &stored)
	machine := stored.Shape
	return err == nil && machine.shape == s && machine.Network && !machine.Standalone &&
		slices.EqualFunc(machine.Disks, machineDisks(nil, nil), func(d disk, want vmm.Disk) bool {
			return d == disk{want.Size, want.Protected}
		})
}

// vetSnapshot also checks that this host can run the machine. That comes first, as a newer state may read otherwise.
func vetSnapshot(blob func(string) []byte, sizes map[string]int64) (snapshotRecord, error) {
	about, err := parseSnapshot(blob, sizes)
	return about, cmp.Or(vmm.CheckState(blob(stateBlob)), err)
}

func validateSnapshot(from *snapshot.Snapshot) (snapshotRecord, error) {
	sizes := map[string]int64{}
	for _, name := range from.Streams() {
		stream, err := from.Stream(name)
		if err != nil {
			return snapshotRecord{}, err
		}
		sizes[name] = stream.Size()
	}
	return vetSnapshot(from.Blob, sizes)
}

// Restore makes a running sandbox from a snapshot. Its published ports get new host ports.
func (m *Manager) Restore(ctx context.Context, snapshotName, name string, options RestoreOptions) (*Sandbox, error) {
	hostPorts, err := portNumbers(options.HostPorts)
	if err := errors.Join(err, types.CheckDuration("TTL", options.TTL)); err != nil {
		return nil, err
	}
	return m.make(ctx, "restore", name, func(ctx context.Context, name string, watch *stopwatch) (*Sandbox, error) {
		from, err := m.openSnapshot(snapshotName)
		if err != nil {
			return nil, err
		}
		defer from.Close()
		if err := vmm.Check(); err != nil {
			return nil, err
		}
		about, err := validateSnapshot(from)
		if err != nil {
			return nil, err
		}
		about.Rules.HostPorts = append(about.Rules.HostPorts, hostPorts...)
		if options.Egress != "" || len(options.EgressAllow) > 0 {
			about.Rules.Egress, about.Rules.Allow = options.Egress, slices.Clone(options.EgressAllow)
		}
		about.Rules.Secrets = distinct(slices.Concat(about.Rules.Secrets, options.Secrets))
		if err := cmp.Or(about.check(), m.secrets.Check(options.Secrets)); err != nil {
			return nil, err
		}
		source, err := m.loadSnapshot(ctx, from, from, about)
		if err != nil {
			return nil, err
		}
		defer source.Release()
		watch.lap("load")
		r := record{spec: about.spec, Name: name, Generation: about.Generation + 1}
		return m.launch(ctx, source.consumeOne, r, Config{Ports: about.Ports, TTL: options.TTL}, watch)
	})
}

// loadSnapshot takes the machine and its disk from one snapshot, and its images from one that may be another.
func (m *Manager) loadSnapshot(ctx context.Context, from, images *snapshot.Snapshot,
	about snapshotRecord) (*memSnapshot, error) {
	phase.Begin(ctx, "loading images and disk")
	for slot, img := range about.Images {
		defer m.imagePool.Pin(img.Digest)()
		stream, err := images.Stream(imageStream(slot))
		if err != nil {
			return nil, err
		}
		if _, err := m.images.Adopt(ctx, img, io.NewSectionReader(stream, 0, img.Size)); err != nil {
			return nil, err
		}
	}
	disk, err := m.disks.New(about.DiskSize)
	if err != nil {
		return nil, err
	}
	if err = from.Load(ctx, diskStream, disk, nil); err == nil {
		err = disk.Flush()
	}
	if err != nil {
		return nil, errors.Join(err, disk.Close())
	}
	return m.load(ctx, from, disk, nil)
}
