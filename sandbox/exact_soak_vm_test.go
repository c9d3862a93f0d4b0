//go:build vm && linux

package sandbox

import (
	"crypto/md5"
	"fmt"
	"math/rand/v2"
	"os"
	"strings"
	"testing"
	"time"
)

// soakCount chooses between the count for `make test` and the one for `make soak`.
func soakCount(small, full int) int {
	if os.Getenv("KOSA8_SOAK") == "1" {
		return full
	}
	return small
}

// While each fork is made, the parent is taking a stream from the host and writing it past its page cache.
func TestVMManyForksSoak(t *testing.T) {
	const blocksPerRound = 32
	ctx, m := t.Context(), manager(t)
	rounds, batch := soakCount(4, 200), soakCount(2, 5)
	everythingBack := wantEverythingBack(t)
	awaitHolds(t, m)
	parent := create(t, "web", Config{})
	startCounter(t, parent)
	sh(t, parent, makeNever)
	input := newFeed(make(chan struct{}, rounds*blocksPerRound+1))
	awaitLoad := background(t, parent, "dd of=load bs=4k iflag=fullblock oflag=direct status=none", input, nil)
	input.blocks <- struct{}{}
	stream := make([]byte, cap(input.blocks)*feedBlock)
	get(rand.NewChaCha8([32]byte{}).Read(stream))(t)
	written := func() int {
		info, _ := parent.Stat(ctx, "load") // it is absent at first
		return int(info.Size)
	}
	eventually(t, "the load begins", func() bool { return written() > 0 })

	var base holdings
	drawn, unquiesced, start := map[string]bool{}, 0, time.Now()
	for round := range rounds {
		block := written()/feedBlock - 1
		for range blocksPerRound {
			input.blocks <- struct{}{}
		}
		result := get(parent.Fork(ctx, ForkOptions{Count: batch}))(t)
		if result.Warning != "" {
			unquiesced++
		}
		for i, child := range result.Sandboxes {
			// Identity, a process's memory, a timer, randomness, and the last block that had been written.
			output := sh(t, child.Sandbox, readName+"echo $name; "+addToCounter(i+1)+nap+fmt.Sprintf(
				"nap 0.001; read -n 18 random </proc/sys/kernel/random/uuid; echo $random; "+
					"printf '['; dd if=load bs=4k skip=%d count=1 iflag=direct status=none; printf ']'", block))
			rest, named := strings.CutPrefix(output, fmt.Sprintf("%s\n%d\n", child.Name, i+1))
			random, content, _ := strings.Cut(rest, "\n")
			if !named || drawn[random] || content != "["+string(stream[block*feedBlock:][:feedBlock])+"]" {
				t.Fatalf("child %d of round %d, %s, printed %.100q", i, round, child.Name, output)
			}
			drawn[random] = true
			must(t, child.Sandbox.Remove(ctx))
		}
		if round == 0 {
			base = baseline(t, m)
		}
		if made := (round + 1) * batch; made%100 == 0 {
			t.Logf("%d forks in %v", made, time.Since(start))
		}
	}
	t.Logf("%d forks, made %d at a time, in %v", len(drawn), batch, time.Since(start))
	if unquiesced > 0 {
		t.Errorf("%d of %d holds went unanswered", unquiesced, rounds)
	}
	eventually(t, "the load has been written", func() bool { return written() == len(stream) })
	close(input.closed)
	awaitLoad()
	expect(t, parent, addToCounter(0)+"dd if=load bs=1M iflag=direct status=none | md5sum",
		fmt.Sprintf("0\n%x  -", md5.Sum(stream)))
	quietKernel(t, parent)
	wantHoldings(t, m, "after the forks", base, afterForks(int64(rounds), int64(len(stream))+4<<20))
	everythingBack()
}

// Each link rewrites one file, so a disk whose layers did not merge would grow with the depth.
func TestVMDeepChainSoak(t *testing.T) {
	ctx, m, depth := t.Context(), manager(t), soakCount(6, 100)
	everythingBack := wantEverythingBack(t)
	awaitHolds(t, m)
	s := create(t, "link", Config{})
	startCounter(t, s)
	startTickers(t, s)
	const rewrite = "dd of=cell bs=256k oflag=direct conv=sync,notrunc,fsync status=none <<E\n%d\nE\n"
	sh(t, s, fmt.Sprintf(rewrite, 0))

	var base holdings
	start := time.Now()
	for generation := 1; generation <= depth; generation++ {
		result := get(s.Fork(ctx, ForkOptions{Prefix: fmt.Sprintf("link%d-", generation)}))(t)
		if result.Warning != "" {
			t.Errorf("at depth %d the hold went unanswered", generation)
		}
		must(t, s.Remove(ctx))
		s = result.Sandboxes[0].Sandbox
		got := sh(
			t,
			s,
			"dd if=cell bs=4k count=1 iflag=direct status=none; "+fmt.Sprintf(rewrite, generation)+addToCounter(1)+
				"{ read a; read b; } </run/kosa8/identity; echo $a $b; "+awaitTicks,
		)
		want := fmt.Sprintf("%d\n%d\nname=%s generation=%[2]d", generation-1, generation, s.Name())
		if got = strings.ReplaceAll(got, "\x00", ""); got != want {
			t.Fatalf("at depth %d got %q, want %q", generation, got, want)
		}
		if generation == 1 {
			base = baseline(t, m)
		}
	}
	t.Logf("a chain %d deep in %v", depth, time.Since(start))
	for cpu := range testCPUs {
		ticks(t, s, cpu)
	}
	monotonic(t, s, time.Now())
	quietKernel(t, s)
	// The guest's journal is 4 MiB or more, and each sync moves on in it.
	wantHoldings(t, m, "at the end of the chain", base, afterForks(int64(depth), 768<<10+int64(depth)*32<<10))
	everythingBack()
}
