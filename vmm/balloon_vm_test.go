//go:build vm && linux

package vmm

import (
	"encoding/binary"
	"fmt"
	"io"
	"math/rand/v2"
	"strconv"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

const (
	blockSize   = 8 << 20
	reportDelay = 3 * time.Second // after which Linux has begun to report what was freed
)

// block is memory of the test guest in which each page holds a number of its own.
type block struct {
	data []byte
	seed uint64
}

var guestBlocks []block

// answerAboutBlocks is the guest's half. Each verb ends by checking every page, and counting the blocks.
func answerAboutBlocks(verb string, output io.Writer) error {
	const page = 4096
	count, _ := strconv.Atoi(verb) // any other verb takes none
	for range count {
		data, err := unix.Mmap(-1, 0, blockSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
		if err != nil {
			return err
		}
		b := block{data, rand.Uint64() | 1}
		for at := 0; at < blockSize; at += page {
			binary.LittleEndian.PutUint64(data[at:], b.seed+uint64(at))
		}
		guestBlocks = append(guestBlocks, b)
	}
	var kept []block
	for n, b := range guestBlocks {
		for at := 0; at < blockSize; at += page {
			if got := binary.LittleEndian.Uint64(b.data[at:]); got != b.seed+uint64(at) {
				return fmt.Errorf("block %d holds %#x at %#x", n, got, at)
			}
		}
		if verb != "thin" || n%3 == 0 {
			kept = append(kept, b)
		} else if err := unix.Munmap(b.data); err != nil {
			return err
		}
	}
	guestBlocks = kept
	_, err := fmt.Fprint(output, len(kept))
	return err
}

func waitUntil(t *testing.T, what string, happened func() bool) {
	t.Helper()
	for end := time.Now().Add(time.Minute); !happened(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(end) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

func reportCount(m *Machine) uint64 {
	count, _ := m.board.balloon.Reports()
	return count
}

func TestVMFreedMemoryGoesBackAndTheRestStays(t *testing.T) {
	m := newGuest(t)
	expect(t, m, "blocks 12", "12")
	full := must(m.Usage())(t).Private
	expect(t, m, "blocks thin", "4")
	// Only whole huge pages go back, and the guest scatters part of each block.
	waitUntil(t, "half of the freed memory is back", func() bool {
		return must(m.Usage())(t).Private < full-8*blockSize/2
	})
	expect(t, m, "blocks 2", "6")
}

func TestVMForksInMidReportKeepEveryPageInUse(t *testing.T) {
	parent := newGuest(t)
	expect(t, parent, "blocks 9", "9")
	// A balloon that is kept quiet leaves the guest waiting for its report, with those pages set aside.
	parent.board.balloon.Quiesce()
	expect(t, parent, "blocks thin", "3")
	waitUntil(t, "the guest reports", func() bool { return parent.board.balloon.Save().Kicked })
	checkpoint := must(parent.Checkpoint(nil))(t)
	defer checkpoint.Close()

	// The second copy starts after the others have discarded the pages.
	for n, next := range []func() *Machine{
		func() *Machine { return start(t, checkpoint) },
		func() *Machine { return parent },
		func() *Machine { return start(t, checkpoint) },
	} {
		m := next()
		expect(t, m, fmt.Sprint("blocks ", n+1), strconv.Itoa(n+4))
		waitUntil(t, "the report is done", func() bool { return reportCount(m) > 0 })
		check(t, m.FinishReporting(t.Context()))
		expect(t, fork(t, m, 1)[0], "blocks check", strconv.Itoa(n+4))
	}
}

// The template has finished reporting, which leaves its forks nothing but what they free themselves.
func TestVMForkOfAFinishedTemplateHasLittleToReport(t *testing.T) {
	m := newGuest(t)
	for range 4 {
		check(t, m.skipTime(reportDelay))
		expect(t, m, "add 0", "0")
	}
	// Its memory would take two reports in each of those passes.
	if count := reportCount(m); count > 2 {
		t.Errorf("the fork made %d reports", count)
	}
}
