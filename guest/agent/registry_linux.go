package agent

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/guest/agentproto"
)

var errStopping = fault.New(fault.WrongState, "the guest is shutting down")

// registry owns the disks and the containers on them.
type registry struct {
	gate     *gate
	mounted  atomic.Bool
	stopping atomic.Bool
	revived  atomic.Bool // the main container was started again, and no command has said so

	lifecycle sync.Mutex // held to mount, to shut down, and to start or remove a container; guards images
	images    [agentproto.MaxImages]bool

	mu         sync.Mutex   // guards containers
	containers []*container // oldest first
}

func (r *registry) mount() error {
	r.lifecycle.Lock()
	defer r.lifecycle.Unlock()
	if r.mounted.Load() {
		return fault.New(fault.WrongState, "the sandbox's disk is already mounted")
	}
	if err := mountData(); err != nil {
		return err
	}
	states, err := loadRecords()
	if err != nil {
		return errors.Join(err, unix.Unmount(dataDir, 0))
	}
	r.mounted.Store(true)
	for _, state := range states {
		c := newContainer(state)
		r.add(c)
		if !state.Running {
			continue
		}
		if err := r.run(c); err != nil && state.ID == agentproto.MainContainer {
			return err
		} else if err != nil {
			c.fail(err)
		}
	}
	return nil
}

func loadRecords() ([]agentproto.ContainerState, error) {
	entries, err := os.ReadDir(containersDir)
	if err != nil {
		return nil, err
	}
	var states []agentproto.ContainerState
	for _, entry := range entries {
		switch state, err := loadRecord(entry.Name()); {
		case err == nil:
			states = append(states, state)
		case errors.Is(err, fs.ErrNotExist):
			_ = os.RemoveAll(containerDir(entry.Name())) // a crash came while it was being made or removed
		case entry.Name() == agentproto.MainContainer || fault.CodeOf(err) == fault.Incompatible:
			return nil, err
		}
	}
	slices.SortStableFunc(states, func(a, b agentproto.ContainerState) int {
		return cmp.Compare(a.Created.UnixNano, b.Created.UnixNano)
	})
	return states, nil
}

// usable reports why the disk cannot be used, if so.
func (r *registry) usable() error {
	switch {
	case r.stopping.Load():
		return errStopping
	case !r.mounted.Load():
		return fault.New(fault.WrongState, "the sandbox's disk is not mounted")
	}
	return nil
}

func (r *registry) sync() error {
	if err := r.usable(); err != nil {
		return err
	}
	return onData("sync", unix.Syncfs)
}

func (r *registry) syncAbove(_ *call, limit *agentproto.SyncAbove) error {
	if pending, err := pendingWrites(); err != nil || pending <= limit.Pending {
		return err
	}
	return r.sync()
}

func (r *registry) start(_ *call, spec *agentproto.Container) error {
	r.lifecycle.Lock()
	defer r.lifecycle.Unlock()
	if err := cmp.Or(r.usable(), checkContainer(spec)); err != nil {
		return err
	}
	if _, err := r.find(spec.ID); err == nil {
		return fault.New(fault.Exists, "there is already a container %s", spec.ID)
	}
	if len(r.all()) >= agentproto.MaxContainers {
		return fault.New(fault.Exhausted,
			"the sandbox has %d containers, which is the limit; remove some", agentproto.MaxContainers)
	}
	if err := r.needImage(spec.Slot); err != nil {
		return err
	}
	if err := makeLayers(spec); err != nil {
		return err
	}
	now := agentproto.Clock{UnixNano: time.Now().UnixNano()}
	c := newContainer(agentproto.ContainerState{Container: *spec, Created: now})
	if err := r.run(c); err != nil {
		_ = os.RemoveAll(containerDir(spec.ID))
		return err
	}
	r.add(c)
	in, _ := c.current()
	if in == nil {
		return nil
	}
	_ = in.adoptHostname() // a rename since the namespace was made could not yet find it
	if spec.ID == agentproto.MainContainer {
		return seedWorkspace(spec.Slot, in.account.Load().account)
	}
	return nil
}

// needImage and run need the lifecycle lock.
func (r *registry) needImage(slot int) (err error) {
	if !r.images[slot] {
		err = mountImage(slot)
		r.images[slot] = err == nil
	}
	return err
}

func (r *registry) run(c *container) error {
	if err := r.needImage(c.spec.Slot); err != nil {
		return err
	}
	return c.run(r.gate, &r.stopping)
}

func (r *registry) add(c *container) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.containers = append(r.containers, c)
}

func (r *registry) all() []*container {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.containers)
}

func (r *registry) find(id string) (*container, error) {
	id = cmp.Or(id, agentproto.MainContainer)
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, c := range r.containers {
		if c.spec.ID == id {
			return c, nil
		}
	}
	return nil, fault.New(fault.NotFound, "there is no container %s", id)
}

// running returns a container's instance. The main container ends only if a workload calls reboot, and is then
// started again here.
func (r *registry) running(id string) (*instance, error) {
	c, err := r.find(id)
	if err = cmp.Or(r.usable(), err); err != nil {
		return nil, err
	}
	in, _ := c.current()
	if c.spec.ID == agentproto.MainContainer && (in == nil || in.dying()) {
		if err := r.revive(c); err != nil {
			return nil, err
		}
		in, _ = c.current()
	}
	if in == nil {
		return nil, fault.New(fault.WrongState, "container %s has exited", c.spec.ID)
	}
	return in, nil
}

func (r *registry) revive(c *container) error {
	r.lifecycle.Lock()
	defer r.lifecycle.Unlock()
	in, stopped := c.current()
	if err := r.usable(); err != nil || in != nil && !in.dying() {
		return err
	}
	<-stopped
	r.revived.Store(true)
	return r.run(c)
}

func (r *registry) list() *agentproto.ContainerList {
	var list agentproto.ContainerList
	for _, c := range r.all() {
		state := c.state()
		image := state.Image[:min(len(state.Image), 1024)]
		state.Container = agentproto.Container{ID: state.ID, Image: image, Slot: state.Slot, Args: shorten(state.Args)}
		list.Containers = append(list.Containers, state)
	}
	return &list
}

// shorten keeps the longest list of containers within one message.
func shorten(args []string) []string {
	const maxArgs = 256
	room := 8 << 10
	for i, arg := range args {
		if len(arg) > room || i == maxArgs {
			return append(args[:i:i], arg[:min(len(arg), room)]+"…")
		}
		room -= len(arg)
	}
	return args
}

func (r *registry) findOther(id string) (*container, error) {
	c, err := r.find(id)
	if err == nil && c.spec.ID == agentproto.MainContainer {
		err = fault.New(fault.Invalid,
			"the main container lasts as long as its sandbox; stop or remove the sandbox instead")
	}
	return c, cmp.Or(r.usable(), err)
}

func (r *registry) kill(_ *call, kill *agentproto.Kill) error {
	if kill.Signal < 1 || kill.Signal > lastSignal {
		return fault.New(fault.Invalid, "there is no signal %d", kill.Signal)
	}
	c, err := r.findOther(kill.Container)
	if err != nil {
		return err
	}
	if sig := unix.Signal(kill.Signal); sig == unix.SIGKILL {
		c.stop()
	} else if in, _ := c.current(); in != nil {
		in.signal(sig)
	}
	return nil
}

func (r *registry) remove(_ *call, target *agentproto.Target) error {
	r.lifecycle.Lock()
	defer r.lifecycle.Unlock()
	c, err := r.findOther(target.Container)
	if err != nil {
		return err
	}
	c.stop()
	// The record goes first, so that a crash cannot bring back a container with half its files.
	dir := containerDir(c.spec.ID)
	if err := os.Remove(dir + "/record"); err != nil {
		return err
	}
	r.mu.Lock()
	r.containers = slices.DeleteFunc(r.containers, func(other *container) bool { return other == c })
	r.mu.Unlock()
	return os.RemoveAll(dir)
}

func (r *registry) shutdown(_ *call, request *agentproto.Shutdown) error {
	r.lifecycle.Lock()
	defer r.lifecycle.Unlock()
	if r.stopping.Swap(true) {
		return errStopping
	}
	if !r.mounted.Load() {
		return nil
	}
	workloads, err := openCgroup(workloadsCgroup)
	if err != nil {
		return fmt.Errorf("stopping the workloads: %w", err)
	}
	defer workloads.close()
	for _, c := range r.all() {
		if in, _ := c.current(); in != nil {
			in.signal(stopSignal(c.spec.StopSignal))
		}
	}
	for _, path := range childCgroups(workloadsCgroup) {
		if !strings.HasPrefix(path, containerCgroups) { // a workload made it
			signalCgroup(path, unix.SIGTERM)
		}
	}
	workloads.awaitEmpty(request.Grace)
	for _, c := range r.all() {
		c.stop()
	}
	return freezeData()
}
