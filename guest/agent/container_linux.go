package agent

import (
	"bytes"
	"errors"
	"io/fs"
	"os"
	"sync"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/kosa8-vmm/kosa8/internal/base/atomicfile"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/guest/agentproto"
	"github.com/kosa8-vmm/kosa8/internal/guest/outputlog"
)

// recordVersion is the first byte of a container's record, and stands for the layout of the whole disk.
const recordVersion = 1

// container outlasts its processes, and a stop and start of the machine, until it is removed.
type container struct {
	spec    agentproto.Container
	created agentproto.Clock
	log     *outputlog.Log

	mu       sync.Mutex // guards the fields below
	instance *instance  // nil unless running
	runs     int
	exitCode int
	stopped  chan struct{} // closed when the latest instance has gone and its exit is on record
}

func newContainer(state agentproto.ContainerState) *container {
	stopped := make(chan struct{})
	close(stopped)
	return &container{
		spec: state.Container, created: state.Created, exitCode: state.ExitCode,
		log: outputlog.Load(containerDir(state.ID) + "/log"), stopped: stopped,
	}
}

func (c *container) state() agentproto.ContainerState {
	c.mu.Lock()
	defer c.mu.Unlock()
	running := c.instance != nil
	return agentproto.ContainerState{Container: c.spec, Running: running, ExitCode: c.exitCode, Created: c.created}
}

func (c *container) current() (in *instance, stopped <-chan struct{}) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.instance, c.stopped
}

// makeLayers makes the overlay's folders. The upper one stands for the root, and so takes the image's owner and mode.
func makeLayers(spec *agentproto.Container) error {
	dir := containerDir(spec.ID)
	upper := dir + "/upper"
	var root unix.Stat_t
	if err := unix.Stat(imageDir(spec.Slot), &root); err != nil {
		return err
	}
	// A crash may have left the folder of a container that was never recorded.
	if err := os.RemoveAll(dir); err != nil {
		return err
	}
	if err := create(directory(upper), directory(dir+"/work")); err != nil {
		return err
	}
	return errors.Join(unix.Chown(upper, int(root.Uid), int(root.Gid)), unix.Chmod(upper, root.Mode&0o7777))
}

// run starts an instance. Once stopping is set, an exit is not recorded, so that the next boot starts it again.
func (c *container) run(gate *gate, stopping *atomic.Bool) error {
	in, err := startInstance(c.spec, gate)
	if err != nil {
		return err
	}
	state := c.state()
	state.Running, state.ExitCode = true, 0
	if err := saveRecord(state); err != nil {
		in.kill()
		in.reap()
		return err
	}
	c.log.Open()
	stopped := make(chan struct{})
	c.mu.Lock()
	c.instance, c.exitCode, c.stopped = in, 0, stopped
	c.runs++
	c.mu.Unlock()

	wait := c.startProcess(in)
	go func() {
		defer close(stopped)
		exitCode := wait()
		in.reap()
		c.mu.Lock()
		c.instance, c.exitCode = nil, exitCode
		c.mu.Unlock()
		c.log.Close()
		if !stopping.Load() && c.spec.ID != agentproto.MainContainer {
			_ = saveRecord(c.state()) // on a full disk it stays on record as running, and runs again after a restart
		}
	}()
	return nil
}

// startProcess starts the container's own process, if it has one. wait then ends the container along with it.
func (c *container) startProcess(in *instance) (wait func() (exitCode int)) {
	if len(c.spec.Args) == 0 {
		return func() int { return 128 + int(syscall.SIGKILL) }
	}
	log := agentproto.NewConn(nil, c.log)
	p, err := in.spawn(&agentproto.Command{Args: c.spec.Args, Main: true}, 0)
	return func() int {
		defer in.kill()
		if err != nil {
			return asStartError(err).report(log, false).ExitCode
		}
		defer p.release()
		return p.run(log).ExitCode
	}
}

// fail records that a container could not be brought back.
func (c *container) fail(cause error) {
	failed := asStartError(cause)
	c.log.Open()
	failed.report(agentproto.NewConn(nil, c.log), false)
	c.log.Close()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.exitCode = failed.code
}

func asStartError(err error) *startError {
	if failed, ok := errors.AsType[*startError](err); ok {
		return failed
	}
	return &startError{exitCannotRun, err.Error()}
}

// stop kills the container, and waits until it has gone.
func (c *container) stop() {
	in, stopped := c.current()
	if in != nil {
		in.kill()
	}
	<-stopped
}

func (a *agent) logs(c *call, request *agentproto.Logs) error {
	container, err := a.registry.find(request.Container)
	if err != nil {
		return err
	}
	c.readInBackground(func(agentproto.Kind, []byte) {}, func() {})
	return container.log.Send(c.socket, request.Follow, c.hungUp)
}

func saveRecord(state agentproto.ContainerState) error {
	path := containerDir(state.ID) + "/record"
	record := agentproto.Marshal([]byte{recordVersion}, &state)
	if old, err := os.ReadFile(path); err == nil && bytes.Equal(old, record) {
		return nil // so a restart needs no room on the disk
	}
	if state.ID == agentproto.MainContainer {
		// This one must be durable before anything that the user syncs in the container.
		return atomicfile.Write(path, record)
	}
	// Explore starts a container in every branch, where a sync would make the host persist each one's disk.
	return atomicfile.WriteNoSync(path, record)
}

// loadRecord gives fs.ErrNotExist for a record that never reached the disk.
func loadRecord(id string) (state agentproto.ContainerState, err error) {
	record, err := os.ReadFile(containerDir(id) + "/record")
	switch {
	case err != nil:
		return state, err
	case len(record) == 0:
		return state, fs.ErrNotExist
	case record[0] > recordVersion:
		return state, fault.New(fault.Incompatible, "the sandbox's disk has layout %d, "+
			"which is newer than this guest agent's %d; upgrade kosa8", record[0], recordVersion)
	}
	if agentproto.Unmarshal(record[1:], &state) != nil || state.ID != id || checkContainer(&state.Container) != nil {
		return state, fault.New(fault.Corrupt, "the record of container %s is damaged", id)
	}
	return state, nil
}

func checkContainer(spec *agentproto.Container) error {
	switch {
	case !agentproto.ValidID(spec.ID):
		return fault.New(fault.Invalid,
			"%q cannot be a container's id; use 1 to 64 letters, digits, '_', '.' and '-'", spec.ID)
	case spec.Slot < 0 || spec.Slot >= agentproto.MaxImages:
		return fault.New(fault.Invalid,
			"there is no image slot %d; they go from 0 to %d", spec.Slot, agentproto.MaxImages-1)
	case spec.ID == agentproto.MainContainer && len(spec.Args) > 0:
		return fault.New(fault.Invalid, "the main container has no process of its own; run one as a detached command")
	}
	return checkCommand(append([]string{spec.Dir, spec.WorkspaceAlias}, spec.Args...), spec.Env)
}
