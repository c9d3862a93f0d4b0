package guest_test

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/kosa8-vmm/kosa8/cow"
	"github.com/kosa8-vmm/kosa8/guest"
	"github.com/kosa8-vmm/kosa8/guest/bundle"
	"github.com/kosa8-vmm/kosa8/vmm"
)

// This boots the bundle, forks the machine, and runs a command in each copy.
func Example() {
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
		Kernel: b.Kernel(), Initramfs: b.Initramfs(), Cmdline: guest.Cmdline, Disks: disks,
	})
	check(err)
	defer machine.Close()
	check(guest.NewClient(machine.Dial).Start(ctx))

	run := func(in *vmm.Machine, script string) {
		command := guest.Command{Args: []string{"sh", "-c", script}, Stdout: os.Stdout}
		code, err := guest.NewClient(in.Dial).Exec(ctx, command)
		check(err)
		fmt.Println("exit", code)
	}
	run(machine, "echo before the fork >note")
	forks, err := machine.Fork(1)
	check(err)
	defer forks[0].Close()
	run(forks[0], "cat note && rm note; test -e note")
	run(machine, "cat note")
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
