package assemble

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/setup/debs"
	"github.com/kosa8-vmm/kosa8/internal/setup/distrokernel"
	"github.com/kosa8-vmm/kosa8/internal/setup/initramfs"
)

const noticeDir = "licenses"

// guestModules are the drivers that a sandbox needs. "?" marks those that not every kernel has as a module.
var guestModules = []string{
	"pvpanic_mmio?", "vmgenid?", "virtio_mmio", "virtio_blk", "virtio_net", "virtio_rng",
	"vmw_vsock_virtio_transport", "crc32c_generic?", "ext4", "overlay", "erofs", "inet_diag", "tcp_diag",
}

const noVMGenID = "VMGenID. The agent still reseeds every fork, but copies of a guest too busy to freeze may draw " +
	"the same random numbers until it does. Debian's 6.12 kernels lack nothing"

// installed is where this machine's own kernel and BusyBox are. Tests move it.
var installed = "/"

// origin is where a part came from, for its licence and source code.
type origin struct {
	part  string
	tree  string // holds the part; may be ""
	lacks string // what sandboxes must do without, if anything
}

func (o origin) ideal() bool { return o.lacks == "" }

type kernel struct {
	origin
	release string
	image   []byte
	modules []initramfs.Module
}

type busybox struct {
	origin
	program []byte
}

func (o Options) kernel(ctx context.Context, work string) (kernel, error) {
	read := func(tree string) (k kernel, err error) {
		found, err := distrokernel.Find(tree)
		if err != nil {
			return k, err
		}
		if !found.AtLeast(6, 1) {
			return k, fault.New(fault.Incompatible, "kernel %s is older than 6.1", found.Release)
		}
		k = kernel{origin: origin{part: "Linux " + found.Release, tree: tree}, release: found.Release}
		if k.image, err = found.Image(o.Arch); err == nil {
			k.modules, err = found.Modules(guestModules...)
		}
		// On arm64 the device is in the device tree, where Linux looks for it only since 6.10.
		if _, absent := found.Modules("vmgenid"); absent != nil || o.Arch == "arm64" && !found.AtLeast(6, 10) {
			k.lacks = noVMGenID
		}
		return k, err
	}
	if len(o.Kernel) == 0 {
		return fromSystem(ctx, o, debs.GuestKernel(o.Arch), read, "kernel", "--kernel")
	}
	if info, err := os.Stat(o.Kernel[0]); err == nil && info.IsDir() && len(o.Kernel) == 1 {
		return read(o.Kernel[0])
	}
	tree := filepath.Join(work, "kernel")
	if err := o.unpack(ctx, tree, o.Kernel...); err != nil {
		return kernel{}, err
	}
	return read(tree)
}

func (o Options) busybox(ctx context.Context, work string) (busybox, error) {
	read := func(tree string) (busybox, error) {
		path, err := debs.FindBusybox(tree)
		if err != nil {
			return busybox{}, err
		}
		program, err := readStatic(path, o.Arch)
		return busybox{origin{part: "BusyBox", tree: tree}, program}, err
	}
	if o.Busybox == "" {
		return fromSystem(ctx, o, debs.Busybox(o.Arch), read, "static BusyBox", "--busybox")
	}
	if !isURL(o.Busybox) && !strings.HasSuffix(o.Busybox, ".deb") {
		program, err := readStatic(o.Busybox, o.Arch)
		return busybox{origin{part: "BusyBox"}, program}, err
	}
	tree := filepath.Join(work, "busybox")
	if err := o.unpack(ctx, tree, o.Busybox); err != nil {
		return busybox{}, err
	}
	return read(tree)
}

// fromSystem reads a part from the mirror's packages. Without a mirror it reads apt's, or else what is installed.
func fromSystem[T interface{ ideal() bool }](
	ctx context.Context, o Options, r debs.Request, read func(tree string) (T, error), what, flag string,
) (part T, err error) {
	r.Mirror, r.Refresh, r.Progress = o.mirror, o.Refresh, o.Progress
	r.Check = func(tree string) (bool, error) {
		part, err := read(tree)
		return part.ideal(), err
	}
	tree, fetchErr := debs.Fetch(ctx, r)
	if fetchErr == nil {
		if part, fetchErr = read(tree); fetchErr != nil && !o.Refresh {
			// The cache is damaged, or was filled by a kosa8 that asked for less.
			o.Refresh = true
			if fetchErr = os.RemoveAll(tree); fetchErr == nil {
				return fromSystem(ctx, o, r, read, what, flag)
			}
		}
	}
	if fetchErr == nil || o.mirror != nil || ctx.Err() != nil {
		return part, fetchErr
	}
	if part, err = read(installed); err != nil {
		return part, fault.New(fault.Unavailable, "no suitable %s: give a Debian mirror with --mirror, or a package "+
			"with %s\nfrom apt: %w\ninstalled here: %w", what, flag, fetchErr, err)
	}
	o.Progress(fmt.Sprintf("using the installed %s (%v)", what, fetchErr))
	return part, nil
}

func isURL(source string) bool {
	return strings.HasPrefix(source, "https://") || strings.HasPrefix(source, "http://")
}

func (o Options) unpack(ctx context.Context, tree string, packages ...string) error {
	if err := os.Mkdir(tree, 0o700); err != nil {
		return err
	}
	for _, source := range packages {
		if isURL(source) {
			if err := o.download(ctx, source, tree); err != nil {
				return err
			}
		} else if err := debs.UnpackFile(source, tree); errors.Is(err, os.ErrNotExist) {
			return fault.New(fault.NotFound, "no such package: %w", err)
		} else if err != nil {
			return err
		}
	}
	return nil
}

func (o Options) download(ctx context.Context, source, tree string) error {
	deb, shown, err := o.Get(ctx, source)
	if err != nil {
		return err
	}
	if err := debs.Unpack(bytes.NewReader(deb), tree); err != nil {
		return fmt.Errorf("%s: %w", shown, err)
	}
	return nil
}

// notices returns the licences of the parts, and a README that says where their source code is.
func notices(origins ...origin) (map[string][]byte, error) {
	files := map[string][]byte{}
	readme := "The guest agent (/init in the initramfs) is part of kosa8, under the Apache License 2.0.\n" +
		"Linux and BusyBox are unmodified, under the GNU General Public License, version 2.\n"
	if text, err := os.ReadFile("/usr/share/common-licenses/GPL-2"); err == nil {
		files[noticeDir+"/GPL-2"] = text
	}
	for _, origin := range origins {
		sources, err := os.ReadFile(filepath.Join(origin.tree, debs.SourcesFile))
		if origin.tree == "" || err != nil {
			readme += fmt.Sprintf("\n%s was taken from files on the machine that made this bundle. Their distributor has its source code.\n", origin.part)
			continue
		}
		readme += fmt.Sprintf("\n%s comes from these packages. Their distribution has the source code (Debian keeps every\nversion at https://snapshot.debian.org/):\n%s", origin.part, sources)
		packages, _ := os.ReadDir(filepath.Join(origin.tree, "usr/share/doc")) // there may be none
		for _, pkg := range packages {
			text, err := os.ReadFile(filepath.Join(origin.tree, "usr/share/doc", pkg.Name(), "copyright"))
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
