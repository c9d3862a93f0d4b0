// Command checkkvm tells scripts, by its status, whether this machine can run Linux guests without the lab.
package main

import (
	"fmt"
	"os"

	"github.com/kosa8-vmm/kosa8/vmm"
)

func main() {
	if err := vmm.Check(); err != nil {
		fmt.Println(err)
		os.Exit(1)
	}
}
