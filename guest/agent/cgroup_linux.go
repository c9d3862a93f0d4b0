package agent

import (
	"bytes"
	"errors"
	"io/fs"
	"os"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// The agent and the containers' inits stay in the root cgroup. All else is in workloads/CONTAINER/COMMAND, or in
// cgroups of its own making. Containers see workloads as the root, so whatever they make is frozen with them.
const (
	cgroupRoot      = "/sys/fs/cgroup"
	workloadsCgroup = cgroupRoot + "/workloads"
	// containerCgroups is followed by an id, which might otherwise clash with the name of a control file.
	containerCgroups = workloadsCgroup + "/container-"
)

// makeWorkloadsCgroup keeps back enough memory and pids for the agent to go on working whatever the workloads do. The
// cpu controller makes any number of them compete with the agent as one.
func makeWorkloadsCgroup(memory int64) error {
	var system unix.Sysinfo_t
	threads, threadsErr := readNumber("/proc/sys/kernel/threads-max")
	pids, pidsErr := readNumber("/proc/sys/kernel/pid_max")
	if err := errors.Join(threadsErr, pidsErr, unix.Sysinfo(&system)); err != nil {
		return err
	}
	free := int64(system.Freeram) * int64(system.Unit)
	reserve := min(16<<20+memory/64, free/2)
	return errors.Join(
		writeValue(cgroupRoot+"/cgroup.subtree_control", "+cpu +memory +pids"),
		os.Mkdir(workloadsCgroup, 0o755),
		writeValue(workloadsCgroup+"/memory.max", strconv.FormatInt(free-reserve, 10)),
		writeValue(workloadsCgroup+"/pids.max", strconv.FormatInt(min(threads, pids)*3/4, 10)),
	)
}

// newCgroupNamespace returns one whose root is workloads. Only a process that is in there can make it.
func newCgroupNamespace() (fd int, err error) {
	if err := writeValue(workloadsCgroup+"/cgroup.procs", "0"); err != nil {
		return -1, err
	}
	made := make(chan struct{})
	go func() {
		defer close(made)
		runtime.LockOSThread() // so the thread ends with the goroutine
		if err = unix.Unshare(unix.CLONE_NEWCGROUP); err == nil {
			fd, err = unix.Open("/proc/thread-self/ns/cgroup", unix.O_RDONLY|unix.O_CLOEXEC, 0)
		}
	}()
	<-made
	return fd, errors.Join(err, writeValue(cgroupRoot+"/cgroup.procs", "0"))
}

// signalCgroup sends sig to every process in a cgroup and below it.
func signalCgroup(path string, sig unix.Signal) {
	if sig == unix.SIGKILL {
		_ = writeValue(path+"/cgroup.kill", "1") // unlike a list of pids, this cannot be outrun by forking
		return
	}
	// Processes and cgroups may end meanwhile, which makes every error here a harmless one.
	procs, _ := os.ReadFile(path + "/cgroup.procs")
	for field := range strings.FieldsSeq(string(procs)) {
		if pid, err := strconv.Atoi(field); err == nil && pid > 1 {
			_ = unix.Kill(pid, sig)
		}
	}
	for _, child := range childCgroups(path) {
		signalCgroup(child, sig)
	}
}

func childCgroups(path string) (children []string) {
	entries, _ := os.ReadDir(path)
	for _, entry := range entries {
		if entry.IsDir() {
			children = append(children, path+"/"+entry.Name())
		}
	}
	return children
}

func removeCgroup(path string) {
	for _, child := range childCgroups(path) {
		removeCgroup(child)
	}
	_ = unix.Rmdir(path)
}

// cgroup is an open cgroup.
type cgroup struct {
	path        string
	dir, events int
}

func openCgroup(path string) (*cgroup, error) {
	dir, err := unix.Open(path, unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	events, err := unix.Openat(dir, "cgroup.events", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		unix.Close(dir)
		return nil, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	return &cgroup{path: path, dir: dir, events: events}, nil
}

func (g *cgroup) close() {
	unix.Close(g.dir)
	unix.Close(g.events)
}

func (g *cgroup) populated() bool {
	var text [64]byte
	n, err := unix.Pread(g.events, text[:], 0)
	return err == nil && bytes.HasPrefix(text[:n], []byte("populated 1"))
}

// awaitEmpty waits until no process is left, or for at most timeout.
func (g *cgroup) awaitEmpty(timeout time.Duration) {
	deadline := time.Now().Add(timeout)
	for g.populated() && time.Now().Before(deadline) {
		left := unix.NsecToTimespec(max(int64(time.Until(deadline)), 0))
		_, _ = unix.Ppoll([]unix.PollFd{{Fd: int32(g.events), Events: unix.POLLPRI}}, &left, nil)
	}
}

// cgroupPool gives each command of one container a cgroup, which is how a signal finds all that the command started.
// Making one touches many pages, so an emptied one is used again, and a fork's first command finds one ready.
type cgroupPool struct {
	path string

	mu        sync.Mutex // guards the fields below
	spare     []*cgroup
	lingering []string // still had processes when their command ended
	closed    bool
}

const maxSpareCgroups = 4

// cgroupsMade numbers the commands' cgroups. No path is used twice, since a command may still signal or remove its own
// after its container has been started again.
var cgroupsMade atomic.Uint64

func newCgroupPool(path string) (*cgroupPool, error) {
	if err := os.Mkdir(path, 0o755); err != nil {
		return nil, err
	}
	p := &cgroupPool{path: path}
	// Two, so that one is still ready while the container's own process or a long command has the other.
	for range 2 {
		g, err := p.make()
		if err != nil {
			p.close()
			return nil, err
		}
		p.spare = append(p.spare, g)
	}
	return p, nil
}

func (p *cgroupPool) take() (*cgroup, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed {
		return nil, errExited
	}
	if last := len(p.spare) - 1; last >= 0 {
		g := p.spare[last]
		p.spare = p.spare[:last]
		return g, nil
	}
	return p.make()
}

func (p *cgroupPool) make() (*cgroup, error) {
	path := p.path + "/" + strconv.FormatUint(cgroupsMade.Add(1), 10)
	if err := os.Mkdir(path, 0o755); err != nil {
		return nil, err
	}
	return openCgroup(path)
}

// give takes back a command's cgroup. One that was killed is never used again: some kernels kill what is later cloned
// into it.
func (p *cgroupPool) give(g *cgroup, killed bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.closed && !killed && len(p.spare) < maxSpareCgroups && !g.populated() {
		p.spare = append(p.spare, g)
		return
	}
	g.close()
	p.lingering = slices.DeleteFunc(append(p.lingering, g.path), func(path string) bool {
		return !errors.Is(unix.Rmdir(path), unix.EBUSY)
	})
	if !p.closed && len(p.spare) == 0 {
		if next, err := p.make(); err == nil { // otherwise take will try again, and report
			p.spare = append(p.spare, next)
		}
	}
}

// close needs the container's processes to be gone.
func (p *cgroupPool) close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, g := range p.spare {
		g.close()
	}
	p.spare, p.closed = nil, true
	removeCgroup(p.path)
}
