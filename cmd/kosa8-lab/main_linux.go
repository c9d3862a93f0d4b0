package main

import (
	"fmt"
	"os"

	"github.com/kosa8-vmm/kosa8/internal/dev/lab"
)

func main() {
	if lab.IsInit() {
		fmt.Fprintln(os.Stderr, "kosa8-lab init:", lab.Init())
		os.Exit(1)
	}
	os.Exit(execute(os.Args[1:]))
}
