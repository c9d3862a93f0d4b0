package kvm_test

import (
	"context"
	"fmt"
	"log"

	"github.com/kosa8-vmm/kosa8/guest"
	"github.com/kosa8-vmm/kosa8/guest/bundle"
	"github.com/kosa8-vmm/kosa8/kvm"
	"github.com/kosa8-vmm/kosa8/vmm"
)

func Example() {
	if err := kvm.Check(); err != nil {
		fmt.Println(err)
		return
	}
	b, err := bundle.Find("")
	check(err)
	machine, err := vmm.Boot(context.Background(), vmm.Config{
		Backend: kvm.Backend(), Kernel: b.Kernel(), Initramfs: b.Initramfs(), Cmdline: guest.Cmdline,
	})
	check(err)
	defer machine.Close()
	check(machine.Pause())
	fmt.Println("started and paused a machine")
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
