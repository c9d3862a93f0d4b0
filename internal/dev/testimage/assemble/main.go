// Command assemble is the second half of scripts/test-images. In the folder that it is given, it turns
// node.tar, dev.tar and docker.tar into OCI layouts, and converts those into a store.
package main

import (
	"archive/tar"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"log"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/google/go-containerregistry/pkg/compression"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"github.com/kosa8-vmm/kosa8/internal/dev/testimage"
	"github.com/kosa8-vmm/kosa8/internal/storage/image"
)

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: assemble DIR")
	}
	dir := os.Args[1]
	if _, err := os.Stat(filepath.Join(dir, "dev", "index.json")); err != nil {
		if err := writeLayouts(dir); err != nil {
			log.Fatal(err)
		}
	}
	if _, err := os.Stat(filepath.Join(dir, "docker", "index.json")); err != nil {
		whole := entries(filepath.Join(dir, "docker.tar"), func(*tar.Header) bool { return true })
		if err := writeLayout(filepath.Join(dir, "docker"), whole); err != nil {
			log.Fatal(err)
		}
	}
	if err := convert(dir); err != nil {
		log.Fatal(err)
	}
}

// layer returns an archive that write makes anew each time that it is opened.
func layer(write func(*tar.Writer) error) tarball.Opener {
	return func() (io.ReadCloser, error) {
		r, w := io.Pipe()
		go func() {
			archive := tar.NewWriter(w)
			w.CloseWithError(errors.Join(write(archive), archive.Close()))
		}()
		return r, nil
	}
}

func writeLayouts(dir string) error {
	nodeTar, devTar := filepath.Join(dir, "node.tar"), filepath.Join(dir, "dev.tar")
	before, err := fingerprints(nodeTar)
	if err != nil {
		return err
	}
	after, err := fingerprints(devTar)
	if err != nil {
		return err
	}
	isNode := func(h *tar.Header) bool { return strings.Contains(h.Name, "node") }
	base := []tarball.Opener{
		entries(nodeTar, func(h *tar.Header) bool { return !isNode(h) }),
		entries(nodeTar, isNode),
	}
	if err := writeLayout(filepath.Join(dir, "node"), base...); err != nil {
		return err
	}
	changed := entries(devTar, func(h *tar.Header) bool {
		name := path.Clean(h.Name)
		return h.Typeflag == tar.TypeDir || h.Typeflag == tar.TypeLink || before[name] != after[name]
	})
	return writeLayout(filepath.Join(dir, "dev"), append(base, whiteouts(before, after), changed)...)
}

func writeLayout(dir string, layers ...tarball.Opener) error {
	config := v1.Config{
		Env: []string{"PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"}, Cmd: []string{"bash"},
	}
	// zstd unpacks several times faster than gzip, which counts in the lab.
	return testimage.WriteLayout(dir, config, layers,
		tarball.WithCompression(compression.ZStd), tarball.WithMediaType(types.OCILayerZStd))
}

func entries(name string, keep func(*tar.Header) bool) tarball.Opener {
	return layer(func(w *tar.Writer) error {
		return each(name, func(h *tar.Header, contents io.Reader) error {
			if !keep(h) {
				return nil
			}
			if err := w.WriteHeader(h); err != nil {
				return err
			}
			_, err := io.Copy(w, contents)
			return err
		})
	})
}

func whiteouts(before, after map[string]string) tarball.Opener {
	return layer(func(w *tar.Writer) error {
		for _, name := range slices.Sorted(maps.Keys(before)) {
			if after[name] == "" && after[path.Dir(name)] != "" {
				whiteout := path.Join(path.Dir(name), ".wh."+path.Base(name))
				if err := w.WriteHeader(&tar.Header{Name: whiteout}); err != nil {
					return err
				}
			}
		}
		return nil
	})
}

func fingerprints(name string) (map[string]string, error) {
	prints := map[string]string{}
	return prints, each(name, func(h *tar.Header, contents io.Reader) error {
		sum := sha256.New()
		fmt.Fprintln(sum, h.Typeflag, h.Mode, h.Uid, h.Gid, h.Linkname, h.ModTime.Unix())
		_, err := io.Copy(sum, contents)
		prints[path.Clean(h.Name)] = string(sum.Sum(nil))
		return err
	})
}

func each(name string, visit func(*tar.Header, io.Reader) error) error {
	file, err := os.Open(name)
	if err != nil {
		return err
	}
	defer file.Close()
	for r := tar.NewReader(file); ; {
		h, err := r.Next()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err == nil {
			err = visit(h, r)
		}
		if err != nil {
			return err
		}
	}
}

func convert(dir string) error {
	store, err := image.Open(filepath.Join(dir, "store"), "")
	if err != nil {
		return err
	}
	current := map[string]bool{}
	for _, name := range []string{"node", "dev", "docker"} {
		converted, err := store.Get(context.Background(), "oci:"+filepath.Join(dir, name), image.Options{})
		if err != nil {
			return err
		}
		current[converted.Digest] = true
	}
	_, err = store.Prune(func(i image.Image) bool { return current[i.Digest] })
	return err
}
