// Package oci carries an exported snapshot through a registry, as an OCI artifact whose
// layers, joined in order, are the export. It holds no locks.
package oci

import (
	"encoding/json"
	"strings"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/storage/image"
	"github.com/kosa8-vmm/kosa8/internal/storage/parts"
)

const (
	typePrefix                 = "application/vnd.kosa8.snapshot."
	configType types.MediaType = typePrefix + "config.v1+json"
	partType   types.MediaType = typePrefix + "part.v1"
)

// Login is a registry's credentials: a Username and Password, an IdentityToken or a RegistryToken. The zero value is
// anonymous. It prints as "[login]".
type Login = image.Login

// Options are the same for Push and Pull.
type Options struct {
	// Login is given to the registry. Nil means that of Docker's configuration and credential helpers.
	Login *Login
	// PublicOnly keeps the transfer from this machine and its private networks, wherever names and redirects lead.
	PublicOnly bool
	// Progress, if set, is told the bytes moved so far. The total is 0 while it is unknown.
	Progress func(done, total int64)
	// TempDir is where Push keeps the part that it is sending. Empty means the system's.
	TempDir string
}

// parseParts returns the layers of a snapshot's manifest.
func parseParts(raw []byte) ([]v1.Descriptor, error) {
	var m v1.Manifest
	switch {
	case json.Unmarshal(raw, &m) != nil:
		return nil, fault.New(fault.Corrupt, "its manifest is damaged")
	case !strings.HasPrefix(string(m.Config.MediaType), typePrefix):
		return nil, fault.New(fault.Invalid,
			"it is not a kosa8 snapshot; for a container image, use kosa8 image pull")
	case m.Config.MediaType != configType:
		return nil, fault.New(fault.Incompatible,
			"its format %.80q is newer than this kosa8 reads: upgrade kosa8", m.Config.MediaType)
	case len(m.Layers) == 0 || len(m.Layers) > parts.MaxCount:
		return nil, fault.New(fault.Corrupt, "its manifest lists %d parts, not 1 to %d", len(m.Layers), parts.MaxCount)
	}
	for i, part := range m.Layers {
		if part.MediaType != partType || !parts.Valid(part) {
			return nil, fault.New(fault.Corrupt, "part %d of its manifest has a bad type, digest or size", i+1)
		}
	}
	return m.Layers, nil
}
