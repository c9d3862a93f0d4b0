package agent_test

import (
	"fmt"
	"os"

	"github.com/kosa8-vmm/kosa8/guest/agent"
)

// This is all of the guest's init. Anywhere else, Run refuses.
func Example() {
	fmt.Println(agent.Run(os.Args))
	// Output: this program runs only as PID 1 of a kosa8 guest; use the kosa8 command
}
