package distrokernel

import (
	"bytes"
	"debug/elf"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/kosa8-vmm/kosa8/internal/base/decompress"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/setup/initramfs"
)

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
		data, dependencies, err := parseModule(packed)
		if err != nil {
			return fault.New(fault.Corrupt, "module %s of kernel %s: %w", name, k.Release, err)
		}
		for _, dependency := range dependencies {
			if err := add(moduleName(dependency)); err != nil {
				return err
			}
		}
		order = append(order, initramfs.Module{Name: name, Data: data})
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

func parseModule(packed []byte) (data []byte, dependencies []string, err error) {
	if data, err = decompress.Bytes(packed, maxSize); err != nil {
		return nil, nil, err
	}
	file, err := elf.NewFile(bytes.NewReader(data))
	if err != nil {
		return nil, nil, err
	}
	section := file.Section(".modinfo")
	if section == nil {
		return nil, nil, errors.New("it has no .modinfo section")
	}
	info, err := section.Data()
	if err != nil {
		return nil, nil, err
	}
	for entry := range strings.SplitSeq(string(info), "\x00") {
		if list, ok := strings.CutPrefix(entry, "depends="); ok && list != "" {
			dependencies = strings.Split(list, ",")
		}
	}
	return data, dependencies, nil
}

// moduleName turns kernel/drivers/char/hw_random/virtio-rng.ko.xz into virtio_rng.
func moduleName(file string) string {
	name, _, _ := strings.Cut(filepath.Base(file), ".ko")
	return strings.ReplaceAll(name, "-", "_")
}
