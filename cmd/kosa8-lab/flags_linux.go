package main

import (
	"cmp"
	"fmt"
	"os"
	"strconv"
	"strings"

	"github.com/spf13/pflag"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/units"
	"github.com/kosa8-vmm/kosa8/internal/dev/lab"
)

const (
	maxPortRange   = 1000
	kernelVariable = "KOSA8_LAB_KERNEL"
)

// labFlags are those that run and up share.
type labFlags struct {
	lab.Options
	memory, console    string
	slowClock          string
	publish, hostPorts []string
}

func (f *labFlags) register(flags *pflag.FlagSet) {
	flags.IntVar(&f.CPUs, "cpus", 1, "emulated CPUs; with more than one, QEMU now and then crashes the lab's kernel")
	flags.StringVar(&f.memory, "memory", "6G", "the lab's memory, which also holds the files written there")
	flags.StringArrayVar(&f.Shares, "share", nil, "let changes under `DIR` reach this machine (repeatable)")
	flags.BoolVar(&f.Network, "network", false, "let the lab reach whatever this machine can")
	flags.StringSliceVar(&f.publish, "publish", nil,
		"make the lab's loopback `PORTS` (80, or 8000-8009) reachable on this machine's")
	flags.StringSliceVar(&f.hostPorts, "host-port", nil, "make this machine's loopback `PORTS` reachable on the lab's")
	flags.StringVar(&f.slowClock, "slow-clock", os.Getenv("KOSA8_LAB_SLOW_CLOCK"),
		"run an amd64 lab's clock `N` times slower, which makes its guests faster ($KOSA8_LAB_SLOW_CLOCK)")
	flags.StringVar(&f.console, "console", "", "write the lab's console to `FILE`")
	flags.StringVar(&f.Kernel, "kernel", os.Getenv(kernelVariable),
		"take the lab's kernel from this Debian `PACKAGE` ($KOSA8_LAB_KERNEL)")
	flags.StringVar(&f.KernelArgs, "kernel-args", "", "add `WORDS` to the command line of the lab's kernel")
}

func (f *labFlags) options() (o lab.Options, err error) {
	o = f.Options
	o.Progress = progress
	if o.Memory, err = units.ParseSize(f.memory); err != nil {
		return o, fmt.Errorf("--memory: %w", err)
	}
	if o.SlowClock, err = strconv.Atoi(cmp.Or(f.slowClock, "1")); err != nil {
		return o, fault.New(fault.Invalid, "--slow-clock: %q is not a whole number", f.slowClock)
	}
	seen := map[int]bool{}
	for i, text := range append(f.publish, f.hostPorts...) {
		first, last, err := parsePorts(text)
		if err != nil {
			return o, err
		}
		for port := first; port <= last; port++ {
			// Forwarding a port both ways would make a loop.
			if seen[port] {
				return o, fault.New(fault.Invalid, "port %d is forwarded twice", port)
			}
			seen[port] = true
			address := "127.0.0.1:" + strconv.Itoa(port)
			forward := lab.Forward{Inward: i < len(f.publish), Network: "tcp", Listen: address, Dial: address}
			o.Forwards = append(o.Forwards, forward)
		}
	}
	if f.console != "" {
		o.Console, err = os.OpenFile(f.console, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	}
	return o, err
}

func parsePorts(text string) (first, last int, err error) {
	from, to, isRange := strings.Cut(text, "-")
	if !isRange {
		to = from
	}
	first, firstErr := strconv.Atoi(from)
	last, lastErr := strconv.Atoi(to)
	if firstErr != nil || lastErr != nil || first < 1 || last < first || last > 65535 || last-first >= maxPortRange {
		return 0, 0, fault.New(fault.Invalid,
			"bad ports %q: give one from 1 to 65535, or a range of at most %d such as 8000-8009", text, maxPortRange)
	}
	return first, last, nil
}

func progress(message string) { fmt.Fprintln(os.Stderr, "kosa8-lab:", message) }
