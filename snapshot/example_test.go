package snapshot_test

import (
	"bytes"
	"context"
	"fmt"
	"log"
	"os"

	"github.com/kosa8-vmm/kosa8/cow"
	"github.com/kosa8-vmm/kosa8/guest"
	"github.com/kosa8-vmm/kosa8/guest/bundle"
	"github.com/kosa8-vmm/kosa8/snapshot"
	"github.com/kosa8-vmm/kosa8/vmm"
)

// This stores a snapshot, copies it by export and import, and lists the store.
func Example() {
	ctx := context.Background()
	dir, err := os.MkdirTemp("", "example")
	check(err)
	defer os.RemoveAll(dir)
	store, err := snapshot.Open(dir)
	check(err)
	defer store.Close()

	key := snapshot.Key{Namespace: snapshot.Snapshots, Name: "first"}
	_, err = store.Save(ctx, key, snapshot.Contents{Blobs: map[string][]byte{"note": []byte("hello")}})
	check(err)
	saved, err := store.Get(key)
	check(err)
	defer saved.Close()
	var exported bytes.Buffer
	check(saved.Export(ctx, &exported))
	key.Name = "second"
	_, err = store.Import(ctx, key, &exported, snapshot.ImportOptions{})
	check(err)

	for _, info := range store.List(snapshot.Snapshots) {
		fmt.Println(info.Name, "holds", info.Size, "bytes")
	}
	// Output:
	// first holds 5 bytes
	// second holds 5 bytes
}

// This stores a running machine, and brings it back.
func Example_checkpoint() {
	ctx := context.Background()
	b, err := bundle.Find("")
	check(err)
	dir, err := os.MkdirTemp("", "example")
	check(err)
	defer os.RemoveAll(dir)
	diskStore, err := cow.OpenDiskStore(dir)
	check(err)
	defer diskStore.Close()
	data, err := diskStore.New(1 << 30)
	check(err)
	disks, err := guest.Disks(ctx, b, data)
	check(err)
	machine, err := vmm.Boot(ctx, vmm.Config{
		Kernel: b.Kernel(), Initramfs: b.Initramfs(), Cmdline: guest.Cmdline, Disks: disks, Memory: 256 << 20,
	})
	check(err)
	defer machine.Close()
	check(guest.NewClient(machine.Dial).Start(ctx))
	_, err = guest.NewClient(machine.Dial).Exec(ctx, guest.Command{Args: []string{"touch", "before-the-save"}})
	check(err)

	checkpoint, err := machine.Checkpoint(nil)
	check(err)
	defer checkpoint.Close()
	state, err := checkpoint.State()
	check(err)
	store, err := snapshot.Open(dir + "/snapshots")
	check(err)
	defer store.Close()
	key := snapshot.Key{Namespace: snapshot.Snapshots, Name: "warm"}
	_, err = store.Save(ctx, key, snapshot.Contents{
		Blobs:   map[string][]byte{"state": state},
		Streams: map[string]cow.Sparse{"memory": checkpoint.Memory(), "data": checkpoint.Disk(0).Writable},
	})
	check(err)

	saved, err := store.Get(key)
	check(err)
	defer saved.Close()
	data, err = diskStore.New(1 << 30)
	check(err)
	check(saved.Load(ctx, "data", data, nil))
	restored, err := vmm.Restore(ctx, vmm.RestoreConfig{
		State: saved.Blob("state"),
		Fill:  func(ram cow.RAM) error { return saved.Load(ctx, "memory", ram, nil) },
		Disks: []vmm.Disk{{Writable: data}, disks[1]},
	})
	check(err)
	copies, err := restored.Become(1)
	check(err)
	defer copies[0].Close()
	check(copies[0].Resume())
	_, err = guest.NewClient(copies[0].Dial).Exec(ctx, guest.Command{Args: []string{"ls"}, Stdout: os.Stdout})
	check(err)
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
