package sandbox

import (
	"context"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/base/phase"
	"github.com/kosa8-vmm/kosa8/internal/guest"
	"github.com/kosa8-vmm/kosa8/internal/network"
	"github.com/kosa8-vmm/kosa8/internal/workspace"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/registry"
)

// Create makes a running sandbox by forking a template. An empty name is replaced by a generated one.
// If it fails, nothing is left but the image and the template.
func (m *Manager) Create(ctx context.Context, name string, config Config) (*Sandbox, error) {
	spec, err := resolve(config)
	if err != nil {
		return nil, err
	}
	return m.make(ctx, "create", name, func(ctx context.Context, name string, watch *stopwatch) (*Sandbox, error) {
		if _, err := m.host(); err != nil {
			return nil, err
		}
		policy, err := spec.Rules.Compile()
		if err != nil {
			return nil, err
		}
		img, err := m.fetch(ctx, config.Image, config.Registry)
		if err != nil {
			return nil, err
		}
		defer img.unpin()
		spec.Image = img.shown
		watch.lap("image")
		if err := m.makeRoom(childAllowance); err != nil {
			return nil, err
		}
		source, err := m.template(ctx, templateKey{spec.shape, spec.DiskSize, img.Digest})
		if err != nil {
			return nil, err
		}
		defer source.Release()
		watch.lap("template")
		inst, err := source.copy(policy)
		if err != nil {
			return nil, err
		}
		watch.lap("clone")
		r := record{spec: spec, Name: name, Ports: bindings(config.Ports)}
		return m.launch(ctx, inst, r, policy, config.TTL, config.Copy, watch)
	})
}

// make reserves a name while build makes the sandbox that will have it.
func (m *Manager) make(ctx context.Context, op, name string, build func(context.Context, string, *stopwatch) (*Sandbox, error)) (*Sandbox, error) {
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

// launch takes over an unstarted machine and makes it a sandbox. The record is written last, so that a crash
// leaves no half-filled sandbox.
func (m *Manager) launch(ctx context.Context, inst *instance, r record, policy *network.Policy, ttl time.Duration, copies []Copy, watch *stopwatch) (*Sandbox, error) {
	r.State, r.Created, r.Hostname = Running, time.Now(), r.Name
	s := m.newSandbox(registry.NewID(), r, policy)
	err := inst.wake(ctx, identity(&r, true))
	if err == nil {
		err = inst.awake(ctx)
	}
	watch.lap("wake")
	if err == nil && len(copies) > 0 {
		phase.Begin(ctx, "copying files")
		err = inst.stream(ctx, func(ctx context.Context) error { return copyFolders(ctx, inst.agent, copies) })
		watch.lap("copy")
	}
	if err == nil {
		r.Expires = deadline(ttl, time.Time{})
		err = s.install(inst, r)
	}
	if err != nil {
		inst.close()
		return nil, err
	}
	m.admit(s)
	return s.handle, nil
}

func copyFolders(ctx context.Context, agent *guest.Client, copies []Copy) error {
	for i, folder := range copies {
		options := guest.CopyOptions{Parents: true, Baseline: i == 0}
		var err error
		if folder.Tar != nil {
			err = agent.CopyIn(ctx, "", copyTarget(folder), folder.Tar, options)
		} else {
			err = sendPath(ctx, agent, workspace.Contents(folder.Dir), copyTarget(folder), options)
		}
		if err != nil {
			return err
		}
	}
	return nil
}
