// Package source reads image manifests, and turns an image in local files into one stream that a store
// on another machine can import. It also finds a registry's login. It converts nothing, and holds no locks.
//
// A stream is one line of JSON, with a version and a Manifest, followed by each layer as stored.
package source

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"strings"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

const streamVersion = 1

type header struct {
	Version int `json:"version"`
	Manifest
}

// IsLocal reports whether ref names files rather than a registry.
func IsLocal(ref string) bool {
	kind, _, found := strings.Cut(ref, ":")
	return found && (kind == "oci" || kind == "oci-archive" || kind == "docker-archive")
}

// Absolute makes the path in a local ref absolute, so that it means the same anywhere.
func Absolute(ref string) string {
	kind, path, _ := strings.Cut(ref, ":")
	if !IsLocal(ref) || path == "" {
		return ref
	}
	if absolute, err := filepath.Abs(path); err == nil {
		return kind + ":" + absolute
	}
	return ref
}

// SplitTag separates PATH:TAG. Both may hold colons, so the longest path that exists wins.
func SplitTag(s string) (path, tag string) {
	for end := len(s); end > 0; end = strings.LastIndexByte(s[:end], ':') {
		if _, err := os.Stat(s[:end]); err == nil {
			return s[:end], strings.TrimPrefix(s[end:], ":")
		}
	}
	return s, ""
}

// Stream opens the image for arch ("" is this machine's) that a local ref names.
func Stream(ref, arch string) (io.ReadCloser, error) {
	s, err := open(ref, cmp.Or(arch, runtime.GOARCH))
	if err != nil {
		return nil, fault.New(fault.CodeOfFile(err, fault.Invalid), "image %q: %w", ref, err)
	}
	return s, nil
}

type stream struct {
	io.Reader
	io.Closer
}

func open(ref, arch string) (io.ReadCloser, error) {
	kind, rest, _ := strings.Cut(ref, ":")
	if !IsLocal(ref) || rest == "" {
		return nil, errors.New("want oci:DIR, oci-archive:FILE or docker-archive:FILE")
	}
	path, tag := SplitTag(rest)
	openFiles, read := openArchive, readLayout
	switch kind {
	case "oci":
		openFiles = openFolder
	case "docker-archive":
		read = readDockerArchive
	}
	files, err := openFiles(path)
	if err != nil {
		return nil, err
	}
	var line bytes.Buffer
	manifest, layers, err := read(files, tag, arch)
	if err == nil {
		err = json.NewEncoder(&line).Encode(header{streamVersion, manifest})
	}
	if err != nil {
		files.Close()
		return nil, err
	}
	return stream{io.MultiReader(&line, io.MultiReader(layers...)), files}, nil
}

// ReadStream reads the start of a stream. The layers follow in the reader that it returns.
func ReadStream(r io.Reader) (Manifest, io.Reader, error) {
	buffered := bufio.NewReader(r)
	var line []byte
	for more := true; more; {
		part, err := buffered.ReadSlice('\n')
		line, more = append(line, part...), errors.Is(err, bufio.ErrBufferFull)
		if err != nil && !more {
			return Manifest{}, nil, fault.New(fault.Corrupt, "the image stream ended early: %w", err)
		}
		if len(line) > MaxDocument {
			return Manifest{}, nil, errLargeDocument
		}
	}
	var h header
	if err := decode(line, &h); err != nil {
		return Manifest{}, nil, err
	}
	if h.Version != streamVersion {
		return Manifest{}, nil, fault.New(fault.Incompatible,
			"the image stream has version %d, and this kosa8 reads version %d: use the same release on both sides",
			h.Version, streamVersion)
	}
	return h.Manifest, buffered, h.Check()
}
