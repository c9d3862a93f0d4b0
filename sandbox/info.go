package sandbox

import (
	"context"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/network"
)

// Info describes a sandbox briefly.
type Info struct {
	ID         string    `json:"id"`
	Name       string    `json:"name"`
	State      State     `json:"state"`
	Reason     string    `json:"reason,omitempty"` // why it failed, or stopped unasked
	Parent     string    `json:"parent"`           // the name of the sandbox it was forked from, while that exists
	Image      string    `json:"image"`
	IP         string    `json:"ip"`
	CPUs       int       `json:"cpus"`
	Memory     int64     `json:"memory_bytes"`
	Disk       int64     `json:"disk_bytes"`
	Generation int       `json:"generation"` // how many forks, rewinds and restores lie behind it
	Created    time.Time `json:"created"`
	Expires    time.Time `json:"expires,omitzero"`
	Ports      []Port    `json:"ports"`
}

// Details describe a sandbox in full.
type Details struct {
	Info
	Env         []string     `json:"env"`
	Egress      string       `json:"egress"`
	EgressAllow []string     `json:"egress_allow"`
	HostPorts   []int        `json:"host_ports"`
	Refusals    []Refusal    `json:"refusals"` // newest last
	Usage       Usage        `json:"usage"`
	Checkpoints []Checkpoint `json:"checkpoints"`
	Console     string       `json:"console"` // the end of the guest kernel's output
}

// Usage is the host memory that a sandbox's RAM takes.
type Usage struct {
	Shared     int64 `json:"shared_bytes"` // with forks, checkpoints or a template
	Private    int64 `json:"private_bytes"`
	PageTables int64 `json:"page_table_bytes"`
}

// Refusal is traffic that the egress rules stopped.
type Refusal struct {
	Protocol string    `json:"protocol"` // tcp, udp or dns
	Target   string    `json:"target"`
	Name     string    `json:"name,omitempty"` // the name that led to Target, if known
	Reason   string    `json:"reason"`
	Count    int       `json:"count"`
	Last     time.Time `json:"last"`
}

// Info describes the sandbox. It never waits.
func (s *Sandbox) Info() Info {
	r, _ := s.view()
	info := Info{
		ID: s.id, Name: r.Name, State: r.State, Reason: r.Reason, Image: r.Image, IP: network.GuestAddr,
		CPUs: r.CPUs, Memory: r.Memory, Disk: r.DiskSize, Generation: r.Generation,
		Created: r.Created, Expires: r.Expires, Ports: ports(r.Ports),
	}
	s.m.mu.Lock()
	defer s.m.mu.Unlock()
	if parent := s.m.byID[r.Parent]; parent != nil {
		info.Parent = parent.Name()
	}
	return info
}

// Inspect describes the sandbox in full. It asks nothing of the guest.
func (s *Sandbox) Inspect(ctx context.Context) (Details, error) {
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
		d.Refusals = append(d.Refusals, Refusal{f.Protocol, f.Target, f.Name, f.Reason, f.Count, f.Last})
	}
	d.Console = inst.vm.ConsoleTail()
	// A machine that is ending has no usage to read, which is no reason to hide the rest.
	if usage, err := inst.vm.Usage(); err == nil {
		d.Usage = Usage{usage.Shared, usage.Private, usage.PageTables}
	}
	return d, nil
}
