package oci_test

import (
	"context"
	"fmt"
	"io"
	"log"
	"net/http/httptest"
	"os"

	"github.com/google/go-containerregistry/pkg/registry"

	"github.com/kosa8-vmm/kosa8/snapshot"
	"github.com/kosa8-vmm/kosa8/snapshot/oci"
)

// This pushes a snapshot to a registry, and pulls it back under another name.
func Example() {
	ctx := context.Background()
	server := httptest.NewServer(registry.New(registry.Logger(log.New(io.Discard, "", 0))))
	defer server.Close()
	ref, options := server.Listener.Addr().String()+"/team/warm:v1", oci.Options{Login: &oci.Login{}}

	dir, err := os.MkdirTemp("", "example")
	check(err)
	defer os.RemoveAll(dir)
	store, err := snapshot.Open(dir)
	check(err)
	defer store.Close()
	key := snapshot.Key{Namespace: snapshot.Snapshots, Name: "warm"}
	_, err = store.Save(ctx, key, snapshot.Contents{Blobs: map[string][]byte{"note": []byte("hello")}})
	check(err)
	saved, err := store.Get(key)
	check(err)
	defer saved.Close()

	_, err = oci.Push(ctx, ref, func(w io.Writer) error { return saved.Export(ctx, w) }, options)
	check(err)
	export, err := oci.Pull(ctx, ref, options)
	check(err)
	defer export.Close()
	key.Name = "pulled"
	info, err := store.Import(ctx, key, export, snapshot.ImportOptions{})
	check(err)
	fmt.Println(info.Name, "holds", info.Size, "bytes")
	// Output: pulled holds 5 bytes
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
