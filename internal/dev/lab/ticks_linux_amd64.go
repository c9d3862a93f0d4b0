package lab

import (
	"fmt"
	"math"
	"time"
)

// ticks reads the time stamp counter.
func ticks() uint64

// clockArgs tells the lab's kernel the rate of its time stamp counter, which QEMU passes through from this CPU.
// On a busy machine the kernel's own calibration fails, and it falls back to a clock that is slow to read.
//
// Overstating the rate slows time for that kernel and its guests, so their timer ticks take less of the CPU.
func clockArgs(slowdown int) string {
	firstTicks, first := readClocks()
	time.Sleep(20 * time.Millisecond)
	lastTicks, last := readClocks()
	khz := float64(lastTicks-firstTicks) / last.Sub(first).Seconds() / 1000
	args := fmt.Sprintf("tsc_early_khz=%.0f", float64(slowdown)*khz)
	if slowdown > 1 {
		args += " pmtmr=0 hpet=disable" // the kernel would correct the rate by these
	}
	return args
}

// readClocks returns the closest of several pairs of readings, as any one may be interrupted.
func readClocks() (count uint64, at time.Time) {
	closest := uint64(math.MaxUint64)
	for range 16 {
		before, now, after := ticks(), time.Now(), ticks()
		if after-before < closest {
			closest, count, at = after-before, before, now
		}
	}
	return count, at
}
