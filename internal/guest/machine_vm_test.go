//go:build vm

package guest_test

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"sync"
	"testing"

	"github.com/kosa8-vmm/kosa8/cow"
	"github.com/kosa8-vmm/kosa8/internal/dev/testimage"
	"github.com/kosa8-vmm/kosa8/internal/dev/vmtest"
	"github.com/kosa8-vmm/kosa8/internal/guest"
	"github.com/kosa8-vmm/kosa8/internal/storage/ext4"
	"github.com/kosa8-vmm/kosa8/internal/storage/image"
	"github.com/kosa8-vmm/kosa8/vmm"
)

const (
	lastSlot   = guest.MaxImages - 1
	deviceSize = 16 << 40
)

// shared is the one guest that a test run boots. Every test works on forks of it.
var shared checkpoints

type checkpoints struct {
	once     sync.Once
	booted   *vmm.Checkpoint // nothing is mounted
	template *vmm.Checkpoint // the main container runs
	cleanups []func() error
}

func TestMain(m *testing.M) {
	m.Run()
	for _, cleanup := range slices.Backward(shared.cleanups) {
		if err := cleanup(); err != nil {
			fmt.Fprintln(os.Stderr, "cleaning up:", err)
			os.Exit(1)
		}
	}
}

// box is a machine and the client of its agent.
type box struct {
	*guest.Client
	machine *vmm.Machine
	t       *testing.T
	ctx     context.Context
}

func attach(t *testing.T, machine *vmm.Machine) *box {
	ctx, cancel := context.WithTimeout(context.Background(), testTimeout)
	b := &box{guest.NewClient(machine.Dial), machine, t, ctx}
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("the console ends:\n%s", machine.ConsoleTail())
		}
		cancel()
		if err := errors.Join(b.Close(), machine.Close()); err != nil {
			t.Error(err)
		}
	})
	return b
}

func templates(t *testing.T) *checkpoints {
	t.Helper()
	shared.once.Do(func() { boot(t) })
	if shared.template == nil {
		t.Fatal("the guest did not boot")
	}
	return &shared
}

func newBox(t *testing.T) *box {
	t.Helper()
	return forkOf(t, templates(t).template, guest.Wake{Identity: guest.Identity{Name: "test"}})
}

// forkOf does not wait for the wake, so every test's first request is sent along with it.
func forkOf(t *testing.T, checkpoint *vmm.Checkpoint, wake guest.Wake) *box {
	t.Helper()
	machines, err := checkpoint.Fork(1)
	if err != nil {
		t.Fatal(err)
	}
	b := attach(t, machines[0])
	b.must(errors.Join(b.Wake(b.ctx, wake), b.machine.Resume()))
	return b
}

func (b *box) checkpoint() *vmm.Checkpoint {
	b.t.Helper()
	b.must(b.Hold(b.ctx))
	checkpoint, err := b.machine.Checkpoint(nil)
	b.must(errors.Join(err, b.Release()))
	return checkpoint
}

func (b *box) fork(wake guest.Wake) *box {
	b.t.Helper()
	checkpoint := b.checkpoint()
	defer checkpoint.Close()
	return forkOf(b.t, checkpoint, wake)
}

// restart gives the disk, as it is now, to a guest that has mounted nothing.
func (b *box) restart() *box {
	b.t.Helper()
	disk, err := b.machine.Disk(0).Writable.Fork()
	b.must(errors.Join(err, b.machine.Close()))
	next := forkOf(b.t, shared.booted, guest.Wake{Identity: guest.Identity{Name: "restarted", Hostname: "restarted"}})
	old, err := next.machine.SetDisk(0, vmm.Disk{Writable: disk})
	b.must(err)
	b.must(errors.Join(old.Writable.Close(), next.Mount(next.ctx)))
	return next
}

func boot(t *testing.T) {
	keep := func(cleanup func() error, err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		shared.cleanups = append(shared.cleanups, cleanup)
	}
	dir, err := os.MkdirTemp("", "kosa8-guest")
	keep(func() error { return os.RemoveAll(dir) }, errors.Join(err, vmm.Check()))
	disks, err := cow.OpenDiskStore(dir)
	keep(disks.Close, err)
	disk, err := disks.New(1 << 30)
	keep(disk.Close, err)

	bundle := vmtest.Bundle(t)
	convert := func(files ...testimage.File) []byte {
		file := testimage.Convert(t, testimage.Build(t, "oci-archive:"+bundle.BuiltinImage(), image.Config{}, files))
		data, err := io.ReadAll(io.NewSectionReader(file, 0, file.Size))
		if err != nil {
			t.Fatal(err)
		}
		return data
	}
	images := imageDisk{
		0: convert(
			testimage.File{Header: tar.Header{Name: "fixture/sub/file"}},
			testimage.File{Header: tar.Header{Name: "fixture-file"}},
			testimage.File{
				Header: tar.Header{
					Name:     "etc/resolv.conf",
					Typeflag: tar.TypeSymlink,
					Linkname: "../run/missing/resolv.conf",
				},
			},
		),
		lastSlot: convert(testimage.File{Header: tar.Header{Name: "workspace/seed"}, Body: "from the image\n"}),
	}
	if err := ext4.Format(disk, disk.Size()); err != nil {
		t.Fatal(err)
	}
	machine, err := vmm.Boot(t.Context(), vmm.Config{
		Kernel:    bundle.Kernel(),
		Initramfs: bundle.Initramfs(),
		Cmdline:   guest.Cmdline,
		CPUs:      2,
		Memory:    512 << 20,
		Network:   true,
		Disks: []vmm.Disk{
			{Writable: disk, Size: deviceSize},
			{ReadOnly: images, Size: deviceSize, Protected: true},
		},
	})
	if err != nil {
		t.Fatal(err)
	}
	b := attach(t, machine)
	info, err := b.Ready(b.ctx)
	if b.must(err); info.Kernel != bundle.KernelRelease {
		t.Errorf("the guest runs %q, and the bundle has %q", info.Kernel, bundle.KernelRelease)
	}
	shared.booted = b.checkpoint()
	keep(shared.booted.Close, nil)

	b.must(b.SetIdentity(b.ctx, guest.Identity{Name: "template", Hostname: "template"}))
	b.must(b.Mount(b.ctx))
	b.must(b.StartContainer(b.ctx, guest.Container{ID: guest.MainContainer, Env: []string{"FROM_IMAGE=yes"}}))
	b.sh("cat /bin/busybox >/dev/null")
	shared.template = b.checkpoint()
	keep(shared.template.Close, nil)
	b.must(machine.Close())
}

// imageDisk holds images by slot.
type imageDisk map[int][]byte

func (d imageDisk) ReadAt(p []byte, offset int64) (int, error) {
	clear(p)
	for slot, image := range d {
		if at := offset - guest.ImageOffset(slot); at >= 0 && at < int64(len(image)) {
			copy(p, image[at:])
		}
	}
	return len(p), nil
}
