package bundle_test

import (
	"fmt"
	"log"
	"path/filepath"

	"github.com/kosa8-vmm/kosa8/guest/bundle"
)

func Example() {
	b, err := bundle.Find("")
	check(err)
	check(b.Verify())
	fmt.Println("boot", filepath.Base(b.Kernel()), "with", filepath.Base(b.Initramfs()))
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
