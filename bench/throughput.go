package main

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"time"

	"github.com/kosa8-vmm/kosa8/sandbox"
)

const ioFile = "/workspace/io"

// The measures of throughput, by the workload's verbs. Disk reads come first, so that in a chain
// they go through its layers.
var throughputs = []struct {
	verb, measure string
	network       bool
	samples       int
}{
	{"read", "disk read", false, minAlternating}, {"write", "disk write", false, minAlternating},
	{"send", "network send", true, 3}, {"receive", "network receive", true, 3},
}

// An ioGuest runs the workload.
type ioGuest struct {
	recorder
	run    func(verb, where string) (time.Duration, error)
	server string // the traffic server, as the guest reaches it; empty leaves the network out
}

// measureThroughput alternates between the guests, so that a host whose speed drifts favours none.
func measureThroughput(guests ...ioGuest) error {
	for _, t := range throughputs {
		for n := range t.samples * len(guests) {
			c, where := guests[n%len(guests)], ioFile
			if t.network {
				where = c.server
			}
			if where == "" {
				continue
			}
			took, err := c.run(t.verb, where)
			if err != nil {
				return fmt.Errorf("%s: %w", t.measure, err)
			}
			c.add(t.measure, "MiB/s", ioMebibytes/took.Seconds())
		}
	}
	return nil
}

// throughput measures a sandbox that has ioFile, beside QEMU. Without a port, it leaves the network out.
func (l *linuxRun) throughput(name string, s *sandbox.Sandbox, port int) error {
	if !l.wants(suiteLinux, name) {
		return nil
	}
	server := func(host string) string {
		if port == 0 {
			return ""
		}
		return fmt.Sprint(host, ":", port)
	}
	ours := ioGuest{l.record(name), func(verb, where string) (time.Duration, error) {
		return l.workload(s, verb, ioMebibytes, where)
	}, server("host.kosa8.internal")}
	if !l.wantsQEMU(name) {
		return measureThroughput(ours)
	}
	return withQEMU(l.ctx, l.options, func(ctx context.Context, setup qemuSetup) error {
		return setup.bootWithDevices(ctx, func(q *qemu) error {
			run := func(verb, where string) (time.Duration, error) { return q.workload(verb, ioMebibytes, where) }
			if _, err := run("write", ioFile); err != nil {
				return err
			}
			// 10.0.2.2 is the loopback of QEMU's host.
			return measureThroughput(ours, ioGuest{recorder{l.results, suiteQEMU, name}, run, server("10.0.2.2")})
		})
	})
}

// serveTraffic is the host's end of the workload's send and receive. It sends its closing byte only if all went
// well, so the guest reports any failure.
func serveTraffic(conn net.Conn) {
	defer conn.Close()
	var in, out int
	block, input := make([]byte, 1<<20), bufio.NewReader(conn)
	_, err := fmt.Fscanln(input, &in, &out)
	for ; in > 0 && err == nil; in-- {
		_, err = io.ReadFull(input, block)
	}
	for ; out > 0 && err == nil; out-- {
		_, err = conn.Write(block)
	}
	if err == nil {
		_, _ = conn.Write(block[:1])
	}
}
