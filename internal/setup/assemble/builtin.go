package assemble

import (
	"archive/tar"
	"bytes"
	"crypto/sha256"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

type entry struct {
	tar.Header
	data []byte
}

func folder(name string, mode int64) entry {
	return entry{Header: tar.Header{Typeflag: tar.TypeDir, Name: name + "/", Mode: mode}}
}

func file(name string, mode int64, data []byte) entry {
	return entry{tar.Header{Typeflag: tar.TypeReg, Name: name, Mode: mode, Size: int64(len(data))}, data}
}

func link(name, target string) entry {
	return entry{Header: tar.Header{Typeflag: tar.TypeSymlink, Name: name, Linkname: target, Mode: 0o777}}
}

func archive(entries []entry) ([]byte, error) {
	var out bytes.Buffer
	w := tar.NewWriter(&out)
	for _, e := range entries {
		if err := w.WriteHeader(&e.Header); err != nil {
			return nil, err
		}
		if _, err := w.Write(e.data); err != nil {
			return nil, err
		}
	}
	err := w.Close()
	return out.Bytes(), err
}

// builtinImage returns a reproducible OCI archive with BusyBox and the few files that programs expect.
func builtinImage(busybox []byte, arch string) ([]byte, error) {
	layer, err := builtinLayer(busybox)
	if err != nil {
		return nil, err
	}
	var blobs []entry
	describe := func(kind string, data []byte) string {
		sum := sha256.Sum256(data)
		blobs = append(blobs, file(fmt.Sprintf("blobs/sha256/%x", sum), 0o644, data))
		return fmt.Sprintf(`{"mediaType":"application/vnd.oci.image.%s","digest":"sha256:%x","size":%d}`,
			kind, sum, len(data))
	}
	layerDescriptor := describe("layer.v1.tar", layer)
	config := fmt.Appendf(nil, `{"architecture":%q,"os":"linux",`+
		`"config":{"Env":["PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"],"Cmd":["sh"]},`+
		`"rootfs":{"type":"layers","diff_ids":["sha256:%x"]}}`, arch, sha256.Sum256(layer))
	manifest := fmt.Appendf(nil, `{"schemaVersion":2,"mediaType":"application/vnd.oci.image.manifest.v1+json",`+
		`"config":%s,"layers":[%s]}`, describe("config.v1+json", config), layerDescriptor)
	index := fmt.Appendf(nil, `{"schemaVersion":2,"manifests":[%s]}`, describe("manifest.v1+json", manifest))
	slices.Reverse(blobs) // a reader of the stream meets the manifest, the configuration and then the layer
	return archive(append([]entry{
		file("oci-layout", 0o644, []byte(`{"imageLayoutVersion":"1.0.0"}`)), file("index.json", 0o644, index),
		folder("blobs", 0o755), folder("blobs/sha256", 0o755),
	}, blobs...))
}

func builtinLayer(busybox []byte) ([]byte, error) {
	names := applets(busybox)
	if !slices.Contains(names, "sh") {
		return nil, fault.New(fault.Incompatible, "this BusyBox has no sh")
	}
	var entries []entry
	for _, name := range strings.Fields("bin dev etc home proc run sys usr usr/local usr/local/bin var var/log") {
		entries = append(entries, folder(name, 0o755))
	}
	entries = append(entries,
		folder("root", 0o700), folder("tmp", 0o1777), folder("var/tmp", 0o1777),
		link("sbin", "bin"), link("usr/bin", "../bin"), link("usr/sbin", "../bin"), link("var/run", "../run"),
		file("etc/passwd", 0o644,
			[]byte("root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/nonexistent:/bin/false\n")),
		file("etc/group", 0o644, []byte("root:x:0:\nnogroup:x:65534:\n")),
		file("etc/nsswitch.conf", 0o644, []byte("passwd: files\ngroup: files\nhosts: files dns\n")),
		file("etc/os-release", 0o644, []byte("NAME=kosa8\nID=kosa8\nPRETTY_NAME=\"kosa8 built-in image\"\n")),
		file("bin/busybox", 0o755, busybox),
	)
	for _, name := range names {
		if name != "busybox" {
			entries = append(entries, link("bin/"+name, "busybox"))
		}
	}
	return archive(entries)
}

var appletName = regexp.MustCompile(`^(\[\[?|[a-z][a-z0-9_.-]*)$`)

// applets lists the commands of a BusyBox, which may be for another architecture and so cannot be asked.
// Its table is a run of sorted C strings that starts with "[" and "[[".
func applets(busybox []byte) []string {
	start := bytes.Index(busybox, []byte("[\x00[[\x00"))
	if start < 0 {
		return nil
	}
	var names []string
	for name := range bytes.SplitSeq(busybox[start:], []byte{0}) {
		if !appletName.Match(name) || len(names) > 0 && string(name) <= names[len(names)-1] {
			break
		}
		names = append(names, string(name))
	}
	return names
}
