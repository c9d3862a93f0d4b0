package main

import (
	"errors"
	"os"
	"path/filepath"
	"runtime/debug"
	"strconv"
	"strings"
	"syscall"
	"time"
)

const (
	measureMemory = "memory per child"
	measureCPU    = "share of a core per child"
)

// footprint is what this process and its helpers have of the host.
type footprint struct {
	at     time.Time
	memory int64 // proportional set sizes and page tables
	cpu    time.Duration
}

// ownProcesses names the folders in /proc of this process and its helpers.
func ownProcesses() ([]string, error) {
	lists, err := filepath.Glob("/proc/self/task/*/children")
	pids := []string{"self"}
	for _, list := range lists {
		children, _ := os.ReadFile(list) // the thread may have ended
		pids = append(pids, strings.Fields(string(children))...)
	}
	return pids, err
}

// measureCPUTime leaves the memory out.
func measureCPUTime() (footprint, error) {
	pids, err := ownProcesses()
	f := footprint{at: time.Now()}
	for _, pid := range pids {
		threads, _ := filepath.Glob("/proc/" + pid + "/task/*/schedstat")
		for _, thread := range threads {
			f.cpu += time.Duration(numberAfter(thread, ""))
		}
	}
	return f, err
}

func measureFootprint() (footprint, error) {
	debug.FreeOSMemory()
	f, cpuErr := measureCPUTime() // first, as reading the sizes takes time of its own
	pids, err := ownProcesses()
	for _, pid := range pids {
		f.memory += numberAfter("/proc/"+pid+"/smaps_rollup", "\nPss:") << 10
		f.memory += numberAfter("/proc/"+pid+"/status", "\nVmPTE:") << 10
	}
	return f, errors.Join(cpuErr, err)
}

// numberAfter gives 0 for a process that has ended.
func numberAfter(path, label string) int64 {
	data, _ := os.ReadFile(path)
	_, rest, _ := strings.Cut(string(data), label)
	number, _ := strconv.ParseInt(append(strings.Fields(rest), "")[0], 10, 64)
	return number
}

// awaitIdle returns once this process has done its background work, such as storing a
// checkpoint or reaping machines, which would otherwise be charged to the next sample.
func awaitIdle() error {
	const window = 25 * time.Millisecond
	for before := -time.Hour; ; time.Sleep(window) {
		var usage syscall.Rusage
		if err := syscall.Getrusage(syscall.RUSAGE_SELF, &usage); err != nil {
			return err
		}
		used := time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
		if used-before < window/8 {
			return nil
		}
		before = used
	}
}
