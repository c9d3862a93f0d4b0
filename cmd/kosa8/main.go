// Command kosa8 creates Linux microVMs, forks them, and tries approaches in the forks.
package main

import (
	"os"

	"github.com/kosa8-vmm/kosa8/internal/frontend/cli"
)

func main() { os.Exit(cli.Main()) }
