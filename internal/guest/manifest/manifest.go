// Package manifest reads, checks and makes the list of a guest bundle's files. It holds no locks.
package manifest

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/remedy"
)

// Version is the newest layout that this package reads.
const Version = 1

// The files of a bundle.
const (
	FileName      = "bundle.json"
	KernelFile    = "kernel"      // uncompressed, so that the guest need not unpack it
	InitramfsFile = "initramfs"   // the agent as /init, and the kernel's modules
	BuiltinFile   = "builtin.tar" // an OCI archive
)

const maxManifest = 64 << 10

var contents = []string{KernelFile, InitramfsFile, BuiltinFile}

// Manifest is what FileName holds.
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

// Read returns the manifest of the bundle in dir, and checks the sizes of its files but not their contents.
func Read(dir string) (m Manifest, _ error) {
	f, err := os.Open(filepath.Join(dir, FileName))
	if err != nil {
		return m, fault.New(fault.Unavailable, "no guest bundle: %w; %s", err, remedy.Setup())
	}
	defer f.Close()
	// A newer layout may not decode, and must be named all the same.
	err = json.NewDecoder(io.LimitReader(f, maxManifest)).Decode(&m)
	switch {
	case m.Version > Version:
		return m, fault.New(fault.Incompatible, "the guest bundle in %s has version %d, "+
			"and this kosa8 reads up to %d: upgrade kosa8", dir, m.Version, Version)
	case err != nil:
		return m, damaged(dir, fmt.Errorf("%s: %w", FileName, err))
	case m.Version < 1 || m.Digest != digestOf(m.Files):
		return m, damaged(dir, fmt.Errorf("%s is inconsistent", FileName))
	}
	for _, name := range contents {
		info, err := os.Stat(filepath.Join(dir, name))
		if err != nil {
			return m, damaged(dir, err)
		}
		if want := m.Files[name].Size; info.Size() != want {
			return m, damaged(dir, fmt.Errorf("%s has %d bytes, not %d", name, info.Size(), want))
		}
	}
	return m, nil
}

// Verify checks the contents of every file of the bundle in dir.
func Verify(dir string) error {
	m, err := Read(dir)
	if err != nil {
		return err
	}
	found, err := Describe(dir, m.Arch, m.KernelRelease)
	if err != nil {
		return damaged(dir, err)
	}
	for _, name := range contents {
		if found.Files[name] != m.Files[name] {
			return damaged(dir, fmt.Errorf("%s does not match its checksum", name))
		}
	}
	return nil
}

func damaged(dir string, cause error) error {
	return fault.New(fault.Corrupt, "the guest bundle in %s is damaged: %w; "+
		"install kosa8 again, or remove the folder and %s", dir, cause, remedy.Setup())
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
