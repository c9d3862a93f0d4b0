package main

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"time"
)

const ioFile = "/workspace/io"

// The measures of throughput, by the workload's verbs.
var throughputs = []struct{ verb, measure string }{
	{"read", "disk read"}, {"write", "disk write"}, {"send", "network send"}, {"receive", "network receive"},
}

// measureThroughput leaves the network out if address is empty. Disk reads come first, so that
// in a chain they go through its layers.
func measureThroughput(r recorder, address string, run func(verb, where string) (time.Duration, error)) error {
	if address != "" {
		if _, err := run("write", ioFile); err != nil {
			return err
		}
	}
	for i, t := range throughputs {
		where := []string{ioFile, address}[i/2]
		for n := 0; n < 3 && where != ""; n++ {
			took, err := run(t.verb, where)
			if err != nil {
				return fmt.Errorf("%s: %w", t.measure, err)
			}
			r.add(t.measure, "MiB/s", ioMebibytes/took.Seconds())
		}
	}
	return nil
}

// trafficServer is the host's end, on loopback, of the workload's send and receive.
type trafficServer struct{ net.Listener }

func startTrafficServer() (trafficServer, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return trafficServer{}, err
	}
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			serveTraffic(conn)
		}
	}()
	return trafficServer{listener}, nil
}

func (s trafficServer) port() int {
	address, _ := s.Addr().(*net.TCPAddr)
	return address.Port
}

// serveTraffic sends its closing byte only if all went well, so the guest reports any failure.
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
