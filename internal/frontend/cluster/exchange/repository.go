// Package exchange is all that a client and its pods tell each other, as artifacts in one repository of a registry.
// docs/cluster.md gives the format. It holds no locks.
package exchange

import (
	"context"
	"encoding/json"
	"io"
	"slices"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/storage/image"
	"github.com/kosa8-vmm/kosa8/internal/storage/parts"
)

const (
	configType types.MediaType = "application/vnd.kosa8.explore.config.v1+json"
	partType   types.MediaType = "application/vnd.kosa8.explore.part.v1"

	streamKey = "dev.kosa8.stream" // of a layer
	noteKey   = "dev.kosa8.note"   // of a manifest
)

// A Repository holds the artifacts of any number of explores.
type Repository struct {
	registry *image.Remote
	name     name.Repository
	uploader *parts.Uploader
	puller   *remote.Puller
	config   v1.Descriptor
}

// A Stream is bytes that have been uploaded.
type Stream struct {
	Name  string
	Parts []v1.Descriptor
}

// Size is how many bytes the stream has.
func (s Stream) Size() int64 { return parts.Size(s.Parts) }

// Open checks that a login may write to a repository. A nil login is the user's own.
func Open(ctx context.Context, repository string, login *image.Login) (*Repository, error) {
	// Without a host, a snapshot would go to Docker Hub, where a new repository is public.
	host, path, _ := strings.Cut(repository, "/")
	if !strings.ContainsAny(host, ".:") && host != "localhost" || path == "" || strings.ContainsAny(path, ":@") {
		return nil, fault.New(fault.Invalid, "give a repository as HOST/NAME, with no scheme, tag or digest")
	}
	registry, err := image.Connect(context.WithoutCancel(ctx), repository, login, false)
	if err != nil {
		return nil, err
	}
	r := &Repository{registry: registry, name: registry.Ref.Context()}
	// Both remember a failed handshake, so each attempt takes new ones.
	err = registry.Retry(ctx, func() (err error) {
		if r.uploader, err = parts.NewUploader(registry); err != nil {
			return err
		}
		if r.config, err = r.uploader.Blob(ctx, configType, []byte("{}")); err != nil {
			return err
		}
		if r.puller, err = remote.NewPuller(registry.Options...); err != nil {
			return err
		}
		_, err = r.head(ctx, "kosa8") // the handshake must not depend on a later call's context
		return err
	})
	return r, err
}

// Host is the registry's.
func (r *Repository) Host() string { return r.name.RegistryStr() }

// Upload stores what write writes. A registry may drop it unless an artifact names it soon.
func (r *Repository) Upload(ctx context.Context, name string, write func(io.Writer) error,
	progress parts.Progress) (Stream, error) {
	uploaded, err := r.uploader.Stream(ctx, partType, write, progress)
	return Stream{name, uploaded}, err
}

// Download gives bytes that are to be trusted only once they have been read to the end.
func (r *Repository) Download(ctx context.Context, s Stream, progress parts.Progress) io.ReadCloser {
	return parts.Download(ctx, r.registry, r.puller, s.Parts, progress)
}

// PushImage uploads an image unless it is there, and returns its reference by digest.
func (r *Repository) PushImage(ctx context.Context, img v1.Image) (string, error) {
	digest, err := img.Digest()
	if err != nil {
		return "", err
	}
	options := append(slices.Clip(r.registry.Options), remote.WithContext(ctx))
	err = remote.Write(r.name.Tag("kosa8-worker-"+digest.Hex[:12]), img, options...)
	return r.name.Digest(digest.String()).Name(), r.registry.Explain(err)
}

// put tags streams with a small note, and returns the artifact's digest.
func (r *Repository) put(ctx context.Context, tag string, note any, streams []Stream) (digest string, err error) {
	text, err := json.Marshal(note)
	if err != nil {
		return "", err
	}
	// Some registries refuse a manifest with no layer.
	manifest := v1.Manifest{
		Config: r.config, Layers: []v1.Descriptor{r.config}, Annotations: map[string]string{noteKey: string(text)},
	}
	for _, s := range streams {
		for _, part := range s.Parts {
			part.Annotations = map[string]string{streamKey: s.Name}
			manifest.Layers = append(manifest.Layers, part)
		}
	}
	err = r.registry.Retry(ctx, func() (err error) {
		digest, err = r.uploader.Tag(ctx, r.name.Tag(tag), manifest)
		return err
	})
	return digest, err
}

// get undoes put.
func (r *Repository) get(ctx context.Context, ref name.Reference, note any) ([]Stream, error) {
	var found *remote.Descriptor
	err := r.registry.Retry(ctx, func() (err error) {
		found, err = r.puller.Get(ctx, ref)
		return err
	})
	if err != nil {
		return nil, err
	}
	return parseArtifact(found.Manifest, note)
}

func parseArtifact(raw []byte, note any) (streams []Stream, _ error) {
	damaged := fault.New(fault.Corrupt, "the registry holds a damaged artifact under a tag of this explore")
	var m v1.Manifest
	switch {
	case json.Unmarshal(raw, &m) != nil:
		return nil, damaged
	case m.Config.MediaType != configType:
		return nil, fault.New(fault.Incompatible, "an artifact has the format %.80q, which this kosa8 does not read; "+
			"the worker's image must be of the client's release", m.Config.MediaType)
	case json.Unmarshal([]byte(m.Annotations[noteKey]), note) != nil:
		return nil, damaged
	}
	for _, layer := range m.Layers {
		name := layer.Annotations[streamKey]
		switch last := len(streams) - 1; {
		case !parts.Valid(layer):
			return nil, damaged
		case layer.MediaType != partType:
		case last >= 0 && streams[last].Name == name:
			streams[last].Parts = append(streams[last].Parts, layer)
		default:
			streams = append(streams, Stream{name, []v1.Descriptor{layer}})
		}
	}
	return streams, nil
}

// head returns a tag's digest, or "" if there is no such tag. Registries do not count it as a pull.
func (r *Repository) head(ctx context.Context, tag string) (string, error) {
	found, err := r.puller.Head(ctx, r.name.Tag(tag))
	if err = r.registry.Explain(err); err == nil {
		return found.Digest.String(), nil
	} else if fault.CodeOf(err) == fault.NotFound {
		return "", nil
	}
	return "", err
}
