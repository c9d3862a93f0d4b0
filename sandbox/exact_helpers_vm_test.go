//go:build vm && linux

package sandbox

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"
)

// These scripts use only the shell's builtins, because starting a process is what costs most in an emulated guest.
const (
	readName = `read name </run/kosa8/identity; name=${name#name=}; `
	// nap sleeps for the given seconds. It needs the fifo that makeNever makes.
	nap       = `nap() { read -t $1 <>/dev/shm/never; true; }; `
	makeNever = `[ -p /dev/shm/never ] || mkfifo /dev/shm/never; `
)

// addToCounter is startCounter's "count n".
func addToCounter(n int) string {
	return fmt.Sprintf(`echo %d >/tmp/ask; read sum </tmp/answer; echo $sum; `, n)
}

// startTickers pins a sleeping loop to each vCPU, so that each has a timer armed at any fork. Every round logs the
// name that it began under, and the monotonic clock at its end.
func startTickers(t testing.TB, s *Sandbox) {
	t.Helper()
	sh(t, s, makeNever+`for cpu in 0 1; do
	: >/dev/shm/ticked$cpu
	taskset -c $cpu sh -c '`+nap+`while :; do
		`+readName+`nap 0.05; read up idle </proc/uptime
		echo $name $up >>/dev/shm/ticks$0; echo $name 1<>/dev/shm/ticked$0
	done' $cpu >/dev/null 2>&1 &
done`)
}

// awaitTicks ends once a timer that was armed under the present name has fired on each vCPU.
const awaitTicks = nap + readName + `for cpu in 0 1; do
	until read seen </dev/shm/ticked$cpu && [ "$seen" = $name ]; do nap 0.02; done
done; `

func guestFile(t testing.TB, s *Sandbox, path string) string {
	t.Helper()
	var content strings.Builder
	must(t, s.ReadFile(t.Context(), path, &content))
	return content.String()
}

// wholeLines drops a last line that was still being written.
func wholeLines(text string) []string {
	lines := strings.Split(text, "\n")
	return lines[:len(lines)-1]
}

// ticks checks that a vCPU's clock never went back, and counts its ticks by name.
func ticks(t testing.TB, s *Sandbox, cpu int) map[string]int {
	t.Helper()
	counts, last := map[string]int{}, 0.0
	for _, line := range wholeLines(guestFile(t, s, fmt.Sprint("/dev/shm/ticks", cpu))) {
		name, up, _ := strings.Cut(line, " ")
		now := get(strconv.ParseFloat(up, 64))(t)
		if now <= last {
			t.Errorf("%s: on vCPU %d the monotonic clock went from %v to %v", s.Name(), cpu, last, now)
		}
		counts[name], last = counts[name]+1, now
	}
	return counts
}

// monotonic returns the guest's monotonic clock, and checks its wall clock against the host's.
func monotonic(t testing.TB, s *Sandbox, since time.Time) time.Duration {
	t.Helper()
	const slack = 500 * time.Millisecond
	wall, up, _ := strings.Cut(sh(t, s, `read up idle </proc/uptime; echo $EPOCHREALTIME $up`), " ")
	guestTime := time.Unix(0, 0).Add(get(time.ParseDuration(wall + "s"))(t))
	if now := time.Now(); guestTime.Before(since.Add(-slack)) || guestTime.After(now.Add(slack)) {
		t.Errorf("%s: the wall clock says %v, between %v and %v", s.Name(), guestTime, since, now)
	}
	return get(time.ParseDuration(up + "s"))(t)
}

var kernelTrouble = regexp.MustCompile(
	`(?i).*(lockup|\bstall|unstable|blocked for more|BUG:|WARNING: CPU|nobody cared|I/O error|fs error).*`,
)

// quietKernel returns the guest kernel's log, which must show no trouble.
func quietKernel(t testing.TB, s *Sandbox) string {
	t.Helper()
	log := sh(t, s, "dmesg")
	if troubles := kernelTrouble.FindAllString(log, 10); len(troubles) > 0 || log == "" {
		t.Errorf("%s: the kernel's log has %d bytes, with:\n%s", s.Name(), len(log), strings.Join(troubles, "\n"))
	}
	return log
}

// awaitHolds is for tests of what a hold guarantees, since a crowded host can make any guest late.
func awaitHolds(t testing.TB, m *Manager) {
	m.holdTimeout = waitTimeout
	t.Cleanup(func() { m.holdTimeout = holdTimeout })
}
