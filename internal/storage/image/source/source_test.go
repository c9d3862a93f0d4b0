package source

import (
	"archive/tar"
	"bytes"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

type memoryFiles map[string]string

func (m memoryFiles) Close() error { return nil }

func (m memoryFiles) open(name string) (*io.SectionReader, error) {
	data, ok := m[name]
	if !ok {
		return nil, fs.ErrNotExist
	}
	return io.NewSectionReader(strings.NewReader(data), 0, int64(len(data))), nil
}

// add stores a blob, and returns the fields that describe it.
func (m memoryFiles) add(data string) string {
	digest := DigestOf([]byte(data))
	m[blobPath(Blob{Digest: digest})] = data
	return fmt.Sprintf(`"digest":%q,"size":%d`, digest, len(data))
}

// layoutOf has an image for each tag, whose one layer is the tag's text.
func layoutOf(tags ...string) memoryFiles {
	m := memoryFiles{}
	var entries []string
	for _, tag := range tags {
		manifest := m.add(fmt.Sprintf(`{"schemaVersion":2,"config":{%s},"layers":[{%s}]}`, m.add("{}"), m.add(tag)))
		entries = append(entries,
			fmt.Sprintf(`{%s,"annotations":{"org.opencontainers.image.ref.name":%q}}`, manifest, tag))
	}
	m["index.json"] = `{"schemaVersion":2,"manifests":[` + strings.Join(entries, ",") + `]}`
	return m
}

func (m memoryFiles) folder(t *testing.T) string {
	dir := filepath.Join(t.TempDir(), "with:colon")
	check(t, os.MkdirAll(filepath.Join(dir, "blobs/sha256"), 0o700))
	for name, data := range m {
		check(t, os.WriteFile(filepath.Join(dir, name), []byte(data), 0o600))
	}
	return dir
}

func (m memoryFiles) archive(t *testing.T) string {
	var out bytes.Buffer
	w := tar.NewWriter(&out)
	for name, data := range m {
		check(t, w.WriteHeader(&tar.Header{Name: "./" + name, Size: int64(len(data))}))
		_, err := io.WriteString(w, data)
		check(t, err)
	}
	check(t, w.Close())
	name := filepath.Join(t.TempDir(), "image.tar")
	check(t, os.WriteFile(name, out.Bytes(), 0o600))
	return name
}

func TestTagChoosesAnImage(t *testing.T) {
	two := layoutOf("one", "app:two")
	for _, ref := range []string{"oci:" + two.folder(t), "oci-archive:" + two.archive(t)} {
		stream, err := Stream(ref+":app:two", "")
		check(t, err)
		_, layers, err := ReadStream(stream)
		check(t, err)
		if got, _ := io.ReadAll(layers); string(got) != "app:two" {
			t.Errorf("%s gave %q", ref, got)
		}
		stream.Close()
	}
}

func TestBadSources(t *testing.T) {
	outside := filepath.Join(t.TempDir(), "outside")
	check(t, os.WriteFile(outside, []byte("one"), 0o600))
	withLayer := func(replace func(string) error) string {
		dir := layoutOf("one").folder(t)
		name := filepath.Join(dir, blobPath(Blob{Digest: DigestOf([]byte("one"))}))
		check(t, os.Remove(name))
		check(t, replace(name))
		return "oci:" + dir
	}
	index := func(text string) string { return "oci:" + memoryFiles{"index.json": text}.folder(t) }
	escaping := memoryFiles{"manifest.json": fmt.Sprintf(`[{"Config":"../../../../..%s"}]`, outside)}
	for ref, want := range map[string]string{
		withLayer(func(name string) error { return os.Symlink(outside, name) }):         "escapes",
		withLayer(func(name string) error { return syscall.Mkfifo(name, 0o600) }):       "not a regular file",
		withLayer(func(name string) error { return os.WriteFile(name, nil, 0o600) }):    "0 bytes instead of 3",
		index(`{"schemaVersion":2,"manifests":[{"digest":"sha256:../../../outside"}]}`): "not a SHA-256 digest",
		index(`{"schemaVersion":2,"config":{"digest":"x",` +
			`"mediaType":"application/x.snapshot"}}`): "not a container image",
		index(`{"schemaVersion":1}`):                   "schema version 1",
		index(strings.Repeat(" ", MaxDocument+1)):      "limit of 4 MiB",
		"docker-archive:" + escaping.archive(t):        "does not exist",
		"oci:" + layoutOf("one", "two").folder(t):      `one of "one, two"`,
		"oci:" + layoutOf("one").folder(t) + ":three":  `no image named "three"`,
		"oci-archive:" + escaping.archive(t):           "use docker-archive:FILE",
		"docker-archive:" + layoutOf("one").archive(t): "use oci-archive:FILE",
		"oci-archive:" + outside:                       "not a whole tar archive",
		"oci-archive:" + t.TempDir():                   "use oci:DIR",
		"oci:" + outside:                               "use oci-archive:FILE",
		"oci:":                                         "want oci:DIR",
	} {
		if _, err := Stream(ref, ""); err == nil || !strings.Contains(err.Error(), want) ||
			fault.CodeOf(err) == fault.Internal {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestNewerStreamIsRefused(t *testing.T) {
	if _, _, err := ReadStream(strings.NewReader(`{"version":2}` + "\n")); fault.CodeOf(err) != fault.Incompatible {
		t.Errorf("got %v", err)
	}
}

func FuzzManifests(f *testing.F) {
	f.Add(layoutOf("one")["index.json"], "one")
	f.Add(`[{"Config":"index.json","RepoTags":["a:latest"],"Layers":["index.json"]}]`, "a")
	f.Add(`{"version":1,"config":"e30=","layers":[{"size":1}]}`+"\nx", "")
	f.Add(`{"schemaVersion":2,"manifests":[{"platform":{"os":"linux","architecture":"arm64"}}]}`, "")
	f.Fuzz(func(t *testing.T, text, tag string) {
		files := layoutOf("one")
		files["index.json"], files["manifest.json"] = text, text
		for _, read := range []func() (Manifest, []io.Reader, error){
			func() (Manifest, []io.Reader, error) { return readLayout(files, tag, "amd64") },
			func() (Manifest, []io.Reader, error) { return readDockerArchive(files, tag, "amd64") },
			func() (Manifest, []io.Reader, error) {
				m, _, err := ReadStream(strings.NewReader(text))
				return m, nil, err
			},
		} {
			if m, _, err := read(); err == nil {
				check(t, m.Check())
			} else if strings.ContainsRune(err.Error(), 0x1b) {
				t.Fatalf("an escape reached the error %q", err)
			}
		}
	})
}
