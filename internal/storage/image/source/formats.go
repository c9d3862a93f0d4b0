package source

import (
	"errors"
	"io"
	"io/fs"
	"slices"
	"strings"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

func blobPath(b Blob) string { return "blobs/" + strings.Replace(b.Digest, ":", "/", 1) }

// readLayout reads an OCI image layout, in a folder or an archive.
func readLayout(from files, tag, arch string) (Manifest, []io.Reader, error) {
	data, err := readDocument(from, "index.json")
	if errors.Is(err, fs.ErrNotExist) {
		err = fault.New(fault.Invalid,
			"it has no index.json, so it is not an OCI layout; for the output of docker save, use docker-archive:FILE")
	}
	if err != nil {
		return Manifest{}, nil, err
	}
	index, err := parseDocument(data)
	if err != nil {
		return Manifest{}, nil, err
	}
	if index.Manifests, err = chooseTag(index.Manifests, tag); err != nil {
		return Manifest{}, nil, err
	}
	fetch := func(b Blob) ([]byte, error) { return readDocument(from, blobPath(b)) }
	m, err := resolve(index, arch, fetch, fetch)
	if err != nil {
		return Manifest{}, nil, err
	}
	var layers []io.Reader
	for _, blob := range m.Layers {
		layer, err := from.open(blobPath(blob))
		if err != nil {
			return Manifest{}, nil, err
		}
		if layer.Size() != blob.Size {
			return Manifest{}, nil, fault.New(fault.Corrupt,
				"layer %s has %d bytes instead of %d", blob.Digest, layer.Size(), blob.Size)
		}
		layers = append(layers, layer)
	}
	return m, layers, nil
}

// chooseTag narrows a layout's index to one image, which may have several platforms.
func chooseTag(entries []descriptor, tag string) ([]descriptor, error) {
	var tagged []descriptor
	var tags []string
	seen := map[string]bool{}
	distinct := 0
	for _, e := range entries {
		name := e.Annotations["org.opencontainers.image.ref.name"]
		if tag != "" && (name == tag || e.Annotations["io.containerd.image.name"] == tag) {
			tagged = append(tagged, e)
		}
		if name != "" && !seen[name] {
			tags = append(tags, name)
			if !seen[e.Digest] {
				distinct++
			}
			seen[name], seen[e.Digest] = true, true
		}
	}
	switch {
	case len(tagged) > 0:
		return tagged, nil
	case tag != "" || distinct > 1:
		return nil, errChoose(tag, tags)
	}
	return entries, nil
}

func errChoose(tag string, tags []string) error {
	if tag != "" {
		return fault.New(fault.NotFound, "it has no image named %q, only %.300q", tag, strings.Join(tags, ", "))
	}
	return fault.New(fault.Invalid, "it holds several images: add :NAME with one of %.300q", strings.Join(tags, ", "))
}

func readDockerArchive(from files, tag, _ string) (Manifest, []io.Reader, error) {
	data, err := readDocument(from, "manifest.json")
	if errors.Is(err, fs.ErrNotExist) {
		err = fault.New(fault.Invalid,
			"it has no manifest.json, so docker save did not write it; for an OCI archive, use oci-archive:FILE")
	}
	if err != nil {
		return Manifest{}, nil, err
	}
	type saved struct {
		Config           string
		RepoTags, Layers []string
	}
	var images []saved
	if err := decode(data, &images); err != nil {
		return Manifest{}, nil, err
	}
	if len(images) == 0 {
		return Manifest{}, nil, fault.New(fault.NotFound, "it holds no image")
	}
	var tags []string
	for _, image := range images {
		tags = append(tags, image.RepoTags...)
	}
	if tag != "" {
		images = slices.DeleteFunc(images, func(image saved) bool {
			return !slices.Contains(image.RepoTags, tag) && !slices.Contains(image.RepoTags, tag+":latest")
		})
	}
	if len(images) != 1 {
		return Manifest{}, nil, errChoose(tag, tags)
	}
	var m Manifest
	var layers []io.Reader
	for _, name := range images[0].Layers {
		layer, err := from.open(name)
		if err != nil {
			return Manifest{}, nil, err
		}
		m.Layers, layers = append(m.Layers, Blob{Size: layer.Size()}), append(layers, layer)
	}
	if m.Config, err = readDocument(from, images[0].Config); err != nil {
		return Manifest{}, nil, err
	}
	return m, layers, m.Check()
}

func readDocument(from files, name string) ([]byte, error) {
	r, err := from.open(name)
	if err != nil {
		return nil, err
	}
	if r.Size() > MaxDocument {
		return nil, errLargeDocument
	}
	return io.ReadAll(r)
}
