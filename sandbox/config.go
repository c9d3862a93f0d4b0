package sandbox

import (
	"cmp"
	"path"
	"slices"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/api/local"
	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/units"
	"github.com/kosa8-vmm/kosa8/internal/guest"
	"github.com/kosa8-vmm/kosa8/internal/network"
	"github.com/kosa8-vmm/kosa8/internal/storage/ext4"
)

const (
	defaultCPUs   = 2
	defaultMemory = 2 << 30
	defaultDisk   = 16 << 30

	maxCPUs   = 64
	minMemory = 128 << 20
	maxMemory = 512 << 30
	hugePage  = 2 << 20
	maxPorts  = 128
)

func copyTarget(c Copy) string {
	if path.IsAbs(c.Guest) {
		return path.Clean(c.Guest)
	}
	return path.Join(guest.Workspace, c.Guest)
}

// shape is what a machine is booted with, and keeps for life.
type shape struct {
	CPUs   int   `json:"cpus"`
	Memory int64 `json:"memory"`
}

// spec is the part of a sandbox that never changes, and that its forks and snapshots inherit.
type spec struct {
	shape
	DiskSize int64         `json:"disk_size"`
	Image    string        `json:"image"` // as shown to users
	Env      []string      `json:"env,omitempty"`
	Dir      string        `json:"dir,omitempty"` // where commands start; "" leaves it to the image
	Rules    network.Rules `json:"rules"`
}

// resolve checks c and fills in its defaults.
func resolve(c Config) (spec, error) {
	hostPorts, err := portNumbers(c.HostPorts)
	if err != nil {
		return spec{}, err
	}
	s := spec{
		shape:    shape{cmp.Or(c.CPUs, defaultCPUs), cmp.Or(c.Memory, defaultMemory)},
		DiskSize: cmp.Or(c.Disk, defaultDisk),
		Env:      slices.Clone(c.Env),
		Rules:    network.Rules{Egress: c.Egress, Allow: slices.Clone(c.EgressAllow), HostPorts: hostPorts},
	}
	if err := cmp.Or(s.check(), checkPorts(c.Ports), types.CheckDuration("TTL", c.TTL)); err != nil {
		return spec{}, err
	}
	s.Memory, s.DiskSize = roundUp(s.Memory), roundUp(s.DiskSize)
	for _, folder := range c.Copy {
		if err := local.CheckCopy(folder); err != nil {
			return spec{}, err
		}
		if copyTarget(folder) == guest.Workspace {
			s.Dir = guest.Workspace
		}
	}
	return s, nil
}

func (s spec) check() error {
	if s.CPUs < 1 || s.CPUs > maxCPUs {
		return fault.New(fault.Invalid, "cpus is %d; it must be from 1 to %d", s.CPUs, maxCPUs)
	}
	_, badRules := s.Rules.Compile()
	return cmp.Or(
		checkSize("memory", s.Memory, minMemory, maxMemory),
		checkSize("disk", s.DiskSize, ext4.MinSize, ext4.MaxSize),
		types.CheckEnv(s.Env), badRules)
}

func roundUp(size int64) int64 { return (size + hugePage - 1) / hugePage * hugePage }

func checkSize(what string, size, least, most int64) error {
	if size < least || size > most {
		return fault.New(fault.Invalid, "%s is %s; it must be from %s to %s (give a unit, as in 2G)",
			what, units.FormatSize(size), units.FormatSize(least), units.FormatSize(most))
	}
	return nil
}

// deadline turns a TTL into a time; with no TTL it returns otherwise.
func deadline(ttl time.Duration, otherwise time.Time) time.Time {
	if ttl == 0 {
		return otherwise
	}
	return time.Now().Add(ttl)
}
