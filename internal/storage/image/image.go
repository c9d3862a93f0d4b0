// Package image turns OCI images into EROFS file systems, and keeps them in a store by digest.
//
// Lock order: a recipe's lock (Store.recipeLocks), then the store's lock file. reporter.mu
// is a leaf. The lock file is never held across a download or a conversion.
package image

import (
	"encoding/json"
	"fmt"
	"hash"
	"io"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/storage/erofs"
	"github.com/kosa8-vmm/kosa8/internal/storage/image/source"
)

// MaxSize bounds a converted image, and the unpacked layers that it is made from.
const MaxSize = erofs.MaxSize

// maxConfig bounds an encoded Config, which the store's index holds.
const maxConfig = 256 << 10

// Config says how an image wants to be run.
type Config struct {
	Env        []string `json:"env,omitempty"`
	User       string   `json:"user,omitempty"`
	WorkingDir string   `json:"working_dir,omitempty"`
	Entrypoint []string `json:"entrypoint,omitempty"`
	Cmd        []string `json:"cmd,omitempty"`
}

// Image describes a converted image.
type Image struct {
	// Digest covers the converted bytes, Arch and Config. A guest's page cache remembers where files
	// lie, so a snapshot needs these very bytes, which no digest of the source could promise.
	Digest  string    `json:"digest"`
	Refs    []string  `json:"refs,omitempty"`
	Size    int64     `json:"size"`
	Arch    string    `json:"arch"`
	Config  Config    `json:"config"`
	Created time.Time `json:"created"` // when it entered the store
	// StopSignal is outside Config, so that it changes no digest. It is that of the source last seen.
	StopSignal string `json:"stop_signal,omitempty"`
}

// digest finishes a hash of the image's bytes. The size at the end says where those bytes stop.
func (i Image) digest(contents hash.Hash) (string, error) {
	config, err := i.Config.encode()
	if err != nil {
		return "", err
	}
	fmt.Fprintf(contents, "%s\n%s\n%d", config, i.Arch, i.Size)
	return fmt.Sprintf("sha256:%x", contents.Sum(nil)), nil
}

func (c Config) encode() ([]byte, error) {
	data, err := json.Marshal(c)
	if len(data) > maxConfig {
		return nil, fault.New(fault.Exhausted,
			"its environment and command are over the limit of %d KiB", maxConfig>>10)
	}
	return data, err
}

// File is an open image. It stays readable after the image is removed from the store.
type File struct {
	Image
	io.ReaderAt // of the EROFS file system
	io.Closer
}

// recipe is a checked manifest.
type recipe struct {
	// key names the result before it exists. The configuration lists the digest of each unpacked layer,
	// and conversion checks those, so one key can only ever lead to one image.
	key        string
	config     Config
	stopSignal string
	layers     []source.Blob
	diffIDs    []string
}

// converterVersion changes whenever the same source would convert to different bytes.
const converterVersion = 1

func newRecipe(m source.Manifest, arch string) (recipe, error) {
	var file struct {
		OS, Architecture string
		Config           struct {
			Env, Entrypoint, Cmd         []string
			User, WorkingDir, StopSignal string
		}
		RootFS struct {
			DiffIDs []string `json:"diff_ids"`
		}
	}
	if err := json.Unmarshal(m.Config, &file); err != nil {
		return recipe{}, fault.New(fault.Corrupt, "its configuration is damaged: %w", err)
	}
	if file.OS != "" && file.OS != "linux" || file.Architecture != "" && file.Architecture != arch {
		return recipe{}, source.WrongPlatform(arch, file.OS+"/"+file.Architecture)
	}
	if len(file.RootFS.DiffIDs) != len(m.Layers) {
		return recipe{}, fault.New(fault.Corrupt,
			"its manifest has %d layers but its configuration has %d", len(m.Layers), len(file.RootFS.DiffIDs))
	}
	for _, id := range file.RootFS.DiffIDs {
		if !source.IsDigest(id) {
			return recipe{}, fault.New(fault.Corrupt, "%.80q in its configuration is not a SHA-256 digest", id)
		}
	}
	c := file.Config
	r := recipe{
		key:        fmt.Sprintf("%d/%s/%s", converterVersion, arch, source.DigestOf(m.Config)),
		config:     Config{Env: c.Env, User: c.User, WorkingDir: c.WorkingDir, Entrypoint: c.Entrypoint, Cmd: c.Cmd},
		layers:     m.Layers,
		stopSignal: fmt.Sprintf("%.32s", c.StopSignal),
		diffIDs:    file.RootFS.DiffIDs,
	}
	_, err := r.config.encode()
	return r, err
}
