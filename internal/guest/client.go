// Package guest is the host's full client for the agent that runs as PID 1 of a kosa8 guest. Through it the host starts
// containers, runs commands, moves files, and freezes workloads while the machine is forked. The public package of the
// same name offers embedders a small part of it.
//
// The agent is the neighbour of untrusted code. So the client bounds the size of all that it keeps, checks what it
// returns, makes the agent's messages safe to print, and ends every wait when the caller's context does. Streams, paths
// and container descriptions are passed on as they came.
//
// The only lock is Client.controlMu.
package guest

import (
	"context"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/guest/agentproto"
)

const (
	// Cmdline is what the agent wants on the kernel's command line. The guest gets huge pages only on request, because
	// clearing one would make a fork copy 2 MiB for a single write.
	Cmdline = "audit=0 lsm=landlock cryptomgr.notests rcupdate.rcu_expedited=1 transparent_hugepage=madvise " +
		agentproto.GuestFlag

	// MainContainer is the container that an empty id stands for.
	MainContainer = agentproto.MainContainer
	// Workspace is the folder that all containers share, and where commands run by default.
	Workspace = agentproto.Workspace
	// MaxImages is the number of slots on the image disk.
	MaxImages = agentproto.MaxImages
)

// The protocol's messages that callers use as they are.
type (
	Container       = agentproto.Container
	Identity        = agentproto.Identity
	WindowSize      = agentproto.Window
	Result          = agentproto.Exit
	DiffOptions     = agentproto.Diff
	Change          = agentproto.Change
	Info            = agentproto.Hello
	Health          = agentproto.Health
	FileInfo        = agentproto.FileInfo
	ContainerStatus = agentproto.ContainerState
	Position        = agentproto.Position
	Start           = agentproto.Start
)

// ImageOffset returns the byte of the second disk at which the guest looks for a slot's EROFS file system.
func ImageOffset(slot int) int64 { return agentproto.SlotOffset(slot) }

// Dialer connects to a vsock port of one machine. Its connections must honour deadlines.
type Dialer func(ctx context.Context, port uint32) (net.Conn, error)

// Client talks to the agent of one machine. A fork needs a Client of its own. It is safe for concurrent use.
//
// A call fails with the code guest_failed if the connection is lost or the agent breaks the protocol, and with
// incompatible if the agent, which may come from an old snapshot, does not know the request.
type Client struct {
	dial    Dialer
	session atomic.Uint64
	tunnels atomic.Int32

	controlMu sync.Mutex // guards the three fields below, and keeps holds and releases in order
	control   *controlConn
	holds     int
	awake     *answer

	open   context.Context // its end closes every link
	cancel context.CancelFunc
}

// NewClient returns a client, and does no I/O.
func NewClient(dial Dialer) *Client {
	open, cancel := context.WithCancel(context.Background())
	return &Client{dial: dial, open: open, cancel: cancel}
}

// Close ends all calls and connections. Commands in the guest run on.
func (c *Client) Close() error {
	c.cancel()
	return nil
}

// Ready waits until the agent of a newly booted machine takes requests.
func (c *Client) Ready(ctx context.Context) (Info, error) {
	// The guest cannot call the host, and refuses connections until the agent listens.
	const interval = 10 * time.Millisecond
	for {
		l, err := c.connect(ctx)
		if err != nil {
			return Info{}, err
		}
		var hello agentproto.Hello
		err = l.run(ctx, exchange{op: agentproto.OpHello, reply: &hello})
		switch {
		case err == nil && hello.Protocol != agentproto.Version:
			return Info{}, fault.New(fault.Incompatible, "the guest agent speaks protocol %d and this kosa8 "+
				"speaks %d; use a guest bundle of the same release", hello.Protocol, agentproto.Version)
		case err == nil:
			return Info{Protocol: hello.Protocol, Kernel: printable(hello.Kernel)}, nil
		case l.heard:
			return Info{}, err
		}
		select {
		case <-ctx.Done():
			return Info{}, interrupted(ctx)
		case <-time.After(interval):
		}
	}
}

// Mount mounts the first disk. If the disk has been used, its containers come back under their ids, and those that were
// running are started again; the image disk must then hold the same images in the same slots.
func (c *Client) Mount(ctx context.Context) error {
	return c.call(ctx, exchange{op: agentproto.OpMount})
}

// Sync makes the guest write all that it has cached to its disk.
func (c *Client) Sync(ctx context.Context) error {
	return c.call(ctx, exchange{op: agentproto.OpSync})
}

// SyncAbove is Sync if the guest has more than so many bytes to write.
func (c *Client) SyncAbove(ctx context.Context, pending int64) error {
	return c.call(ctx, exchange{op: agentproto.OpSyncAbove, request: &agentproto.SyncAbove{Pending: pending}})
}

// Shutdown sends every workload SIGTERM, kills what is left after grace, and leaves the disk clean. The machine is
// then good only for closing.
func (c *Client) Shutdown(ctx context.Context, grace time.Duration) error {
	return c.call(ctx, exchange{op: agentproto.OpShutdown, request: &agentproto.Shutdown{Grace: grace}})
}

// Trust gives every container agentproto.AuthorityFile and BundleFile, until the machine stops.
func (c *Client) Trust(ctx context.Context, authority, others []byte) error {
	request := agentproto.Trust{Authority: string(authority), Others: string(others)}
	return c.call(ctx, exchange{op: agentproto.OpTrust, request: &request})
}

// exchange is one request with its streams.
type exchange struct {
	op             agentproto.Op
	request, reply agentproto.Message
	upload         io.Reader
	data, stderr   io.Writer
	started        func(Start)
}

func (c *Client) call(ctx context.Context, e exchange) error {
	l, err := c.connect(ctx)
	if err != nil {
		return err
	}
	return l.run(ctx, e)
}

func (c *Client) connect(ctx context.Context) (*link, error) {
	if ctx.Err() != nil {
		return nil, interrupted(ctx)
	}
	conn, err := c.dial(ctx, agentproto.Port)
	switch {
	case err != nil && ctx.Err() != nil:
		return nil, interrupted(ctx)
	case err != nil:
		return nil, lost(err)
	case c.open.Err() != nil:
		conn.Close()
		return nil, lost(net.ErrClosed)
	}
	detach := context.AfterFunc(c.open, func() { conn.Close() })
	return &link{client: c, conn: conn, frames: agentproto.NewConn(conn, conn), detach: detach}, nil
}
