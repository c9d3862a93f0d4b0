//go:build vm && linux

package sandbox

import (
	"bytes"
	"fmt"
	"io"
	"strings"
	"sync"
	"testing"
)

// sighting is output that notes whether a text has come, and keeps no more than that needs.
type sighting struct {
	text string

	mu   sync.Mutex
	tail []byte
	seen bool
}

func (s *sighting) Write(data []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.tail = append(s.tail, data...)
	s.seen = s.seen || bytes.Contains(s.tail, []byte(s.text))
	s.tail = s.tail[max(len(s.tail)-len(s.text), 0):]
	return len(data), nil
}

func (s *sighting) happened() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.seen
}

func TestVMLongNeighbourOutlastsAHostileSandbox(t *testing.T) {
	const hostileDisk, flood = 64 << 20, "00000000000000000000000"
	// A lower limit brings the bomb to full strength sooner.
	const fewPids = "echo 100 >/sys/fs/cgroup/pids.max; "
	ctx, m := t.Context(), manager(t)
	hostileConfig := Config{CPUs: testCPUs, Memory: testMemory, Disk: hostileDisk}
	must(t, get(m.Create(ctx, "warm", hostileConfig))(t).Remove(ctx)) // the template for this disk size stays
	everythingBack := wantEverythingBack(t)
	neighbour := get(m.Create(ctx, "neighbour", testConfig(Config{})))(t)
	startCounter(t, neighbour)
	round := 0

	// Each script goes on for ever, and prints its sign once it has reached the limit.
	for _, abuse := range []struct{ name, script, sign string }{
		{"fork bomb", fewPids + "bomb() { while :; do bomb & done; }; bomb & exec sleep 1000", "can't fork"},
		{
			"memory hog",
			"hog() { while :; do dd if=/dev/zero of=/dev/null bs=300M; echo status $?; done; }; hog & hog",
			"status 137",
		},
		{
			"console flood",
			"mknod /tmp/console c 4 64; exec 3>/tmp/console; while :; do printf '\\033[2Jflood %02000d' 0 >&3; done",
			flood,
		},
		{
			"full disk", "while :; do dd if=/dev/zero of=junk$((n+=1)) bs=1M oflag=direct; sleep 0.1; done",
			"No space left",
		},
	} {
		t.Run(abuse.name, func(t *testing.T) {
			hostile := get(m.Create(ctx, "hostile", hostileConfig))(t)
			t.Cleanup(func() { m.reap(inner(hostile)) })
			before := measureHoldings(t, m)
			sign := &sighting{text: abuse.sign}
			// A flood's serial interrupts can starve the guest's own agent, so nothing may wait for that once it has
			// begun.
			command := Shell("read begin; " + abuse.script)
			input, begin := io.Pipe()
			command.Stdin, command.Stdout, command.Stderr = input, sign, sign
			process := get(hostile.Spawn(ctx, command))(t)
			must(t, begin.Close())
			ended := make(chan struct{})
			go func() {
				defer close(ended)
				_, _ = process.Wait() // it ends with its sandbox
			}()
			eventually(t, "the hostile sandbox prints "+abuse.sign, func() bool {
				return sign.happened() ||
					abuse.sign == flood && strings.Contains(get(hostile.Inspect(ctx))(t).Console, flood)
			})

			round++
			expect(t, neighbour, fmt.Sprintf("echo %d >file; sync file; %s", round, addToCounter(1)), fmt.Sprint(round))
			child := fork(t, neighbour, 1)[0]
			expect(t, child, "cat file; "+addToCounter(10), fmt.Sprintf("%d\n%d", round, round+10))
			must(t, child.Remove(ctx))

			details := get(hostile.Inspect(ctx))(t)
			if details.State != Running || len(details.Console) > 16<<10 || details.Usage.Private > testMemory+8<<20 {
				t.Errorf(
					"it is %s, with %d bytes of console and %+v",
					details.State,
					len(details.Console),
					details.Usage,
				)
			}
			if flooded := strings.Contains(details.Console, flood); flooded != (abuse.sign == flood) {
				t.Errorf("its console ends with %q", details.Console[max(len(details.Console)-200, 0):])
			}
			now := measureHoldings(t, m)
			for kind, allowed := range (holdings{
				"heap bytes": 16 << 20, "disk bytes": hostileDisk + 4<<20, "goroutines": 30, "descriptors": 30,
				"open disk layers": 4,
			}) {
				if now[kind] > before[kind]+allowed {
					t.Errorf("%s grew from %d to %d", kind, before[kind], now[kind])
				}
			}
			select {
			case <-ended:
				t.Error("the abuse stopped too soon")
			default:
			}
			must(t, hostile.Remove(ctx))
			<-ended
		})
	}
	everythingBack()
}
