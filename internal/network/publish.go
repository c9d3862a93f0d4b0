package network

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

const (
	maxPortConnections = 512
	// acceptPause keeps a listener from spinning while the process is out of descriptors.
	acceptPause = 100 * time.Millisecond
)

// PortSpec pairs a port of the host's loopback with one of the guest.
type PortSpec struct {
	Host  uint16 // 0 for any free port
	Guest uint16
}

// GuestDialer connects to a TCP port inside a guest. The context bounds only the dial. Half-closes are passed to
// a connection that has CloseWrite, and resets to one that has Abort.
type GuestDialer func(ctx context.Context, port uint16) (net.Conn, error)

// Port is a listener on the host's loopback that leads into a guest.
type Port struct {
	spec     PortSpec
	listener net.Listener
	dial     GuestDialer
	failed   func(error)
	cancel   context.CancelFunc
	workers  sync.WaitGroup
	closing  sync.Once
}

// Publish listens on 127.0.0.1. Failed is as in Config.
func Publish(spec PortSpec, dial GuestDialer, failed func(error)) (*Port, error) {
	if spec.Guest == 0 {
		return nil, fault.New(fault.Invalid, "guest port 0 cannot be published: a port is a number from 1 to 65535")
	}
	listener, err := published.listen(spec.Host)
	switch {
	case errors.Is(err, syscall.EADDRINUSE):
		return nil, fault.New(fault.Exists,
			"host port %d is in use: choose another, or give only %d to get a free one", spec.Host, spec.Guest)
	case errors.Is(err, syscall.EACCES):
		return nil, fault.New(fault.Forbidden, "host port %d needs privileges: choose one above 1023", spec.Host)
	case err != nil:
		return nil, fault.New(fault.CodeOf(err), "publish port %d: %w", spec.Guest, err)
	}
	spec.Host = portOf(listener)
	ctx, cancel := context.WithCancel(context.Background())
	p := &Port{spec: spec, listener: listener, dial: dial, failed: failed, cancel: cancel}
	p.workers.Go(func() { p.serve(ctx) })
	return p, nil
}

// Spec returns the ports, with the host port that was really taken.
func (p *Port) Spec() PortSpec { return p.spec }

// Close frees the host port and resets its connections.
func (p *Port) Close() {
	p.closing.Do(func() {
		p.cancel()
		published.close(p.listener)
		p.workers.Wait()
	})
}

// serve leaves connections past the limit waiting in the listener's backlog.
func (p *Port) serve(ctx context.Context) {
	slots := make(chan struct{}, maxPortConnections)
	for ctx.Err() == nil {
		slots <- struct{}{} // Close ends every connection, which frees this too
		client, err := p.listener.Accept()
		if err != nil {
			<-slots
			select {
			case <-ctx.Done():
			case <-time.After(acceptPause):
			}
			continue
		}
		p.workers.Go(func() {
			p.forward(ctx, client)
			<-slots
		})
	}
}

func (p *Port) forward(ctx context.Context, client net.Conn) {
	defer client.Close()
	defer fault.Recover(p.failed)
	dialCtx, cancel := context.WithTimeout(ctx, dialTimeout)
	guest, err := p.dial(dialCtx, p.spec.Guest)
	cancel()
	if err != nil {
		abort(client)
		return
	}
	splice(ctx, client, guest, p.failed)
	guest.Close()
}

// portSet holds the host ports that lead into guests. No guest may dial one, or an allowed host port would be a
// way from one fork to another. It is global because the host's ports are.
type portSet struct {
	mu    sync.Mutex // held while a port is bound or freed, so that none listens unlisted
	ports map[uint16]bool
}

var published = portSet{ports: map[uint16]bool{}}

func portOf(listener net.Listener) uint16 { return listener.Addr().(*net.TCPAddr).AddrPort().Port() }

func (s *portSet) listen(port uint16) (net.Listener, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	listener, err := net.Listen("tcp4", netip.AddrPortFrom(hostLoopback, port).String())
	if err == nil {
		s.ports[portOf(listener)] = true
	}
	return listener, err
}

func (s *portSet) close(listener net.Listener) {
	s.mu.Lock()
	defer s.mu.Unlock()
	listener.Close()
	delete(s.ports, portOf(listener))
}

func (s *portSet) has(port uint16) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.ports[port]
}
