//go:build vm

package client_test

import (
	"archive/tar"
	"os"
	"path/filepath"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/tarball"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/internal/dev/testimage"
	"github.com/kosa8-vmm/kosa8/internal/dev/vmtest"
	"github.com/kosa8-vmm/kosa8/internal/storage/image"
)

// fakeBuildah counts its builds on its disk, and "makes" the image in the context. test/job has the real one.
const fakeBuildah = `#!/bin/sh
if [ $1 = build ]; then
	echo >>/workspace/builds; echo made >id; echo "$(cat Dockerfile), build $(wc -l </workspace/builds)"
else
	cp context/made.tar image.tar
fi`

func (f *fixture) testBuild(t *testing.T) {
	dir := t.TempDir()
	made := testimage.Load(t, testimage.Build(t, "", image.Config{}, []testimage.File{{Header: tar.Header{Name: "f"}}}))
	must(t, tarball.WriteToFile(filepath.Join(dir, "made.tar"), name.MustParseReference("made"), made))
	must(t, os.WriteFile(filepath.Join(dir, "Dockerfile"), []byte("FROM scratch\n"), 0o644))
	options := client.BuildOptions{
		File: filepath.Join(dir, "Dockerfile"), Name: "localhost/made", CPUs: 2, Memory: 512 << 20, Egress: "deny",
		Builder: testimage.Build(t, "oci-archive:"+vmtest.Bundle(t).BuiltinImage(), image.Config{},
			[]testimage.File{{Header: tar.Header{Name: "bin/buildah", Mode: 0o755}, Body: fakeBuildah}}),
	}
	for _, want := range []string{"FROM scratch, build 1\n", "FROM scratch, build 2\n"} {
		var output transcript
		options.Output = &output
		if built := get(
			f.BuildImage(t.Context(), options),
		)(
			t,
		); built.Refs[0] != options.Name ||
			output.String() != want {
			t.Errorf("got %+v and %q", built, &output)
		}
	}
	builder := get(f.List(t.Context()))(t)[1]
	if builder.State != "stopped" {
		t.Errorf("the builder is %+v", builder)
	}
	must(t, f.Sandbox(builder.Name).Remove(t.Context()))
	must(t, f.RemoveImage(t.Context(), options.Name))
}
