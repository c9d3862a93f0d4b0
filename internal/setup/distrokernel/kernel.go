// Package distrokernel reads a distribution's kernel and modules from a tree laid out as / is. It holds no locks.
package distrokernel

import (
	"bytes"
	"debug/elf"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/kosa8-vmm/kosa8/internal/base/decompress"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/setup/initramfs"
)

const maxSize = 512 << 20

// Kernel is one kernel with its modules.
type Kernel struct {
	Release string // as uname -r prints it
	Packed  string // the path of vmlinuz
	modules string // the folder
}

// Find returns the newest kernel under root that has both an image and modules.
func Find(root string) (*Kernel, error) {
	var found []*Kernel
	for _, parent := range []string{"usr/lib/modules", "lib/modules"} {
		releases, _ := os.ReadDir(filepath.Join(root, parent)) // a tree has one or the other
		for _, release := range releases {
			modules := filepath.Join(root, parent, release.Name())
			inBoot := filepath.Join(root, "boot", "vmlinuz-"+release.Name())
			for _, image := range []string{inBoot, filepath.Join(modules, "vmlinuz")} {
				if _, err := os.Stat(image); err == nil {
					found = append(found, &Kernel{Release: release.Name(), Packed: image, modules: modules})
				}
			}
		}
	}
	if len(found) == 0 {
		return nil, fault.New(fault.NotFound,
			"no kernel found: it takes both boot/vmlinuz-RELEASE and lib/modules/RELEASE")
	}
	return slices.MaxFunc(found, func(a, b *Kernel) int { return slices.Compare(a.version(), b.version()) }), nil
}

// AtLeast reports whether this is the given version of Linux, or a later one.
func (k *Kernel) AtLeast(major, minor int) bool {
	return slices.Compare(k.version(), []int{major, minor}) >= 0
}

func (k *Kernel) version() []int {
	v := make([]int, 4)
	_, _ = fmt.Sscanf(k.Release, "%d.%d.%d-%d", &v[0], &v[1], &v[2], &v[3]) // missing parts count as 0
	return v
}

// Image returns the kernel uncompressed: ELF for amd64, Image for arm64. It refuses a kernel that is not for arch.
func (k *Kernel) Image(arch string) ([]byte, error) {
	packed, err := os.ReadFile(k.Packed)
	if errors.Is(err, fs.ErrPermission) {
		return nil, fault.New(fault.Forbidden, "only root may read the kernel: %w", err)
	} else if err != nil {
		return nil, err
	}
	image, imageArch, err := unpack(packed)
	if err != nil {
		return nil, fault.New(fault.Invalid, "kernel %s: %w", k.Release, err)
	}
	if imageArch != arch {
		return nil, fault.New(fault.Incompatible, "kernel %s is for %s, not %s", k.Release, imageArch, arch)
	}
	return image, nil
}

func unpack(packed []byte) (image []byte, arch string, err error) {
	switch image, err = decompress.Kernel(packed, maxSize); {
	case err != nil:
		return nil, "", err
	case len(image) < 60: // too short for either header
	case string(image[:4]) == "\x7fELF" && string(image[18:20]) == "\x3e\x00":
		return image, "amd64", nil
	case string(image[56:60]) == "ARM\x64":
		return image, "arm64", nil
	}
	return nil, "", errors.New("not an x86-64 or arm64 kernel, plain or compressed with gzip, LZ4, xz or zstd")
}

// Modules returns the named modules and those they depend on, uncompressed and in load order. What is built in is left
// out. A name that ends in "?" is optional.
func (k *Kernel) Modules(names ...string) ([]initramfs.Module, error) {
	files := map[string]string{}
	present := map[string]bool{} // built in, or already visited
	builtin, err := os.ReadFile(filepath.Join(k.modules, "modules.builtin"))
	if err != nil {
		return nil, fault.New(fault.Invalid, "kernel %s does not list its built-in modules: %w", k.Release, err)
	}
	for _, file := range strings.Fields(string(builtin)) {
		present[moduleName(file)] = true
	}
	// A package has no modules.dep until it is installed, so dependencies come from the modules themselves.
	err = filepath.WalkDir(k.modules, func(file string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() && strings.Contains(entry.Name(), ".ko") {
			files[moduleName(file)] = file
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	order := []initramfs.Module{}
	var add func(name string) error
	add = func(name string) error {
		if present[name] {
			return nil
		}
		present[name] = true
		if files[name] == "" {
			return fault.New(fault.Incompatible, "kernel %s has no module %s", k.Release, name)
		}
		packed, err := os.ReadFile(files[name])
		if err != nil {
			return err
		}
		module, err := parseModule(packed)
		if err != nil {
			return fault.New(fault.Corrupt, "module %s of kernel %s: %w", name, k.Release, err)
		}
		for _, dependency := range module.Dependencies {
			if err := add(dependency); err != nil {
				return err
			}
		}
		module.Name = name
		order = append(order, module)
		return nil
	}
	for _, name := range names {
		name, optional := strings.CutSuffix(moduleName(name), "?")
		if optional && files[name] == "" {
			continue
		}
		if err := add(name); err != nil {
			return nil, err
		}
	}
	return order, nil
}

func parseModule(packed []byte) (m initramfs.Module, err error) {
	if m.Data, err = decompress.Bytes(packed, maxSize); err != nil {
		return m, err
	}
	file, err := elf.NewFile(bytes.NewReader(m.Data))
	if err != nil {
		return m, err
	}
	section := file.Section(".modinfo")
	if section == nil {
		return m, errors.New("it has no .modinfo section")
	}
	info, err := section.Data()
	if err != nil {
		return m, err
	}
	for entry := range strings.SplitSeq(string(info), "\x00") {
		switch key, value, _ := strings.Cut(strings.ReplaceAll(entry, "-", "_"), "="); {
		case key == "depends" && value != "":
			m.Dependencies = strings.Split(value, ",")
		case key == "alias":
			m.Aliases = append(m.Aliases, value)
		}
	}
	return m, nil
}

// moduleName turns kernel/drivers/char/hw_random/virtio-rng.ko.xz into virtio_rng.
func moduleName(file string) string {
	name, _, _ := strings.Cut(filepath.Base(file), ".ko")
	return strings.ReplaceAll(name, "-", "_")
}
