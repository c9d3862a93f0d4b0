// Package initramfs writes the first file system of a Linux machine, and loads the modules in it. It holds no locks.
package initramfs

import (
	"bytes"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/u-root/u-root/pkg/cpio"
)

const (
	moduleDir = "/lib/modules/"
	orderFile = moduleDir + "order" // the modules' file names in load order, one a line
)

// Module is an uncompressed kernel module.
type Module struct {
	Name string
	Data []byte
	// Aliases are patterns for the other names by which the kernel asks for it.
	Aliases, Dependencies []string
}

// Build returns a reproducible, uncompressed archive of the modules, in load order, and of files, by absolute path.
// Nil modules leave out the list too. The kernel unpacks archives that are joined end to end in turn,
// and a later file replaces an earlier one.
func Build(files map[string][]byte, modules []Module) ([]byte, error) {
	records := map[string]cpio.Record{"dev/console": cpio.CharDev("dev/console", 0o600, 5, 1)}
	add := func(name string, data []byte, mode uint64) {
		name = strings.TrimPrefix(name, "/")
		records[name] = cpio.StaticRecord(data, cpio.Info{Name: name, Mode: cpio.S_IFREG | mode})
	}
	for name, data := range files {
		add(name, data, 0o755)
	}
	var order []byte
	for _, module := range modules {
		add(moduleDir+module.Name+".ko", module.Data, 0o644)
		order = append(order, module.Name+".ko\n"...)
	}
	if modules != nil {
		add(orderFile, order, 0o644)
	}
	for _, name := range slices.Collect(maps.Keys(records)) {
		for dir := path.Dir(name); dir != "." && dir != "/"; dir = path.Dir(dir) {
			records[dir] = cpio.Directory(dir, 0o755)
		}
	}

	var archive bytes.Buffer
	w := cpio.Newc.Writer(&archive)
	// A folder sorts before what it holds.
	for _, name := range slices.Sorted(maps.Keys(records)) {
		if err := w.WriteRecord(records[name]); err != nil {
			return nil, err
		}
	}
	err := cpio.WriteTrailer(w)
	return archive.Bytes(), err
}
