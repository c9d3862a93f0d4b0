package client

import (
	"context"
	"io"
	"sync/atomic"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/api/wire"
	"github.com/kosa8-vmm/kosa8/internal/storage/image/source"
	"github.com/kosa8-vmm/kosa8/internal/workspace/folder"
)

// A Sandbox is the name of a sandbox in the daemon. Its methods do what those of sandbox.Sandbox do.
type Sandbox struct {
	client *Client
	name   atomic.Pointer[string]
}

// Sandbox returns a handle without asking the daemon. If no sandbox has the name, calls fail with not_found.
func (c *Client) Sandbox(name string) *Sandbox {
	s := &Sandbox{client: c}
	s.name.Store(&name)
	return s
}

// Create makes a running sandbox. An empty name is replaced by a generated one.
func (c *Client) Create(ctx context.Context, name string, config Config) (*Sandbox, error) {
	request := wire.CreateRequest{Name: name, Config: config, TTLMillis: wire.ToMillis(config.TTL)}
	with := streams{progress: config.Registry.Progress}
	for _, copied := range config.Copy {
		origin, err := folder.CheckCopy(copied)
		if err != nil {
			return nil, typed(err)
		}
		input := from(copied.Tar)
		if copied.Tar == nil {
			input = func(w io.Writer) error { return folder.Pack(ctx, w, copied.Dir, config) }
		}
		with.inputs = append(with.inputs, input)
		request.Targets = append(request.Targets, wire.CopyTarget{Guest: copied.Guest, Origin: origin})
	}
	// Converting an image takes too long to spend before saying that no guest can run.
	if source.IsLocal(config.Image) {
		if err := c.Check(ctx); err != nil {
			return nil, err
		}
	}
	return c.handle(withImage(ctx, c, &request.Image, &request.Registry, func() (Info, error) {
		return transfer(ctx, c, wire.Create, "", request, with)
	}))
}

func (c *Client) handle(info Info, err error) (*Sandbox, error) {
	if err != nil {
		return nil, err
	}
	return c.Sandbox(info.Name), nil
}

// ask makes a call that needs only the sandbox's name.
func ask[Result any](ctx context.Context, s *Sandbox, route wire.Call[wire.None, Result]) (Result, error) {
	return call(ctx, s.client, route, s.Name(), wire.None{})
}

// Name returns the sandbox's name.
func (s *Sandbox) Name() string { return *s.name.Load() }

// Info describes the sandbox briefly.
func (s *Sandbox) Info(ctx context.Context) (Info, error) { return ask(ctx, s, wire.Get) }

// Inspect describes the sandbox in full.
func (s *Sandbox) Inspect(ctx context.Context) (Details, error) { return ask(ctx, s, wire.Inspect) }

// Pause stops the sandbox's CPUs and keeps its memory.
func (s *Sandbox) Pause(ctx context.Context) error { return only(ask(ctx, s, wire.Pause)) }

// Resume undoes Pause.
func (s *Sandbox) Resume(ctx context.Context) error { return only(ask(ctx, s, wire.Resume)) }

// Stop ends the sandbox's processes. Its disk and checkpoints stay.
func (s *Sandbox) Stop(ctx context.Context) error { return only(ask(ctx, s, wire.Stop)) }

// Start runs a stopped or failed sandbox again from its disk.
func (s *Sandbox) Start(ctx context.Context) error { return only(ask(ctx, s, wire.Start)) }

// Remove deletes the sandbox with its disk and checkpoints. Its forks are not affected.
func (s *Sandbox) Remove(ctx context.Context) error { return only(ask(ctx, s, wire.Remove)) }

// Rename changes the sandbox's name. This handle follows it, and others do not.
func (s *Sandbox) Rename(ctx context.Context, name string) error {
	info, err := call(ctx, s.client, wire.Rename, s.Name(), wire.NameRequest{Name: name})
	if err == nil {
		s.name.Store(&info.Name)
	}
	return err
}

// SetTTL has the sandbox removed after ttl from now, or never if ttl is 0.
func (s *Sandbox) SetTTL(ctx context.Context, ttl time.Duration) error {
	return only(call(ctx, s.client, wire.SetTTL, s.Name(), wire.TTLRequest{TTLMillis: wire.ToMillis(ttl)}))
}

// Publish opens a loopback port on the daemon's host that leads into the guest, and returns it with that port.
func (s *Sandbox) Publish(ctx context.Context, port Port) (Port, error) {
	return call(ctx, s.client, wire.Publish, s.Name(), port)
}

// ForkResult describes a fork.
type ForkResult struct {
	Parent     string  `json:"parent"`
	PauseMS    float64 `json:"pause_ms"`    // how long the parent's workloads were held
	DurationMS float64 `json:"duration_ms"` // until every child took commands
	Sandboxes  []Child `json:"sandboxes"`
	Warning    string  `json:"warning,omitempty"`
}

// Child is a sandbox that a fork made.
type Child struct {
	Name    string   `json:"name"`
	IP      string   `json:"ip"`
	Ports   []Port   `json:"ports"`
	Sandbox *Sandbox `json:"-"`
}

// Fork makes running copies of the sandbox, all from the same instant. It makes all of them or none.
func (s *Sandbox) Fork(ctx context.Context, options ForkOptions) (*ForkResult, error) {
	request := wire.ForkRequest{ForkOptions: options, TTLMillis: wire.ToMillis(options.TTL)}
	forked, err := call(ctx, s.client, wire.Fork, s.Name(), request)
	if err != nil {
		return nil, err
	}
	var children []Child
	for _, child := range forked.Sandboxes {
		children = append(children, Child{child.Name, child.IP, child.Ports, s.client.Sandbox(child.Name)})
	}
	return &ForkResult{forked.Parent, forked.PauseMS, forked.DurationMS, children, forked.Warning}, nil
}

// Checkpoint records the sandbox as it is now, for the cost of a fork.
func (s *Sandbox) Checkpoint(ctx context.Context, options CheckpointOptions) (Checkpoint, error) {
	return call(ctx, s.client, wire.Checkpoint, s.Name(), options)
}

// Checkpoints lists the sandbox's checkpoints, oldest first.
func (s *Sandbox) Checkpoints(ctx context.Context) ([]Checkpoint, error) {
	return ask(ctx, s, wire.Checkpoints)
}

// Rewind puts the sandbox back to the checkpoint with that id or label, or to the latest if to is empty.
func (s *Sandbox) Rewind(ctx context.Context, to string) (Checkpoint, error) {
	return call(ctx, s.client, wire.Rewind, s.Name(), wire.RewindRequest{To: to})
}
