package worker

import (
	"bytes"
	"fmt"
	"os"
	"strconv"
)

// nameProcess replaces "exe", which is how ps would show a worker.
func nameProcess() { _ = os.WriteFile("/proc/self/comm", []byte(processName), 0) }

// setExpendable goes by the caller's score, as the space strategy does.
func setExpendable(expendable bool) error {
	callers, err := os.ReadFile(fmt.Sprintf("/proc/%d/oom_score_adj", os.Getppid()))
	if err != nil {
		return err
	}
	score, err := strconv.Atoi(string(bytes.TrimSpace(callers)))
	if err != nil {
		return err
	}
	if expendable {
		score = min(score+800, 1000)
	}
	return os.WriteFile("/proc/self/oom_score_adj", []byte(strconv.Itoa(score)), 0)
}
