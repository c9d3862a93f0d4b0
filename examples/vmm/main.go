// Vmm boots the guest bundle, forks the machine, and runs a command in each copy.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"os"

	"github.com/kosa8-vmm/kosa8/cow"
	"github.com/kosa8-vmm/kosa8/guest"
	"github.com/kosa8-vmm/kosa8/guest/bundle"
	"github.com/kosa8-vmm/kosa8/vmm"
)

func main() {
	if err := run(context.Background(), ".kosa8-disks", os.Stdout); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, dir string, out io.Writer) error {
	b, err := bundle.Find("")
	if err != nil {
		return err
	}
	store, err := cow.OpenDiskStore(dir)
	if err != nil {
		return err
	}
	defer store.Close()
	data, err := store.New(1 << 30)
	if err != nil {
		return err
	}
	config := vmm.Config{Kernel: b.Kernel(), Initramfs: b.Initramfs(), Cmdline: guest.Cmdline}
	if config.Disks, err = guest.Disks(ctx, b, data); err != nil {
		return err
	}
	parent, err := vmm.Boot(ctx, config)
	if err != nil {
		return err
	}
	defer parent.Close()
	if err := guest.NewClient(parent.Dial).Start(ctx); err != nil {
		return err
	}
	if err := add(ctx, parent, 100, out); err != nil {
		return err
	}

	children, err := parent.Fork(2)
	if err != nil {
		return err
	}
	defer children[0].Close()
	defer children[1].Close()
	// Each copy starts from 100, and none sees what another adds.
	return errors.Join(add(ctx, children[0], 1, out), add(ctx, children[1], 2, out), add(ctx, parent, 3, out))
}

// add has the guest add n to a total in a file, and print the new total.
func add(ctx context.Context, machine *vmm.Machine, n int, out io.Writer) error {
	script := fmt.Sprintf(`touch total; sum=$(($(cat total) + %d)); echo $sum >total; echo "total: $sum"`, n)
	_, err := guest.NewClient(machine.Dial).Exec(ctx, guest.Command{Args: []string{"sh", "-c", script}, Stdout: out})
	return err
}
