package daemon

import (
	"bufio"
	"cmp"
	"context"
	"io"

	"github.com/kosa8-vmm/kosa8/internal/api/wire"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/storage/image/source"
	"github.com/kosa8-vmm/kosa8/sandbox"
	"github.com/kosa8-vmm/kosa8/vmm"
)

const outputBuffer = 64 << 10

type none = wire.None

func (s *server) daemonRoutes() {
	handle(s, wire.GetStatus, func(*call, none) (wire.Status, error) {
		status := s.status
		status.Sandboxes = len(s.manager.List())
		return status, nil
	})
	handle(s, wire.Check, func(*call, none) (none, error) { return none{}, vmm.Check() })
	handle(s, wire.StopDaemon, func(c *call, _ none) (none, error) {
		// This call outlasts the others, and its error is its own.
		c.ctx = context.WithoutCancel(c.ctx)
		s.beginStop(errStopping)
		<-s.stopped
		return none{}, s.saveErr
	})
	handle(s, wire.Prune, func(c *call, o sandbox.PruneOptions) (sandbox.PruneResult, error) {
		return s.manager.Prune(c.ctx, o)
	})
}

func (s *server) sandboxRoutes() {
	handle(s, wire.List, func(*call, none) ([]sandbox.Info, error) { return s.manager.List(), nil })
	handle(s, wire.Create, s.create)
	handle(s, wire.Get, func(c *call, _ none) (sandbox.Info, error) { return describe(c.box, nil) })
	handle(s, wire.Inspect, func(c *call, _ none) (sandbox.Details, error) { return c.box.Inspect(c.ctx) })
	handle(s, wire.Remove, func(c *call, _ none) (none, error) { return none{}, c.box.Remove(c.ctx) })
	for route, change := range map[wire.Call[none, sandbox.Info]]func(*sandbox.Sandbox, context.Context) error{
		wire.Pause: (*sandbox.Sandbox).Pause, wire.Resume: (*sandbox.Sandbox).Resume,
		wire.Stop: (*sandbox.Sandbox).Stop, wire.Start: (*sandbox.Sandbox).Start,
	} {
		handle(s, route, func(c *call, _ none) (sandbox.Info, error) {
			return describe(c.box, change(c.box, c.ctx))
		})
	}
	handle(s, wire.Rename, func(c *call, r wire.NameRequest) (sandbox.Info, error) {
		return describe(c.box, c.box.Rename(c.ctx, r.Name))
	})
	handle(s, wire.SetTTL, func(c *call, r wire.TTLRequest) (sandbox.Info, error) {
		return describe(c.box, c.box.SetTTL(c.ctx, r.TTLMillis.Duration()))
	})
	handle(s, wire.Publish, func(c *call, port sandbox.Port) (sandbox.Port, error) {
		return c.box.Publish(c.ctx, port)
	})
	handle(s, wire.Fork, func(c *call, r wire.ForkRequest) (sandbox.ForkResult, error) {
		r.TTL = r.TTLMillis.Duration()
		return value(c.box.Fork(c.ctx, r.ForkOptions))
	})
	handle(s, wire.Explore, explore)
	handle(s, wire.Exec, exec)
	handle(s, wire.Containers, func(c *call, _ none) ([]sandbox.Container, error) { return c.box.Containers(c.ctx) })
	handle(s, wire.Logs, func(c *call, r wire.LogsRequest) (none, error) {
		return none{}, c.box.Logs(c.ctx, r.ID, r.Follow,
			c.stream.output(wire.KindOutput), c.stream.output(wire.KindStderr))
	})
	handle(s, wire.Kill, func(c *call, r wire.KillRequest) (none, error) {
		return none{}, c.box.Kill(c.ctx, r.ID, r.Signal)
	})
}

func (s *server) create(c *call, r wire.CreateRequest) (sandbox.Info, error) {
	if err := c.prepareRegistry(r.Image, &r.Registry); err != nil {
		return sandbox.Info{}, err
	}
	switch {
	case len(r.Targets) > wire.MaxCopies:
		return sandbox.Info{}, fault.New(fault.Invalid, "at most %d folders can be copied in", wire.MaxCopies)
	case len(r.Targets) > 0 && c.stream == nil:
		return sandbox.Info{}, errNeedsStream("copy")
	}
	for i, target := range r.Targets {
		r.Copy = append(r.Copy, sandbox.Copy{Tar: c.stream.input.part(i), Guest: target.Guest, Origin: target.Origin})
	}
	r.TTL = r.TTLMillis.Duration()
	return describe(s.manager.Create(c.ctx, r.Name, r.Config))
}

func (s *server) fileRoutes() {
	handle(s, wire.Stat, func(c *call, r wire.PathRequest) (sandbox.FileInfo, error) {
		return c.box.Stat(c.ctx, r.Path)
	})
	handle(s, wire.ReadFile, func(c *call, r wire.PathRequest) (none, error) {
		return c.produce(func(w io.Writer) error { return c.box.ReadFile(c.ctx, r.Path, w) })
	})
	handle(s, wire.WriteFile, func(c *call, r wire.WriteRequest) (none, error) {
		return none{}, c.box.WriteFile(c.ctx, r.Path, c.stream.input.part(0), r.Mode)
	})
	handle(s, wire.Upload, func(c *call, r wire.PathRequest) (none, error) {
		return none{}, c.box.Upload(c.ctx, r.Path, c.stream.input.part(0))
	})
	handle(s, wire.Download, func(c *call, r wire.PathRequest) (none, error) {
		return c.produce(func(w io.Writer) error { return c.box.Download(c.ctx, r.Path, w) })
	})
}

func (s *server) storeRoutes() {
	m := s.manager
	handle(s, wire.Checkpoints, func(c *call, _ none) ([]sandbox.Checkpoint, error) { return c.box.Checkpoints() })
	handle(s, wire.Checkpoint, func(c *call, o sandbox.CheckpointOptions) (sandbox.Checkpoint, error) {
		return c.box.Checkpoint(c.ctx, o)
	})
	handle(s, wire.Rewind, func(c *call, r wire.RewindRequest) (sandbox.Checkpoint, error) {
		return c.box.Rewind(c.ctx, r.To)
	})
	handle(s, wire.Snapshot, func(c *call, r wire.NameRequest) (sandbox.Snapshot, error) {
		return c.box.Snapshot(c.ctx, r.Name)
	})
	handle(s, wire.Snapshots, func(*call, none) ([]sandbox.Snapshot, error) { return m.Snapshots() })
	handle(s, wire.RemoveSnapshot, func(c *call, _ none) (none, error) { return none{}, m.RemoveSnapshot(c.name) })
	handle(s, wire.Restore, func(c *call, r wire.RestoreRequest) (sandbox.Info, error) {
		r.TTL = r.TTLMillis.Duration()
		return describe(m.Restore(c.ctx, c.name, r.Name, r.RestoreOptions))
	})
	handle(s, wire.ExportSnapshot, func(c *call, _ none) (none, error) {
		return c.produce(func(w io.Writer) error { return m.ExportSnapshot(c.ctx, c.name, w) })
	})
	handle(s, wire.ImportSnapshot, func(c *call, _ none) (sandbox.Snapshot, error) {
		return m.ImportSnapshot(c.ctx, c.stream.input.part(0), c.name)
	})
	handleRegistry(s, wire.PushSnapshot, func(c *call, r wire.RegistryRequest) (none, error) {
		return none{}, m.PushSnapshot(c.ctx, c.name, r.Ref, r.Registry)
	})
	handleRegistry(s, wire.PullSnapshot, func(c *call, r wire.RegistryRequest) (sandbox.Snapshot, error) {
		return m.PullSnapshot(c.ctx, r.Ref, c.name, r.Registry)
	})
	handle(s, wire.Images, func(*call, none) ([]sandbox.Image, error) { return m.Images() })
	handleRegistry(s, wire.PullImage, func(c *call, r wire.RegistryRequest) (sandbox.Image, error) {
		return m.PullImage(c.ctx, r.Ref, r.Registry)
	})
	handle(s, wire.ImportImage, func(c *call, r wire.RefRequest) (sandbox.Image, error) {
		return m.ImportImage(c.ctx, r.Ref, c.stream.input.part(0), sandbox.RegistryOptions{Progress: c.progress})
	})
	handle(s, wire.BuildImage, func(c *call, o sandbox.BuildOptions) (sandbox.Image, error) {
		if err := c.prepareRegistry(o.Builder, &o.Registry); err != nil {
			return sandbox.Image{}, err
		}
		o.Tar, o.Output = c.stream.input.part(0), c.stream.commandOutput(wire.KindOutput)
		return m.BuildImage(c.ctx, o)
	})
	handle(s, wire.RemoveImage, func(_ *call, r wire.RefRequest) (none, error) { return none{}, m.RemoveImage(r.Ref) })
}

func (s *server) secretRoutes() {
	handle(s, wire.Secrets, func(*call, none) ([]sandbox.Secret, error) { return s.manager.Secrets() })
	handle(s, wire.SetSecret, func(c *call, r wire.SecretRequest) (sandbox.Secret, error) {
		return s.manager.SetSecret(c.name, r.Value, r.Hosts)
	})
	handle(s, wire.RemoveSecret, func(c *call, _ none) (none, error) { return none{}, s.manager.RemoveSecret(c.name) })
}

func handleRegistry[Result any](s *server, route wire.Call[wire.RegistryRequest, Result],
	do func(*call, wire.RegistryRequest) (Result, error)) {
	handle(s, route, func(c *call, r wire.RegistryRequest) (zero Result, _ error) {
		if err := c.prepareRegistry(r.Ref, &r.Registry); err != nil {
			return zero, err
		}
		return do(c, r)
	})
}

// prepareRegistry keeps a reference from reaching the daemon's own files or logins, and asks for progress.
func (c *call) prepareRegistry(ref string, options *sandbox.RegistryOptions) error {
	if source.IsLocal(ref) {
		return fault.New(fault.Invalid, "%.200q names local files, which the daemon does not open; "+
			"give a registry reference, or for an image the digest from `kosa8 image pull`", ref)
	}
	options.Login, options.Progress = cmp.Or(options.Login, &sandbox.Login{}), c.progress
	return nil
}

func (c *call) progress(p sandbox.Progress) {
	if c.stream != nil {
		c.stream.notify(wire.KindProgress, p)
	}
}

// produce sends what write writes as the call's output.
func (c *call) produce(write func(io.Writer) error) (none, error) {
	w := bufio.NewWriterSize(c.stream.output(wire.KindOutput), outputBuffer)
	if err := write(w); err != nil {
		return none{}, err
	}
	return none{}, w.Flush()
}

func describe(box *sandbox.Sandbox, err error) (sandbox.Info, error) {
	if err != nil {
		return sandbox.Info{}, err
	}
	return box.Info(), nil
}

func value[T any](result *T, err error) (zero T, _ error) {
	if err != nil {
		return zero, err
	}
	return *result, nil
}
