package cow

import (
	"bufio"
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"testing"
)

const (
	killDirVariable = "KOSA8_TEST_DISK_VICTIM"
	killSlots       = 8
	killSlotSize    = 64 << 10
)

// writeUntilKilled fills slot round%killSlots with round, and prints each round once it is flushed.
// Its forks keep the worker merging.
func writeUntilKilled(t *testing.T, dir string) {
	d := newTestDisk(t, testDiskStore(t, dir), killSlots*killSlotSize)
	diskMust(t, d.SetName("main"))
	for round := int64(1); round < 256; round++ {
		diskMust(t, fillDisk(d, round%killSlots*killSlotSize, killSlotSize, byte(round)), d.Flush())
		branch := forkTestDisk(t, d)
		if round == 1 {
			diskMust(t, branch.SetName("never-flushed"))
		}
		fmt.Println(round)
		diskMust(t, fillDisk(branch, 0, killSlotSize, 0), branch.Close())
	}
}

func TestDiskSurvivesKill(t *testing.T) {
	if dir := os.Getenv(killDirVariable); dir != "" {
		writeUntilKilled(t, dir)
		return
	}
	self, err := os.Executable()
	diskMust(t, err)
	for killAt := 1; killAt <= 16; killAt++ {
		dir := t.TempDir()
		victim := exec.Command(self, "-test.run=^TestDiskSurvivesKill$")
		victim.Env = append(os.Environ(), killDirVariable+"="+dir)
		out, err := victim.StdoutPipe()
		diskMust(t, err, victim.Start())
		flushed := 0
		for lines := bufio.NewScanner(out); lines.Scan(); {
			if round, err := strconv.Atoi(lines.Text()); err == nil {
				if flushed = round; round == killAt {
					diskMust(t, victim.Process.Kill())
				}
			}
		}
		if err := victim.Wait(); flushed < killAt {
			t.Fatalf("the victim ended after %d rounds: %v", flushed, err)
		}

		s := testDiskStore(t, dir)
		d, branch := openTestDisk(t, s, "main"), openTestDisk(t, s, "never-flushed")
		diskMust(t, checkDiskFill(branch, killSlotSize, killSlotSize, 1))
		// The oldest slot is left out, as the next round may have begun on it.
		for round := max(1, flushed-killSlots+2); round <= flushed; round++ {
			diskMust(t, checkDiskFill(d, int64(round%killSlots*killSlotSize), killSlotSize, byte(round)))
		}
		diskMust(t, d.Close(), branch.Close(), s.Remove("main"), s.Remove("never-flushed"))
		wantEmptyDiskStore(t, s, dir)
	}
}
