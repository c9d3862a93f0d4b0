package assemble

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/setup/debs"
	"github.com/kosa8-vmm/kosa8/internal/setup/distrokernel"
	"github.com/kosa8-vmm/kosa8/internal/setup/initramfs"
)

const noticeDir = "licenses"

// guestModules are the drivers that a sandbox needs. "?" marks those that not every kernel has as a module.
var guestModules = []string{
	"pvpanic_mmio?", "vmgenid?", "virtio_mmio", "virtio_blk", "virtio_net", "virtio_rng", "virtio_balloon?",
	"vmw_vsock_virtio_transport", "crc32c_generic?", "ext4", "overlay", "erofs", "inet_diag", "tcp_diag",
}

const noVMGenID = "VMGenID. The agent still reseeds every fork, but copies of a guest too busy to freeze may draw " +
	"the same random numbers until it does. Debian's 6.12 kernels lack nothing"

// installed is where this machine's own kernel and BusyBox are. Tests move it.
var installed = "/"

// A part is the kernel or BusyBox.
type part struct {
	name  string
	data  []byte
	tree  string // where it came from, for its licence and source code; may be ""
	lacks string // what sandboxes must do without, if anything

	release string // of a kernel
	modules []initramfs.Module
	spare   []initramfs.Module
}

// A reader finds a part in a tree laid out as / is.
type reader func(tree string) (part, error)

func (o Options) kernel(ctx context.Context, work string) (part, error) {
	read := func(tree string) (k part, err error) {
		found, err := distrokernel.Find(tree)
		if err != nil {
			return k, err
		}
		if !found.AtLeast(6, 1) {
			return k, fault.New(fault.Incompatible, "kernel %s is older than 6.1", found.Release)
		}
		if err := distrokernel.CheckBootsOn(runtime.GOOS, found.Release); err != nil && o.Arch == "arm64" {
			return k, err
		}
		k = part{name: "Linux " + found.Release, tree: tree, release: found.Release}
		if k.data, err = found.Image(o.Arch); err == nil {
			k.modules, err = found.Modules(guestModules...)
		}
		if err == nil {
			k.spare, err = found.Modules(spareModules()...)
		}
		// On arm64 the device is in the device tree, where Linux looks for it only since 6.10.
		if _, absent := found.Modules("vmgenid"); absent != nil || o.Arch == "arm64" && !found.AtLeast(6, 10) {
			k.lacks = noVMGenID
		}
		return k, err
	}
	if len(o.Kernel) == 0 {
		return o.fromSystem(ctx, debs.GuestKernel(o.Arch), read, "kernel", "--kernel")
	}
	if info, err := os.Stat(o.Kernel[0]); err == nil && info.IsDir() && len(o.Kernel) == 1 {
		return read(o.Kernel[0])
	}
	return o.fromPackages(ctx, filepath.Join(work, "kernel"), read, o.Kernel...)
}

func (o Options) busybox(ctx context.Context, work string) (part, error) {
	read := func(tree string) (part, error) {
		path, err := debs.FindBusybox(tree)
		if err != nil {
			return part{}, err
		}
		program, err := readStatic(path, o.Arch)
		return part{name: "BusyBox", data: program, tree: tree}, err
	}
	if o.Busybox == "" {
		return o.fromSystem(ctx, debs.Busybox(o.Arch), read, "static BusyBox", "--busybox")
	}
	if !isURL(o.Busybox) && !strings.HasSuffix(o.Busybox, ".deb") {
		program, err := readStatic(o.Busybox, o.Arch)
		return part{name: "BusyBox", data: program}, err
	}
	return o.fromPackages(ctx, filepath.Join(work, "busybox"), read, o.Busybox)
}

// fromSystem reads a part from the mirror's packages. Without a mirror it reads apt's, or else what is installed.
func (o Options) fromSystem(ctx context.Context, r debs.Request, read reader, what, flag string) (p part, err error) {
	r.Mirror, r.Refresh, r.Progress = o.mirror, o.Refresh, o.Progress
	r.Check = func(tree string) (bool, error) {
		p, err := read(tree)
		return p.lacks == "", err
	}
	tree, fetchErr := debs.Fetch(ctx, r)
	if fetchErr == nil {
		if p, fetchErr = read(tree); fetchErr != nil && !o.Refresh {
			// The cache is damaged, or was filled by a kosa8 that asked for less.
			o.Refresh = true
			if fetchErr = os.RemoveAll(tree); fetchErr == nil {
				return o.fromSystem(ctx, r, read, what, flag)
			}
		}
	}
	if fetchErr == nil || o.mirror != nil || ctx.Err() != nil {
		return p, fetchErr
	}
	if p, err = read(installed); err != nil {
		return p, fault.New(fault.Unavailable, "no suitable %s: give a Debian mirror with --mirror, or a package "+
			"with %s\nfrom apt: %w\ninstalled here: %w", what, flag, fetchErr, err)
	}
	o.Progress(fmt.Sprintf("using the installed %s (%v)", what, fetchErr))
	return p, nil
}

func isURL(source string) bool {
	return strings.HasPrefix(source, "https://") || strings.HasPrefix(source, "http://")
}

// fromPackages unpacks files and URLs into tree, and reads a part from there.
func (o Options) fromPackages(ctx context.Context, tree string, read reader, packages ...string) (part, error) {
	if err := os.Mkdir(tree, 0o700); err != nil {
		return part{}, err
	}
	for _, source := range packages {
		if isURL(source) {
			deb, shown, err := o.Get(ctx, source)
			if err != nil {
				return part{}, err
			}
			if err := debs.Unpack(bytes.NewReader(deb), tree); err != nil {
				return part{}, fmt.Errorf("%s: %w", shown, err)
			}
		} else if err := debs.UnpackFile(source, tree); errors.Is(err, os.ErrNotExist) {
			return part{}, fault.New(fault.NotFound, "no such package: %w", err)
		} else if err != nil {
			return part{}, err
		}
	}
	return read(tree)
}

// notices returns the licences of the parts, and a README that says where their source code is.
func notices(parts ...part) (map[string][]byte, error) {
	files := map[string][]byte{}
	readme := "The guest agent (/init in the initramfs) is part of kosa8, under the Apache License 2.0.\n" +
		"Linux and BusyBox are unmodified, under the GNU General Public License, version 2.\n"
	if text, err := os.ReadFile("/usr/share/common-licenses/GPL-2"); err == nil {
		files[noticeDir+"/GPL-2"] = text
	}
	for _, p := range parts {
		sources, err := os.ReadFile(filepath.Join(p.tree, debs.SourcesFile))
		if p.tree == "" || err != nil {
			readme += fmt.Sprintf("\n%s was taken from files on the machine that made this bundle. "+
				"Their distributor has its source code.\n", p.name)
			continue
		}
		readme += fmt.Sprintf("\n%s comes from these packages. Their distribution has the source code "+
			"(Debian keeps every\nversion at https://snapshot.debian.org/):\n%s", p.name, sources)
		packages, _ := os.ReadDir(filepath.Join(p.tree, "usr/share/doc")) // there may be none
		for _, pkg := range packages {
			text, err := os.ReadFile(filepath.Join(p.tree, "usr/share/doc", pkg.Name(), "copyright"))
			if err == nil {
				files[noticeDir+"/"+pkg.Name()+".copyright"] = text
			} else if pkg.IsDir() && !errors.Is(err, os.ErrNotExist) {
				return nil, err
			}
		}
	}
	files[noticeDir+"/README"] = []byte(readme)
	return files, nil
}
