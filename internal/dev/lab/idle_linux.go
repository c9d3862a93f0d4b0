package lab

import (
	"context"
	"encoding/json"
	"os"
	"os/exec"
)

// stopIdleDaemon clears away the daemon that a user's first command started, only to learn that KVM is unusable.
// One that holds a sandbox or listens on TCP is left alone, and whatever is left, claim names.
func (h Home) stopIdleDaemon(ctx context.Context, program string) {
	if !accepts(h.Socket()) {
		return
	}
	daemon := func(verb string) ([]byte, error) {
		cmd := exec.CommandContext(ctx, program, "--json", "daemon", verb)
		cmd.Env = append(os.Environ(), "KOSA8_HOME="+string(h), "KOSA8_HOST=")
		return cmd.Output()
	}
	var status struct {
		Running, Lab bool
		Sandboxes    int
		Listen       string
	}
	text, err := daemon("status")
	if err == nil && json.Unmarshal(text, &status) == nil && status.Running && !status.Lab && status.Sandboxes == 0 && status.Listen == "" {
		_, _ = daemon("stop")
	}
}
