// Package parts moves a stream of any length through a registry, as blobs that are joined in order. It holds no locks.
package parts

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"time"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

const (
	// DefaultSize keeps within registries' limits on a layer, bounds the temporary file, and makes a retry cheap.
	DefaultSize = 256 << 20
	// MaxCount is how many parts a stream can have.
	MaxCount = 4096
	maxSize  = 4 << 30

	progressInterval = 100 * time.Millisecond
)

// Progress is told the bytes moved so far. The total is 0 while it is unknown. It may be nil.
type Progress func(done, total int64)

func (p Progress) report(done, total int64) {
	if p != nil {
		p(done, total)
	}
}

// Valid reports whether a descriptor from a registry can be that of a part.
func Valid(part v1.Descriptor) bool {
	return part.Digest.Algorithm == "sha256" && part.Size > 0 && part.Size <= maxSize
}

// Size adds up the parts' sizes.
func Size(parts []v1.Descriptor) (total int64) {
	for _, part := range parts {
		total += part.Size
	}
	return total
}

func describe(kind types.MediaType, sum [sha256.Size]byte, size int64) v1.Descriptor {
	digest := v1.Hash{Algorithm: "sha256", Hex: hex.EncodeToString(sum[:])}
	return v1.Descriptor{MediaType: kind, Size: size, Digest: digest}
}

// Tag writes a manifest whose blobs have all been uploaded, and returns its digest.
func (u *Uploader) Tag(ctx context.Context, tag name.Reference, manifest v1.Manifest) (string, error) {
	manifest.SchemaVersion, manifest.MediaType = 2, types.OCIManifestSchema1
	raw, err := json.Marshal(manifest)
	if err != nil {
		return "", err
	}
	digest := describe(manifest.MediaType, sha256.Sum256(raw), 0).Digest
	return digest.String(), u.registry.Explain(u.pusher.Put(ctx, tag, rawManifest(raw)))
}

type rawManifest []byte

func (m rawManifest) RawManifest() ([]byte, error)        { return m, nil }
func (m rawManifest) MediaType() (types.MediaType, error) { return types.OCIManifestSchema1, nil }
