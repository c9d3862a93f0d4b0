package sandbox

import (
	"context"
	"net"
	"slices"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/guest"
	"github.com/kosa8-vmm/kosa8/internal/network"
	"github.com/kosa8-vmm/kosa8/internal/network/netrule"
)

// A binding is a published port as recorded.
type binding struct {
	Port
	Fixed bool `json:"fixed,omitempty"` // the user chose the host port, so no other will do
}

func bindings(ports []Port) (list []binding) {
	for _, port := range ports {
		list = append(list, binding{port, port.Host != 0})
	}
	return list
}

// unbound returns the same guest ports, for a copy that needs host ports of its own.
func unbound(bound []binding) (list []binding) {
	for _, b := range bound {
		if free := (binding{Port: Port{Guest: b.Guest}}); !slices.Contains(list, free) {
			list = append(list, free)
		}
	}
	return list
}

func ports(bound []binding) []Port {
	list := []Port{}
	for _, b := range bound {
		list = append(list, b.Port)
	}
	return list
}

func portNumbers(ports []int) (numbers []uint16, _ error) {
	for _, port := range ports {
		numbers = append(numbers, uint16(port))
	}
	return numbers, netrule.CheckPorts(ports...)
}

func checkPorts(ports []Port) error {
	if len(ports) > maxPorts {
		return fault.New(fault.Exhausted, "a sandbox can publish at most %d ports", maxPorts)
	}
	var numbers []int
	for _, port := range ports {
		if numbers = append(numbers, port.Guest); port.Host != 0 {
			numbers = append(numbers, port.Host)
		}
	}
	return netrule.CheckPorts(numbers...)
}

func (s *sandbox) Publish(ctx context.Context, port Port) (published Port, err error) {
	err = s.change(ctx, func(context.Context, *instance) error {
		bound := s.record().Ports
		for _, b := range bound {
			if b.Guest == port.Guest && (port.Host == 0 || port.Host == b.Host) {
				published = b.Port
				return nil
			}
		}
		if err := checkPorts(append(ports(bound), port)); err != nil {
			return err
		}
		b := binding{port, port.Host != 0}
		listener, err := s.bind(&b)
		if err != nil {
			return err
		}
		if err := s.update(func(r *record) { r.Ports = append(slices.Clip(bound), b) }); err != nil {
			listener.Close()
			return err
		}
		s.listeners, published = append(s.listeners, listener), b.Port
		return nil
	}, Running, Paused)
	return published, err
}

func (s *sandbox) Dial(ctx context.Context, port int) (conn net.Conn, err error) {
	if err := netrule.CheckPorts(port); err != nil {
		return nil, err
	}
	err = s.ask(ctx, func(ctx context.Context, agent *guest.Client) error {
		conn, err = agent.DialTCP(ctx, uint16(port))
		return err
	})
	return conn, err
}

// bind listens on b's host port, or on another if that is taken and any will do.
func (s *sandbox) bind(b *binding) (*network.Port, error) {
	dial := func(ctx context.Context, port uint16) (net.Conn, error) { return s.Dial(ctx, int(port)) }
	failed := func(err error) {
		if _, inst := s.view(); inst != nil {
			inst.fail(err)
		}
	}
	listener, err := network.Publish(network.PortSpec{Host: uint16(b.Host), Guest: uint16(b.Guest)}, dial, failed)
	if fault.CodeOf(err) == fault.Exists && !b.Fixed {
		listener, err = network.Publish(network.PortSpec{Guest: uint16(b.Guest)}, dial, failed)
	}
	if err != nil {
		return nil, err
	}
	b.Host = int(listener.Spec().Host)
	return listener, nil
}

// listen binds all of r's ports or none. The caller holds the state lock.
func (s *sandbox) listen(r *record) error {
	r.Ports = slices.Clone(r.Ports)
	for i := range r.Ports {
		listener, err := s.bind(&r.Ports[i])
		if err != nil {
			s.stopListening()
			return err
		}
		s.listeners = append(s.listeners, listener)
	}
	return nil
}

func (s *sandbox) stopListening() {
	for _, listener := range s.listeners {
		listener.Close()
	}
	s.listeners = nil
}
