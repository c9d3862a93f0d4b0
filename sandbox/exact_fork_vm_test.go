//go:build vm && linux

package sandbox

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/kosa8-vmm/kosa8/sandbox/internal/history"
)

func TestVMTimeGoesOnInEveryCopy(t *testing.T) {
	const untouched = time.Second
	ctx := t.Context()
	parent := create(t, "web", Config{})
	startTickers(t, parent)
	began := time.Now()
	before := monotonic(t, parent, began)
	get(parent.Checkpoint(ctx, CheckpointOptions{}))(t)
	ranBefore := time.Since(began)
	must(t, parent.Pause(ctx))
	settle(t, inner(parent).m)

	child := fork(t, parent, 1)[0]
	time.Sleep(untouched)
	grandchild := fork(t, child, 1)[0]
	must(t, child.Remove(ctx))
	time.Sleep(untouched)
	for cpu := range testCPUs {
		// A lost timer that the host's next message revives would give one or two.
		if counts := ticks(t, grandchild, cpu); counts[child.Name()] < 4 || counts[grandchild.Name()] < 4 {
			t.Errorf("vCPU %d, left alone for %v in each copy, ticked %v", cpu, untouched, counts)
		}
	}
	monotonic(t, grandchild, time.Now())
	quietKernel(t, grandchild)
	must(t, grandchild.Remove(ctx))

	resumed := time.Now()
	must(t, parent.Resume(ctx))
	monotonic(t, parent, resumed)
	for _, from := range []string{"RAM", "disk"} {
		if from == "disk" {
			inner(parent).checkpoints.Evict(history.AllDurable)
		}
		rewound := time.Now()
		get(parent.Rewind(ctx, ""))(t)
		passed := monotonic(t, parent, rewound) - before
		if ran := ranBefore + time.Since(rewound); passed <= 0 || passed > ran+untouched/10 {
			t.Errorf(
				"after a rewind from %s the monotonic clock moved %v, while the guest ran for at most %v",
				from,
				passed,
				ran,
			)
		}
	}
	must(t, parent.Rename(ctx, "renamed"))
	expect(t, parent, awaitTicks+"cat /run/kosa8/identity", "name=renamed\ngeneration=2")
	for cpu := range testCPUs {
		ticks(t, parent, cpu)
	}
	quietKernel(t, parent)
}

// drawLoop logs kernel randomness until it has drawn five times since its name changed or it was told to stop.
// Each line starts with the scheduler's nanosecond counters, so lines that began before a fork start alike in every
// copy, and later ones do not.
const drawLoop = `left=5; while [ $left -gt 0 ]; do
	read ran waited slices </proc/self/schedstat
	` + readName + `read -n 13 random </proc/sys/kernel/random/uuid
	echo $ran.$waited $name $random >>/dev/shm/draws
	if [ $name != web ] || [ -e /dev/shm/stop ]; then left=$((left-1)); fi
done; : >/dev/shm/drawn`

func TestVMRunningLoopDrawsItsOwnRandomness(t *testing.T) {
	ctx := t.Context()
	parent := create(t, "web", Config{})
	awaitHolds(t, inner(parent).m)
	sh(t, parent, makeNever+nap+"("+drawLoop+") >/dev/null 2>&1 & until [ -s /dev/shm/draws ]; do nap 0.02; done")
	copies := fork(t, parent, 3)
	get(parent.Checkpoint(ctx, CheckpointOptions{}))(t)

	type draw struct{ stamp, name, random string }
	draws := func(s *Sandbox) (all []draw) {
		sh(t, s, nap+": >/dev/shm/stop; until [ -e /dev/shm/drawn ]; do nap 0.02; done")
		for _, line := range wholeLines(guestFile(t, s, "/dev/shm/draws")) {
			var d draw
			get(fmt.Sscan(line, &d.stamp, &d.name, &d.random))(t)
			all = append(all, d)
		}
		return all
	}
	original := draws(parent)
	drawnAt := map[string]string{}
	for _, d := range original {
		drawnAt[d.random] = d.stamp
	}
	check := func(s *Sandbox) {
		own := 0
		for i, d := range draws(s) {
			if stamp, seen := drawnAt[d.random]; seen && stamp != d.stamp {
				t.Fatalf("%s drew %s after the fork, and so did another copy", s.Name(), d.random)
			}
			drawnAt[d.random] = d.stamp
			if i < len(original) && d.stamp == original[i].stamp {
				continue
			}
			if own++; d.name != s.Name() {
				t.Fatalf("%s ran user code under the name %s, so before it had reseeded", s.Name(), d.name)
			}
		}
		if own == 0 {
			t.Errorf("%s drew nothing of its own", s.Name())
		}
	}
	for _, child := range copies {
		check(child)
	}
	for range 2 {
		get(parent.Rewind(ctx, ""))(t)
		check(parent)
	}
}

func TestVMSilentGuestIsForkedWithAWarning(t *testing.T) {
	const reseeded = "reseeded due to virtual machine fork"
	ctx := t.Context()
	parent := create(t, "web", Config{})
	startCounter(t, parent)
	reseeds := strings.Count(quietKernel(t, parent), reseeded)

	// Stopping its vCPUs behind the sandbox's back makes a guest that cannot answer.
	_, inst := inner(parent).view()
	must(t, inst.vm.Pause())
	result := get(parent.Fork(ctx, ForkOptions{}))(t)
	checkpoint := get(parent.Checkpoint(ctx, CheckpointOptions{}))(t)
	must(t, inst.vm.Resume())
	if !strings.Contains(result.Warning, "VMGenID") || result.PauseMS < 1000 || checkpoint.Warning != result.Warning {
		t.Errorf("got %+v and %+v", result, checkpoint)
	}
	child := result.Sandboxes[0].Sandbox
	expect(t, child, addToCounter(1)+readName+"echo $name", "1\n"+child.Name())
	eventually(t, "VMGenID reseeds the child",
		func() bool { return strings.Count(quietKernel(t, child), reseeded) > reseeds })

	// The holds that reach the parent late must not leave it frozen.
	expect(t, parent, addToCounter(2), "2")
	awaitHolds(t, inner(parent).m)
	if warning := get(parent.Fork(ctx, ForkOptions{}))(t).Warning; warning != "" {
		t.Errorf("a guest that answers got the warning %q", warning)
	}
}

// A feed is random input for a command, which ends when the feed is closed.
type feed struct {
	blocks chan struct{} // each allows a block; nil for no limit
	closed chan struct{}
	source *rand.ChaCha8
	sent   bytes.Buffer // to be read only once the command has ended
}

const feedBlock = 4096

func newFeed(blocks chan struct{}) *feed {
	return &feed{blocks: blocks, closed: make(chan struct{}), source: rand.NewChaCha8([32]byte{})}
}

func (f *feed) Read(p []byte) (int, error) {
	if f.blocks != nil {
		select {
		case <-f.blocks:
			p = p[:feedBlock]
		case <-f.closed:
		}
	}
	select {
	case <-f.closed:
		return 0, io.EOF
	default:
	}
	n, _ := f.source.Read(p) // it never fails
	return f.sent.Write(p[:n])
}

// background runs a command that must succeed, and returns a function that waits for its end.
func background(t *testing.T, s *Sandbox, script string, stdin io.Reader, stdout io.Writer) (wait func()) {
	t.Helper()
	var stderr strings.Builder
	command := Shell(script)
	command.Stdin, command.Stdout, command.Stderr = stdin, stdout, &stderr
	process := get(s.Spawn(t.Context(), command))(t)
	var copying sync.WaitGroup
	copying.Go(func() { _, _ = process.Wait() }) // the second Wait has the same result
	t.Cleanup(copying.Wait)
	return func() {
		t.Helper()
		if exit, err := process.Wait(); err != nil || exit.Code != 0 {
			t.Fatalf("%s: %q ended with %+v: %v", s.Name(), script, exit, errors.Join(err, errors.New(stderr.String())))
		}
	}
}

// diskLoop writes past the page cache and reads back, until told to stop. It then prints more than any buffer on the
// way to the host holds.
const diskLoop = `cd /dev/shm; head -c 262144 /dev/urandom >0; head -c 262144 /dev/urandom >1
i=0; until [ -e stop ]; do
	i=$((1-i))
	dd if=$i of=/workspace/load bs=4k oflag=direct conv=fsync,notrunc status=none &&
		dd if=/workspace/load bs=4k iflag=direct status=none | cmp - $i >&2 || { echo wrong >verdict; exit 1; }
	: >busy
done
head -c 1000000 /dev/zero && echo right >verdict`

func TestVMForksLoseNoTraffic(t *testing.T) {
	const verdict = nap + "cd /dev/shm; : >stop; until [ -s verdict ]; do nap 0.02; done; cat verdict"
	parent := create(t, "web", Config{})
	var printed bytes.Buffer
	awaitDisk := background(t, parent, diskLoop, nil, &printed)
	sh(t, parent, makeNever+nap+"until [ -e /dev/shm/busy ]; do nap 0.02; done")
	input, echoed := newFeed(nil), sha256.New()
	awaitEcho := background(t, parent, "cat", input, echoed)
	for round := range 3 {
		child := fork(t, parent, 1)[0]
		expect(t, child, verdict, "right")
		if round == 0 {
			quietKernel(t, child)
		}
		must(t, child.Remove(t.Context()))
	}
	close(input.closed)
	awaitEcho()
	if sent := sha256.Sum256(input.sent.Bytes()); input.sent.Len() == 0 || !bytes.Equal(sent[:], echoed.Sum(nil)) {
		t.Errorf("the parent's stream of %d bytes came back changed", input.sent.Len())
	}
	expect(t, parent, verdict, "right")
	if awaitDisk(); printed.Len() != 1000000 {
		t.Errorf("the parent's command printed %d bytes", printed.Len())
	}
	quietKernel(t, parent)
	t.Logf("echoed %d bytes", input.sent.Len())
}
