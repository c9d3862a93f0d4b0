package sandbox

import (
	"cmp"
	"context"
	"io"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/phase"
	"github.com/kosa8-vmm/kosa8/internal/base/units"
	"github.com/kosa8-vmm/kosa8/internal/guest"
	"github.com/kosa8-vmm/kosa8/internal/machine/hv"
	"github.com/kosa8-vmm/kosa8/internal/network/netrule"
	"github.com/kosa8-vmm/kosa8/internal/storage/ext4"
	"github.com/kosa8-vmm/kosa8/internal/workspace/folder"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/registry"
)

// Create makes a running sandbox by forking a template. An empty name is replaced by a generated one.
// If it fails, nothing is left but the image and the template.
func (m *Manager) Create(ctx context.Context, name string, config Config) (*Sandbox, error) {
	spec, err := resolve(config)
	if err := cmp.Or(err, m.secrets.Check(config.Secrets)); err != nil {
		return nil, err
	}
	r := record{}
	for _, c := range slices.Backward(config.Copy) {
		if r.CopiedFrom, err = folder.CheckCopy(c); err != nil {
			return nil, err
		}
	}
	build := func(ctx context.Context, name string, watch *stopwatch) (*Sandbox, error) {
		if _, err := m.host(); err != nil {
			return nil, err
		}
		img, err := m.fetch(ctx, config.Image, config.Registry)
		if err != nil {
			return nil, err
		}
		defer img.unpin()
		spec.Image = img.shown
		watch.lap("image")
		taken, err := m.makeRoom(childAllowance)
		if err != nil {
			return nil, err
		}
		defer taken()
		source, err := m.template(ctx, templateKey{
			shape: spec.shape, diskSize: spec.DiskSize, image: img.Digest, stopSignal: img.StopSignal,
			user: config.User, workspace: workspaceAlias(config),
		})
		if err != nil {
			return nil, err
		}
		defer source.Release()
		watch.lap("template")
		r.spec, r.Name = spec, name
		return m.launch(ctx, source.copy, r, config, watch)
	}
	created, err := m.make(ctx, "create", name, build)
	if err != nil || !config.Docker {
		return created, err
	}
	if err := inner(created).startDocker(ctx); err != nil {
		m.logErr("remove a sandbox whose Docker did not start", created.Remove(context.WithoutCancel(ctx)))
		return nil, err
	}
	return created, nil
}

// workspaceAlias is empty unless the workspace is to have a second path.
func workspaceAlias(c Config) string {
	if alias := path.Clean(c.Workspace); c.Workspace != "" && alias != guest.Workspace {
		return alias
	}
	return ""
}

// make reserves a name while build makes the sandbox that will have it.
func (m *Manager) make(ctx context.Context, op, name string,
	build func(context.Context, string, *stopwatch) (*Sandbox, error)) (*Sandbox, error) {
	return within(ctx, m, func(ctx context.Context) (*Sandbox, error) {
		names, err := m.sandboxes.Reserve(registry.GivenOrRandom(name))
		if err != nil {
			return nil, err
		}
		watch := startWatch(op, names[0])
		s, err := build(ctx, names[0], watch)
		if err != nil {
			m.sandboxes.Release(names...)
		}
		m.report(watch, err)
		return s, err
	})
}

// launch clones a machine and makes it a sandbox, with the ports, copies and TTL of config. The record is written
// last, so that a crash leaves no half-filled sandbox.
func (m *Manager) launch(ctx context.Context, clone func(*netrule.Policy) (*instance, error),
	r record, config Config, watch *stopwatch) (*Sandbox, error) {
	policy, err := r.Rules.Compile()
	if err != nil {
		return nil, err
	}
	inst, err := clone(policy)
	if err != nil {
		return nil, err
	}
	watch.lap("clone")
	r.State, r.Created, r.Ports = Running, time.Now(), bindings(config.Ports)
	r.Hostname = cmp.Or(r.Hostname, r.Name)
	s := m.newSandbox(registry.NewID(), r, policy)
	err = inst.wake(ctx, identity(&r, true))
	if err == nil {
		err = inst.awake(ctx)
	}
	watch.lap("wake")
	if err == nil {
		err = inst.trustGateway(ctx, &r)
	}
	if err == nil && len(config.Copy) > 0 {
		phase.Begin(ctx, "copying files")
		err = inst.stream(ctx, func(ctx context.Context) error { return copyFolders(ctx, inst.agent, config) })
		watch.lap("copy")
	}
	if err == nil {
		r.Expires = deadline(config.TTL, time.Time{})
		err = s.install(inst, r)
	}
	if err != nil {
		inst.close()
		return nil, err
	}
	m.sandboxes.Add(s)
	return s.handle, nil
}

func copyFolders(ctx context.Context, agent *guest.Client, config Config) error {
	for i, c := range config.Copy {
		options := guest.CopyOptions{Parents: true, Baseline: i == 0}
		var err error
		if c.Tar != nil {
			err = agent.CopyIn(ctx, "", copyTarget(c), c.Tar, options)
		} else {
			pack := func(ctx context.Context, w io.Writer) error { return folder.Pack(ctx, w, c.Dir, config) }
			err = send(ctx, agent, pack, copyTarget(c), options)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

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
	CPUs     int    `json:"cpus"`
	Memory   int64  `json:"memory"`
	Baseline string `json:"cpu_baseline,omitempty"`
}

// spec is the part of a sandbox that its forks and snapshots inherit. Only Exclude ever changes.
type spec struct {
	shape
	DiskSize int64         `json:"disk_size"`
	Image    string        `json:"image"` // as shown to users
	Env      []string      `json:"env,omitempty"`
	Dir      string        `json:"dir,omitempty"` // where commands start; "" leaves it to the image
	Rules    netrule.Rules `json:"rules"`
	Exclude  []string      `json:"exclude,omitempty"` // what a sync leaves out
	Docker   bool          `json:"docker,omitempty"`
}

// resolve checks c and fills in its defaults.
func resolve(c Config) (spec, error) {
	hostPorts, err := portNumbers(c.HostPorts)
	if err != nil {
		return spec{}, err
	}
	s := spec{
		shape:    shape{cmp.Or(c.CPUs, defaultCPUs), cmp.Or(c.Memory, defaultMemory), c.CPUBaseline},
		DiskSize: cmp.Or(c.Disk, defaultDisk),
		Env:      slices.Clone(c.Env),
		Exclude:  slices.Clone(c.Exclude),
		Docker:   c.Docker,
		Rules: netrule.Rules{
			Egress: c.Egress, Allow: slices.Clone(c.EgressAllow), HostPorts: hostPorts, Secrets: distinct(c.Secrets),
		},
	}
	if err := cmp.Or(s.check(), checkPorts(c.Ports), types.CheckDuration("TTL", c.TTL)); err != nil {
		return spec{}, err
	}
	s.Memory, s.DiskSize = roundUp(s.Memory), roundUp(s.DiskSize)
	alias := workspaceAlias(c)
	if alias != "" && (!path.IsAbs(alias) || alias == "/" || strings.HasPrefix(alias, guest.Workspace+"/")) {
		return spec{}, fault.New(fault.Invalid,
			"the workspace cannot be at %.200q; give an absolute path beside %s", c.Workspace, guest.Workspace)
	}
	if c.Workspace != "" || slices.ContainsFunc(c.Copy, func(c Copy) bool { return copyTarget(c) == guest.Workspace }) {
		s.Dir = cmp.Or(alias, guest.Workspace)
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
		hv.CheckBaseline(s.Baseline), types.CheckEnv(s.Env), folder.CheckExclude(s.Exclude), badRules)
}

func distinct(names []string) []string { return slices.Compact(slices.Sorted(slices.Values(names))) }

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
