package worker

import (
	"os"
	"strconv"

	"github.com/kosa8-vmm/kosa8/internal/machine/space"
)

// nameProcess replaces "exe", which is how ps would show a worker.
func nameProcess() { _ = os.WriteFile("/proc/self/comm", []byte(processName), 0) }

func setExpendable(expendable bool) error {
	own, err := os.OpenFile("/proc/self/oom_score_adj", os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	defer own.Close()
	return space.SetOOMScore(own, strconv.Itoa(os.Getppid()), expendable)
}
