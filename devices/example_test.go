package devices_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"strings"

	"github.com/kosa8-vmm/kosa8/cow"
	"github.com/kosa8-vmm/kosa8/devices"
	"github.com/kosa8-vmm/kosa8/guest"
	"github.com/kosa8-vmm/kosa8/guest/bundle"
	"github.com/kosa8-vmm/kosa8/vmm"
)

// This gives a machine a third disk, a network card and a console, and asks over vsock what its guest sees.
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
	disks = append(disks, devices.Disk{ReadOnly: strings.NewReader("hello"), Size: 1 << 20, Protected: true})
	console, err := os.Create(dir + "/console.log")
	check(err)
	defer console.Close()
	machine, err := vmm.Boot(ctx, vmm.Config{
		Kernel:    b.Kernel(),
		Initramfs: b.Initramfs(),
		Cmdline:   guest.Cmdline,
		Disks:     disks,
		Network:   true,
		Console:   console,
	})
	check(err)
	defer machine.Close()
	check(guest.NewClient(machine.Dial).Start(ctx))

	_, err = guest.NewClient(machine.Dial).Exec(ctx, guest.Command{
		Args:   []string{"sh", "-c", "cd /sys/class; echo sectors $(cat block/vdc/size), MTU $(cat net/eth0/mtu)"},
		Stdout: os.Stdout,
	})
	check(err)
	fmt.Println("the host expects MTU", devices.MTU)
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
