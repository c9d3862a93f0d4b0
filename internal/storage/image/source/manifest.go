package source

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

const (
	// MaxDocument bounds a manifest, an index or a configuration.
	MaxDocument = 4 << 20
	// MaxLayers bounds the layers of an image.
	MaxLayers = 250

	maxIndexDepth = 4
)

// Blob is a stored layer or document.
type Blob struct {
	Digest string `json:"digest,omitempty"` // docker-archive gives none
	Size   int64  `json:"size"`
}

// Manifest is an image for one platform.
type Manifest struct {
	Config []byte `json:"config"`
	Layers []Blob `json:"layers"`
}

// MaxSize bounds an image's layers.
const MaxSize = 64 << 30

// Check refuses a manifest that is past the limits.
func (m Manifest) Check() error {
	if len(m.Layers) > MaxLayers {
		return fault.New(fault.Exhausted, "%d layers are over the limit of %d", len(m.Layers), MaxLayers)
	}
	room := int64(MaxSize)
	for _, layer := range m.Layers {
		if layer.Size < 0 || layer.Digest != "" && !IsDigest(layer.Digest) {
			return fault.New(fault.Corrupt, "the manifest gives layer %.80q a bad size or digest", layer.Digest)
		}
		if room -= layer.Size; room < 0 {
			return fault.New(fault.Exhausted, "its layers are over the size limit of %d GiB", MaxSize>>30)
		}
	}
	return nil
}

var digestPattern = regexp.MustCompile(`^sha256:[0-9a-f]{64}$`)

// IsDigest reports whether s is a whole SHA-256 digest.
func IsDigest(s string) bool { return digestPattern.MatchString(s) }

// DigestOf returns the digest of data.
func DigestOf(data []byte) string { return fmt.Sprintf("sha256:%x", sha256.Sum256(data)) }

// Fetch reads a document of a registry or a layout. It need not check it.
type Fetch func(Blob) ([]byte, error)

type descriptor struct {
	Blob
	MediaType   string
	Annotations map[string]string
	Platform    *struct{ OS, Architecture, Variant string }
}

// document is an index or a manifest, in OCI's or Docker's form.
type document struct {
	SchemaVersion int
	Manifests     []descriptor
	Config        descriptor
	Layers        []descriptor
}

func parseDocument(data []byte) (document, error) {
	var doc document
	if err := decode(data, &doc); err != nil {
		return doc, err
	}
	if doc.SchemaVersion != 2 {
		return doc, fault.New(fault.Incompatible,
			"the manifest has schema version %d, and only version 2 is supported", doc.SchemaVersion)
	}
	return doc, nil
}

func decode(data []byte, into any) error {
	if len(data) > MaxDocument {
		return errLargeDocument
	}
	// Each list element costs far more in memory than the two bytes that it can take here.
	if elements := strings.Count(string(data), ","); elements > 50_000 {
		return fault.New(fault.Exhausted, "the manifest has too many fields")
	}
	if err := json.Unmarshal(data, into); err != nil {
		return fault.New(fault.Corrupt, "the manifest is damaged: %w", err)
	}
	return nil
}

var errLargeDocument = fault.New(fault.Exhausted,
	"a manifest or configuration is over the limit of %d MiB", MaxDocument>>20)

// Resolve follows top, an index or a manifest, to the image for Linux on arch.
func Resolve(top []byte, arch string, manifest, config Fetch) (Manifest, error) {
	doc, err := parseDocument(top)
	if err != nil {
		return Manifest{}, err
	}
	return resolve(doc, arch, manifest, config)
}

func resolve(doc document, arch string, manifest, config Fetch) (Manifest, error) {
	for depth := 0; doc.Config.Digest == ""; depth++ {
		if depth == maxIndexDepth {
			return Manifest{}, fault.New(fault.Exhausted, "indexes are nested over the limit of %d deep", maxIndexDepth)
		}
		chosen, err := choosePlatform(doc.Manifests, arch)
		if err != nil {
			return Manifest{}, err
		}
		data, err := fetchChecked(manifest, chosen)
		if err != nil {
			return Manifest{}, err
		}
		if doc, err = parseDocument(data); err != nil {
			return Manifest{}, err
		}
	}
	switch doc.Config.MediaType {
	case "", "application/octet-stream",
		"application/vnd.oci.image.config.v1+json", "application/vnd.docker.container.image.v1+json":
	default:
		return Manifest{}, fault.New(fault.Invalid,
			"it is not a container image but an artifact of type %.100q", doc.Config.MediaType)
	}
	var m Manifest
	for _, layer := range doc.Layers {
		if layer.Digest == "" {
			return Manifest{}, fault.New(fault.Corrupt, "the manifest has a layer without a digest")
		}
		m.Layers = append(m.Layers, layer.Blob)
	}
	err := m.Check()
	if err == nil {
		m.Config, err = fetchChecked(config, doc.Config.Blob)
	}
	return m, err
}

func fetchChecked(fetch Fetch, blob Blob) ([]byte, error) {
	if !IsDigest(blob.Digest) {
		return nil, fault.New(fault.Corrupt, "%.80q is not a SHA-256 digest", blob.Digest)
	}
	if blob.Size > MaxDocument {
		return nil, errLargeDocument
	}
	data, err := fetch(blob)
	if err == nil && DigestOf(data) != blob.Digest {
		return nil, fault.New(fault.Corrupt, "%s does not match its digest", blob.Digest)
	}
	return data, err
}

// choosePlatform prefers the plainest variant of arch, then an entry that names no platform.
func choosePlatform(entries []descriptor, arch string) (Blob, error) {
	var best *descriptor
	var unlabelled []Blob
	var others []string
	for _, e := range entries {
		switch p := e.Platform; {
		case p == nil:
			unlabelled = append(unlabelled, e.Blob)
		case p.OS == "linux" && p.Architecture == arch:
			if best == nil || p.Variant < best.Platform.Variant {
				best = &e
			}
		case p.OS != "unknown" && len(others) < 16: // attestations are listed as unknown/unknown
			others = append(others, p.OS+"/"+p.Architecture)
		}
	}
	switch {
	case best != nil:
		return best.Blob, nil
	case len(unlabelled) > 0:
		return unlabelled[0], nil
	case len(others) > 0:
		return Blob{}, WrongPlatform(arch, slices.Compact(others)...)
	}
	return Blob{}, fault.New(fault.NotFound, "its index lists no image")
}

// WrongPlatform is the error for an image that was built only for other platforms.
func WrongPlatform(arch string, found ...string) error {
	return fault.New(fault.Incompatible,
		"wrong platform: it is built for %.300q; use an image built for linux/%s", strings.Join(found, ", "), arch)
}
