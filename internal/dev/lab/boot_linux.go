package lab

import (
	"bytes"
	"context"
	"debug/elf"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"strings"

	"github.com/kosa8-vmm/kosa8/internal/base/atomicfile"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/setup/debs"
	"github.com/kosa8-vmm/kosa8/internal/setup/distrokernel"
	"github.com/kosa8-vmm/kosa8/internal/setup/initramfs"
)

// Prepare fetches the kernel of a lab, unless it is cached. Run does so too.
func Prepare(ctx context.Context, o Options) error {
	if err := o.check(); err != nil {
		return err
	}
	_, _, err := o.bootFiles(ctx)
	return err
}

// bootFiles returns the path of the kernel, and the initramfs without /init.
func (o *Options) bootFiles(ctx context.Context) (kernel string, archive []byte, err error) {
	request := debs.HostKernel(o.Arch)
	if o.Kernel != "" {
		request.Name, request.Candidates = request.Name+"-"+o.Kernel, []string{o.Kernel}
	}
	tree, err := o.fetch(ctx, request)
	if err != nil {
		return "", nil, err
	}
	names := []string{"virtio_pci", "virtio_console", "9pnet_virtio", "9p", "overlay"}
	if o.Arch == "amd64" {
		names = append(names, "kvm_amd")
	}
	if o.disk != nil {
		names = append(names, "virtio_blk", "crc32c_generic?", "ext4")
	}
	if o.Network {
		names = append(names, "virtio_net")
	}
	found, err := distrokernel.Find(tree)
	if err != nil {
		return "", nil, fmt.Errorf("%s: %w", tree, err)
	}

	// Unpacking here is many times faster than under emulation, and is done once.
	kernel = filepath.Join(tree, "lab-kernel")
	if err := keep(kernel, func() ([]byte, error) { return found.Image(o.Arch) }); err != nil {
		return "", nil, err
	}
	modules := filepath.Join(tree, "lab-"+strings.Join(names, "+"))
	err = keep(modules, func() ([]byte, error) {
		list, err := found.Modules(names...)
		if err != nil {
			return nil, err
		}
		return initramfs.Build(nil, list)
	})
	if err != nil {
		return "", nil, err
	}
	archive, err = os.ReadFile(modules)
	return kernel, archive, err
}

func (o *Options) fetch(ctx context.Context, r debs.Request) (string, error) {
	r.Progress = o.Progress
	return debs.Fetch(ctx, r)
}

// keep makes a file unless it exists.
func keep(path string, contents func() ([]byte, error)) error {
	if _, err := os.Stat(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	data, err := contents()
	if err != nil {
		return err
	}
	return atomicfile.Write(path, data)
}

// programs returns the part of the initramfs that holds /init and what it needs.
func (o *Options) programs(ctx context.Context) ([]byte, error) {
	paths := map[string]string{}
	var err error
	if o.Arch == runtime.GOARCH {
		err = addSelf(paths)
	} else {
		err = o.addForeign(ctx, paths)
	}
	if err != nil {
		return nil, err
	}
	files := map[string][]byte{}
	for inside, outside := range paths {
		if files[inside], err = os.ReadFile(outside); err != nil {
			return nil, err
		}
	}
	return initramfs.Build(files, nil)
}

// addSelf adds this program and, if it was built with cgo, its loader and libraries.
func addSelf(paths map[string]string) error {
	const self = "/proc/self/exe"
	paths["/init"] = self
	program, err := elf.Open(self)
	if err != nil {
		return err
	}
	defer program.Close()
	for _, segment := range program.Progs {
		if segment.Type == elf.PT_INTERP {
			name, err := io.ReadAll(segment.Open())
			if err != nil {
				return err
			}
			loader := string(bytes.TrimRight(name, "\x00"))
			paths[loader] = loader
		}
	}
	mappings, err := os.ReadFile("/proc/self/maps")
	for _, word := range strings.Fields(string(mappings)) {
		if strings.HasPrefix(word, "/") && strings.Contains(filepath.Base(word), ".so.") {
			paths[word] = word
		}
	}
	return err
}

// addForeign adds this program's twin for the lab's architecture, and BusyBox in place of the outer programs.
func (o *Options) addForeign(ctx context.Context, paths map[string]string) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	twin := filepath.Join(filepath.Dir(self), "kosa8-lab-"+o.Arch)
	if _, err := os.Stat(twin); err != nil {
		return fault.New(fault.Unavailable, "an %s lab needs its init: run `make build`, "+
			"or `CGO_ENABLED=0 GOARCH=%[1]s go build -o %s ./cmd/kosa8-lab`", o.Arch, twin)
	}
	paths["/init"] = twin
	tree, err := o.fetch(ctx, debs.Busybox(o.Arch))
	if err != nil {
		return err
	}
	paths["/busybox"], err = debs.FindBusybox(tree)
	return err
}
