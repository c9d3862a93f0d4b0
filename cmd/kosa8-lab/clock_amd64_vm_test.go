//go:build vm && linux && amd64

package main

import (
	"strconv"
	"strings"
	"testing"
)

func TestLabTimersFireOnceOnASlowClock(t *testing.T) {
	// A timer that is not slowed with the clock fires early, and is set again and again.
	const script = `count() { awk '/^ *LOC:|timer$/ { n += $2 } END { print n }' /proc/interrupts; }
		exec 3<> <(:)
		before=$(count); for i in {1..200}; do read -t 0.001 -u 3; done; echo $(($(count) - before))`
	stdout, stderr, _ := finish(t,
		labCommand(t, install(t), "run", "--memory", "1G", "--slow-clock", "4", "bash", "-c", script))
	if fired, err := strconv.Atoi(strings.TrimSpace(stdout)); err != nil || fired < 100 || fired > 600 {
		t.Errorf("200 sleeps took %q timer interrupts; stderr:\n%s", stdout, stderr)
	}
}
