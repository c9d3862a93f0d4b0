package image

import (
	"archive/tar"
	"bytes"
	"errors"
	"io"
	"testing"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/storage/image/source"
)

// smallSpool fills up early, so that a sparse file of many gigabytes costs the fuzzer nothing.
type smallSpool struct{ data []byte }

func (s *smallSpool) Write(p []byte) (int, error) {
	if len(s.data) > 4<<20 {
		return 0, errors.New("full")
	}
	s.data = append(s.data, p...)
	return len(p), nil
}

func (s *smallSpool) ReadAt(p []byte, offset int64) (int, error) {
	return bytes.NewReader(s.data).ReadAt(p, offset)
}

// convertAndRead fails unless the layers are refused with a code, or give a sound file system.
func convertAndRead(t *testing.T, layers ...[]byte) {
	var r recipe
	for _, layer := range layers {
		r.layers, r.diffIDs = append(
			r.layers,
			source.Blob{Size: int64(len(layer))},
		), append(r.diffIDs, source.DigestOf(layer))
	}
	tree, err := convert(t.Context(), r, func(i int) (io.Reader, error) { return bytes.NewReader(layers[i]), nil },
		&smallSpool{}, &reporter{recipe: r})
	if err != nil {
		if fault.CodeOf(err) == fault.Internal || bytes.ContainsRune([]byte(err.Error()), 0x1b) {
			t.Fatalf("bad error %q", err)
		}
		return
	}
	var out bytes.Buffer
	if _, err := tree.WriteTo(&out); err == nil {
		ReadEROFS(t, bytes.NewReader(out.Bytes()))
	} else if err.Error() != "full" {
		t.Fatal(err)
	}
}

// scriptedLayers turns lines of "TYPE NAME [TARGET]" into layers; an empty line starts the next.
func scriptedLayers(script []byte) (layers [][]byte) {
	for _, part := range bytes.SplitN(script, []byte("\n\n"), 8) {
		var layer bytes.Buffer
		w := tar.NewWriter(&layer)
		for line := range bytes.Lines(part) {
			if words := append(bytes.Fields(line), nil, nil); len(words[0]) > 0 {
				h := &tar.Header{Typeflag: words[0][0], Name: string(words[1]), Linkname: string(words[2])}
				if h.Typeflag == tar.TypeReg {
					h.Size, h.PAXRecords = int64(len(line)), map[string]string{xattrPrefix + h.Linkname: h.Name}
				}
				if w.WriteHeader(h) == nil && h.Size > 0 {
					_, _ = w.Write(line)
				}
			}
		}
		w.Close()
		layers = append(layers, layer.Bytes())
	}
	return layers
}

const seedScript = "5 a\n0 a/b user.x\n2 c a\n1 d c/b\n3 e\n6 f\n\n0 c/.wh.b\n0 a/g\n0 a/.wh..wh..opq\n1 a d\n0 ../h/i"

func FuzzConvert(f *testing.F) {
	layers := scriptedLayers([]byte(seedScript))
	var zipped bytes.Buffer
	w := gzip.NewWriter(&zipped)
	_, _ = w.Write(layers[0])
	w.Close()
	f.Add(layers[0], layers[1])
	f.Add(zipped.Bytes(), []byte{})
	f.Add(zstd.EncodeTo(nil, layers[0]), []byte{})
	f.Fuzz(func(t *testing.T, lower, upper []byte) { convertAndRead(t, lower, upper) })
}

// FuzzFlatten gets past tar's checksums, to the rules for whiteouts, links and paths.
func FuzzFlatten(f *testing.F) {
	f.Add([]byte(seedScript))
	f.Fuzz(func(t *testing.T, script []byte) { convertAndRead(t, scriptedLayers(script)...) })
}
