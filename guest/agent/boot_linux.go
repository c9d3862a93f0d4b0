package agent

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/u-root/u-root/pkg/libinit"
	"golang.org/x/sys/unix"

	"github.com/kosa8-vmm/kosa8/internal/guest/agentproto"
)

const restrictedMount = unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC

// Run is the whole life of the agent, which returns only on failure. Under other names in args[0], it is a container's
// init, the kernel's module loader, or a wrapper of runc.
func Run(args []string) error {
	name := ""
	if len(args) > 0 {
		name = filepath.Base(args[0])
	}
	isHelper := name == runcName || name == filepath.Base(modprobePath)
	switch {
	case !isHelper && os.Getpid() != 1 || !inGuest():
		return errNotAGuest
	case name == initName:
		return runInit(args[1:])
	case name == runcName:
		return wrapRunc(args)
	case isHelper:
		return modprobe(args[len(args)-1])
	}
	// With one P the scheduler wakes no threads to look for work, and waking a vCPU is what a guest does slowest.
	runtime.GOMAXPROCS(1)
	// /proc/self follows the first thread, so that one must never join a container. It also has nothing else to do.
	runtime.LockOSThread()
	a, err := boot()
	if err != nil {
		return err
	}
	failed := make(chan error)
	go func() { failed <- a.listen() }()
	return <-failed
}

func inGuest() bool {
	cmdline, err := os.ReadFile("/proc/cmdline")
	if errors.Is(err, fs.ErrNotExist) && os.Getpid() == 1 {
		if create(directory("/proc"), fileSystem("proc", "/proc", restrictedMount, "")) != nil {
			return false
		}
		cmdline, err = os.ReadFile("/proc/cmdline")
	}
	return err == nil && slices.Contains(strings.Fields(string(cmdline)), agentproto.GuestFlag)
}

func boot() (*agent, error) {
	err := create(
		directory("/dev"), fileSystem("devtmpfs", "/dev", unix.MS_NOSUID, ""),
		directory("/sys"), fileSystem("sysfs", "/sys", restrictedMount, ""),
		fileSystem("cgroup2", cgroupRoot, restrictedMount, ""),
		directory("/run"), fileSystem("tmpfs", "/run", restrictedMount, "mode=755,size=4m"),
		directory(identityDir), directory(etcDir), directory(dataDir),
	)
	if err != nil {
		return nil, err
	}
	var system unix.Sysinfo_t
	if err := unix.Sysinfo(&system); err != nil {
		return nil, err
	}
	memory := int64(system.Totalram) * int64(system.Unit)
	// Go's handler of SIGCHLD would interrupt a thread for every command. Children are awaited through pidfds.
	if err := errors.Join(loadModules(), tuneKernel(memory), restoreSignal(unix.SIGCHLD), setTimerSlack()); err != nil {
		return nil, err
	}
	if err := configureNetwork(); err != nil {
		return nil, fmt.Errorf("configuring the network: %w", err)
	}
	a := &agent{}
	if a.gate, err = newGate(memory); err != nil {
		return nil, err
	}
	if a.identity, err = newIdentity(); err != nil {
		return nil, err
	}
	if a.random, err = unix.Open("/dev/urandom", unix.O_WRONLY|unix.O_CLOEXEC, 0); err != nil {
		return nil, err
	}
	a.registry.gate = a.gate
	a.heap.start(memory)
	return a, nil
}

func directory(name string) libinit.Dir { return libinit.Dir{Name: name, Mode: 0o755} }

// fileSystem is a mount that needs no device.
func fileSystem(kind, target string, flags uintptr, options string) libinit.Mount {
	return libinit.Mount{Source: kind, Target: target, FSType: kind, Flags: flags, Opts: options}
}

// create differs from libinit.Create in stopping at the first failure.
func create(things ...libinit.Creator) error {
	for _, thing := range things {
		if err := thing.Create(); err != nil {
			return fmt.Errorf("%v: %w", thing, err)
		}
	}
	return nil
}

func tuneKernel(memory int64) error {
	settings := [][2]string{
		// What programs are used to in containers.
		{"net/ipv4/ping_group_range", "0 2147483647"},
		{"net/ipv4/ip_unprivileged_port_start", "0"},
		{"fs/inotify/max_user_watches", "524288"},
		{"fs/inotify/max_user_instances", "1024"},
		{"vm/max_map_count", "1048576"},
		// The network has no IPv6, and router solicitations would wake an idle guest.
		{"net/ipv6/conf/" + networkDevice + "/disable_ipv6", "1"},
		// Background compaction has a timer, and moves pages that forks share.
		{"vm/compaction_proactiveness", "0"},
		// Left to tune themselves, the CPUs keep up to an eighth of the memory when it is freed, where it is not
		// reported.
		{"vm/percpu_pagelist_high_fraction", "1024"},
		// The console is slow, and a workload can make the kernel complain at will.
		{"vm/oom_dump_tasks", "0"},
		{"kernel/modprobe", modprobePath},
		{"fs/fanotify/max_queued_events", strconv.FormatInt(maxEvents(memory), 10)},
	}
	for _, s := range settings {
		// A setting is absent if the kernel or the machine lacks what it is about.
		if err := writeValue("/proc/sys/"+s[0], s[1]); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return errors.Join(
		unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 1 << 16, Max: 1 << 20}),
		unix.Setrlimit(unix.RLIMIT_NPROC, &unix.Rlimit{Cur: unix.RLIM_INFINITY, Max: unix.RLIM_INFINITY}),
	)
}

// setTimerSlack lets the agent's timers ride on the kernel's tick. While the agent works, the runtime's monitor sleeps
// for 20 µs at a time, and each sleep would otherwise leave the guest to set a timer and to take its interrupt. New
// threads inherit the slack.
func setTimerSlack() error {
	slack := strconv.Itoa(int(5 * time.Millisecond))
	threads, err := os.ReadDir("/proc/self/task")
	for _, thread := range threads {
		err = errors.Join(err, writeValue("/proc/"+thread.Name()+"/timerslack_ns", slack))
	}
	return err
}

// writeValue writes to an existing file of /proc or /sys.
func writeValue(path, value string) error {
	fd, err := unix.Open(path, unix.O_WRONLY|unix.O_CLOEXEC, 0)
	if err == nil {
		_, err = unix.Write(fd, []byte(value))
		unix.Close(fd)
	}
	if err != nil {
		return &fs.PathError{Op: "write", Path: path, Err: err}
	}
	return nil
}

func readNumber(path string) (int64, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return 0, err
	}
	return strconv.ParseInt(strings.TrimSpace(string(text)), 10, 64)
}
