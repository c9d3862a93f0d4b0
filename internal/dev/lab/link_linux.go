package lab

import (
	"io"
	"syscall"
	"time"

	"github.com/hashicorp/yamux"
)

// Paths inside the lab.
const (
	scratchDir = "/lab/tmp"
	diskDir    = "/lab/disk"
	toolsDir   = "/lab/bin"
)

// job is the first message on the control stream. Signal numbers follow it. Messages are gobs, which keep
// arguments that are not UTF-8 intact.
type job struct {
	Args, Env []string
	Dir       string
	User      syscall.Credential
	Now       time.Time
	Shares    []string // share i has the 9p tag shareTag(i)
	Disk      bool
	Network   bool
	Foreign   bool // the outer programs are for another architecture
	Forwards  []Forward
	Await     string // a Unix socket: the command is ready once that accepts connections, or else at once
}

// event is what the inner half sends on the control stream. The last one is neither Started nor Ready.
type event struct {
	Started, Ready bool
	Status         int
	Failure        string // why the lab could not be set up
}

// streams are the first four of a session, which the outer half opens in this order. All later ones are the tunnel's.
type streams struct {
	control, stdin, stdout, stderr *yamux.Stream
}

func firstStreams(next func() (*yamux.Stream, error)) (s streams, err error) {
	for _, stream := range []**yamux.Stream{&s.control, &s.stdin, &s.stdout, &s.stderr} {
		if *stream, err = next(); err != nil {
			break
		}
	}
	return s, err
}

// linkConfig has no timeouts: a busy lab is slow, and the end of QEMU closes the link.
func linkConfig() *yamux.Config {
	c := yamux.DefaultConfig()
	// The lab's kernel can miss a timer's interrupt while it runs a guest, which then keeps the CPU until some other
	// interrupt comes. A ping is one.
	c.KeepAliveInterval = 2 * time.Second
	c.ConnectionWriteTimeout = 24 * time.Hour
	c.StreamOpenTimeout = 0
	c.StreamCloseTimeout = 0
	c.MaxStreamWindowSize = 1 << 20
	c.LogOutput = io.Discard
	return c
}
