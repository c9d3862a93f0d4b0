//go:build !linux

package main

import (
	"fmt"
	"os"
)

func main() {
	fmt.Fprintln(os.Stderr, "kosa8-lab: the lab runs only on Linux")
	os.Exit(1)
}
