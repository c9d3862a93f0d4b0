// Package bundle finds and checks the guest bundle: the kernel, initramfs and built-in image that every sandbox starts
// from. Package assemble makes one. It holds no locks.
package bundle

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/remedy"
)

// Version is the newest layout that this package reads.
const Version = 1

// The files of a bundle.
const (
	ManifestFile  = "bundle.json"
	KernelFile    = "kernel"      // uncompressed, so that the guest need not unpack it
	InitramfsFile = "initramfs"   // the agent as /init, and the kernel's modules
	BuiltinFile   = "builtin.tar" // an OCI archive
)

const maxManifest = 64 << 10

var contents = []string{KernelFile, InitramfsFile, BuiltinFile}

// Manifest is what ManifestFile holds.
type Manifest struct {
	Version       int             `json:"version"`
	Arch          string          `json:"arch"`
	KernelRelease string          `json:"kernel_release"`
	Digest        string          `json:"digest"` // "sha256:...", over all of Files
	Files         map[string]File `json:"files"`
}

// File describes one of a bundle's files.
type File struct {
	Size   int64  `json:"size"`
	SHA256 string `json:"sha256"`
}

// Bundle is a folder that holds a guest bundle.
type Bundle struct {
	Dir string
	Manifest
}

// Kernel returns the path of the kernel.
func (b *Bundle) Kernel() string { return filepath.Join(b.Dir, KernelFile) }

// Initramfs returns the path of the initramfs.
func (b *Bundle) Initramfs() string { return filepath.Join(b.Dir, InitramfsFile) }

// BuiltinImage returns the path of the built-in image.
func (b *Bundle) BuiltinImage() string { return filepath.Join(b.Dir, BuiltinFile) }

// Find returns the bundle at $KOSA8_BUNDLE, else the one installed with this program, else the one in the state
// folder home, which may be "".
func Find(home string) (*Bundle, error) {
	program, _ := os.Executable() // without it, the other places remain
	return FindFor(program, home)
}

// FindFor returns what Find would in another program.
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
		if _, err := os.Stat(filepath.Join(dir, ManifestFile)); !errors.Is(err, fs.ErrNotExist) {
			return Open(dir)
		}
	}
	return nil, fault.New(fault.Unavailable, "no guest bundle in %q: %s", places, remedy.Setup())
}

// Open is Load for a bundle that must run on this machine.
func Open(dir string) (*Bundle, error) {
	b, err := Load(dir)
	if err == nil && b.Arch != runtime.GOARCH {
		return nil, fault.New(fault.Incompatible, "the guest bundle in %s is for %q, and this machine is %s: %s",
			dir, b.Arch, runtime.GOARCH, remedy.Setup())
	}
	return b, err
}

// Load reads a bundle's manifest, and checks the sizes of its files but not their contents.
func Load(dir string) (*Bundle, error) {
	dir, err := filepath.Abs(dir)
	if err != nil {
		return nil, err
	}
	f, err := os.Open(filepath.Join(dir, ManifestFile))
	if err != nil {
		return nil, fault.New(fault.Unavailable, "no guest bundle: %w; %s", err, remedy.Setup())
	}
	defer f.Close()
	b := &Bundle{Dir: dir}
	// A newer layout may not decode, and must be named all the same.
	err = json.NewDecoder(io.LimitReader(f, maxManifest)).Decode(&b.Manifest)
	switch {
	case b.Version > Version:
		return nil, fault.New(fault.Incompatible, "the guest bundle in %s has version %d, and this kosa8 reads up to %d: upgrade kosa8", dir, b.Version, Version)
	case err != nil:
		return nil, b.damaged(fmt.Errorf("%s: %w", ManifestFile, err))
	case b.Version < 1 || b.Digest != digestOf(b.Files):
		return nil, b.damaged(fmt.Errorf("%s is inconsistent", ManifestFile))
	}
	for _, name := range contents {
		info, err := os.Stat(filepath.Join(dir, name))
		if err != nil {
			return nil, b.damaged(err)
		}
		if want := b.Files[name].Size; info.Size() != want {
			return nil, b.damaged(fmt.Errorf("%s has %d bytes, not %d", name, info.Size(), want))
		}
	}
	return b, nil
}

// Verify checks the contents of every file.
func (b *Bundle) Verify() error {
	found, err := Describe(b.Dir, b.Arch, b.KernelRelease)
	if err != nil {
		return b.damaged(err)
	}
	for _, name := range contents {
		if found.Files[name] != b.Files[name] {
			return b.damaged(fmt.Errorf("%s does not match its checksum", name))
		}
	}
	return nil
}

func (b *Bundle) damaged(cause error) error {
	return fault.New(fault.Corrupt, "the guest bundle in %s is damaged: %w; "+
		"install kosa8 again, or remove the folder and %s", b.Dir, cause, remedy.Setup())
}

// Describe returns the manifest for the files in dir.
func Describe(dir, arch, kernelRelease string) (Manifest, error) {
	m := Manifest{Version: Version, Arch: arch, KernelRelease: kernelRelease, Files: map[string]File{}}
	for _, name := range contents {
		f, err := os.Open(filepath.Join(dir, name))
		if err != nil {
			return m, err
		}
		sum := sha256.New()
		size, err := io.Copy(sum, f)
		f.Close()
		if err != nil {
			return m, err
		}
		m.Files[name] = File{size, hex.EncodeToString(sum.Sum(nil))}
	}
	m.Digest = digestOf(m.Files)
	return m, nil
}

func digestOf(files map[string]File) string {
	sum := sha256.New()
	for _, name := range contents {
		fmt.Fprintf(sum, "%s  %s\n", files[name].SHA256, name)
	}
	return "sha256:" + hex.EncodeToString(sum.Sum(nil))
}
