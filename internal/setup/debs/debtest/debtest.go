// Package debtest makes Debian packages for tests. It holds no locks.
package debtest

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"fmt"
	"testing"
)

// Build returns a package with the given control stanza and files.
func Build(t testing.TB, control string, files map[string]string) []byte {
	deb := []byte("!<arch>\n")
	add := func(name string, data []byte) {
		deb = append(fmt.Appendf(deb, "%-16s%-12d%-6d%-6d%-8o%-10d`\n", name, 0, 0, 0, 0o644, len(data)), data...)
		if len(data)%2 == 1 {
			deb = append(deb, '\n')
		}
	}
	add("debian-binary", []byte("2.0\n"))
	add("control.tar.gz", archive(t, map[string]string{"control": control}))
	add("data.tar.gz", archive(t, files))
	return deb
}

func archive(t testing.TB, files map[string]string) []byte {
	var out bytes.Buffer
	check := func(err error) {
		if err != nil {
			t.Fatal(err)
		}
	}
	packer := gzip.NewWriter(&out)
	w := tar.NewWriter(packer)
	for name, contents := range files {
		check(w.WriteHeader(&tar.Header{Name: "./" + name, Mode: 0o644, Size: int64(len(contents))}))
		_, err := w.Write([]byte(contents))
		check(err)
	}
	check(w.Close())
	check(packer.Close())
	return out.Bytes()
}
