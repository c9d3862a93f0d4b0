// Package bundle finds and checks the guest bundle: the kernel, initramfs and built-in image that every sandbox starts
// from. `kosa8 setup` makes one. It holds no locks.
package bundle

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/remedy"
	"github.com/kosa8-vmm/kosa8/internal/guest/manifest"
)

// Bundle is a folder that holds a guest bundle.
type Bundle struct {
	Dir           string
	Arch          string // as in GOARCH
	KernelRelease string // as uname -r gives it
	Digest        string // "sha256:...", over all of its files
}

// Kernel returns the path of the kernel.
func (b *Bundle) Kernel() string { return filepath.Join(b.Dir, manifest.KernelFile) }

// Initramfs returns the path of the initramfs.
func (b *Bundle) Initramfs() string { return filepath.Join(b.Dir, manifest.InitramfsFile) }

// BuiltinImage returns the path of the built-in image, an OCI archive of BusyBox.
func (b *Bundle) BuiltinImage() string { return filepath.Join(b.Dir, manifest.BuiltinFile) }

// Find returns the bundle at $KOSA8_BUNDLE, else the one installed with this program, else the one in the state
// folder home, which may be "".
func Find(home string) (*Bundle, error) {
	program, _ := os.Executable() // without it, the other places remain
	return FindFor(program, home)
}

// FindFor returns what Find would in the program at that path, such as an installed kosa8.
func FindFor(program, home string) (*Bundle, error) {
	if dir := os.Getenv("KOSA8_BUNDLE"); dir != "" {
		b, err := Open(dir)
		if err != nil {
			return nil, fmt.Errorf("KOSA8_BUNDLE: %w", err)
		}
		return b, nil
	}
	var places []string
	if resolved, err := filepath.EvalSymlinks(program); err == nil && program != "" {
		places = append(places, filepath.Join(resolved, "../../share/kosa8/guest"))
	}
	if home != "" {
		places = append(places, filepath.Join(home, "guest"))
	}
	for _, dir := range places {
		if _, err := os.Stat(filepath.Join(dir, manifest.FileName)); !errors.Is(err, fs.ErrNotExist) {
			return Open(dir)
		}
	}
	return nil, fault.New(fault.Unavailable, "no guest bundle in %q: %s", places, remedy.Setup())
}

// Open returns the bundle in dir, which must be for this machine. It checks its files' sizes but not their contents.
func Open(dir string) (*Bundle, error) {
	dir, err := filepath.Abs(dir)
	if err != nil {
		return nil, err
	}
	m, err := manifest.Read(dir)
	if err != nil {
		return nil, err
	}
	if m.Arch != runtime.GOARCH {
		return nil, fault.New(fault.Incompatible, "the guest bundle in %s is for %q, and this machine is %s: %s",
			dir, m.Arch, runtime.GOARCH, remedy.Setup())
	}
	return &Bundle{Dir: dir, Arch: m.Arch, KernelRelease: m.KernelRelease, Digest: m.Digest}, nil
}

// Verify checks the contents of every file.
func (b *Bundle) Verify() error { return manifest.Verify(b.Dir) }
