// Command kosa8 creates Linux microVMs, forks them, and tries approaches in the forks.
package main

import (
	"context"
	"os"

	"github.com/kosa8-vmm/kosa8/internal/frontend/cli"
)

func main() {
	streams := cli.Streams{Stdin: os.Stdin, Stdout: os.Stdout, Stderr: os.Stderr}
	os.Exit(cli.Run(context.Background(), os.Args[1:], streams))
}
