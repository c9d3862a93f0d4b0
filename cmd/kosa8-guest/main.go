// Command kosa8-guest is the init process of a kosa8 guest. It refuses to run anywhere else.
package main

import (
	"fmt"
	"os"

	"github.com/kosa8-vmm/kosa8/guest/agent"
)

func main() {
	if err := agent.Run(os.Args); err != nil {
		fmt.Fprintln(os.Stderr, "kosa8-guest:", err)
		os.Exit(1)
	}
}
