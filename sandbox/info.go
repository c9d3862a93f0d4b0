package sandbox

import (
	"context"

	"github.com/kosa8-vmm/kosa8/internal/network"
)

func (s *sandbox) Info() Info {
	r, _ := s.view()
	info := Info{
		ID: s.id, Name: r.Name, State: r.State, Reason: r.Reason, Image: r.Image, IP: network.GuestAddr,
		CPUs: r.CPUs, Memory: r.Memory, Disk: r.DiskSize, Generation: r.Generation,
		Created: r.Created, Expires: r.Expires, Ports: ports(r.Ports),
	}
	if parent := s.m.sandboxes.ByID(r.Parent); parent != nil {
		info.Parent = parent.Name()
	}
	return info
}

func (s *sandbox) Inspect(ctx context.Context) (Details, error) {
	if err := s.awaitReady(ctx); err != nil {
		return Details{}, err
	}
	checkpoints, err := s.Checkpoints()
	if err != nil {
		return Details{}, err
	}
	r, inst := s.view()
	d := Details{
		Info: s.Info(), Env: append([]string{}, r.Env...), Checkpoints: checkpoints, Refusals: []Refusal{},
		Egress: s.policy.Egress(), EgressAllow: append([]string{}, r.Rules.Allow...), HostPorts: []int{},
	}
	for _, port := range r.Rules.HostPorts {
		d.HostPorts = append(d.HostPorts, int(port))
	}
	if inst == nil {
		return d, nil
	}
	for _, f := range inst.net.Refusals() {
		d.Refusals = append(d.Refusals, Refusal(f))
	}
	d.Console = inst.vm.ConsoleTail()
	// A machine that is ending has no usage to read, which is no reason to hide the rest.
	if usage, err := inst.vm.Usage(); err == nil {
		d.Usage = Usage{Shared: usage.Shared, Private: usage.Private, PageTables: usage.PageTables}
	}
	return d, nil
}
