package lab

import (
	"cmp"
	"context"
	"encoding/gob"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/hashicorp/yamux"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

const (
	bootTimeout = 3 * time.Minute
	maxShares   = 16 // each takes a PCI slot
)

// errStaleCode is the one failure that is safe to rerun: see docs/lab.md.
var errStaleCode = errors.New("QEMU ran stale code while the lab's kernel patched itself (Oops: int3); " +
	"run it again, or use --cpus 1")

// Options describe a lab.
type Options struct {
	Arch       string   // amd64 or arm64; "" is this machine's
	CPUs       int      // 0 is 1
	Memory     int64    // 0 is 6 GiB
	Shares     []string // folders whose changes reach the outside
	Network    bool     // the lab may reach whatever this machine can
	Forwards   []Forward
	SlowClock  int          // an amd64 lab's clock runs this many times slower than ours; 0 is 1
	Kernel     string       // the package of the lab's kernel; "" is the best that there is
	KernelArgs string       // added to the command line of the lab's kernel
	Console    io.Writer    // gets the lab's console; may be nil
	Progress   func(string) // may be nil

	disk *os.File // an ext4 image, mounted at diskDir; may be nil
}

// Command is what to run, in this process's working folder and as its user.
type Command struct {
	Args, Env      []string
	Stdin          io.Reader // nil is empty
	Stdout, Stderr io.Writer
	Signals        <-chan os.Signal // passed on to the command; before it has started, one ends the lab

	dir   string // replaces the working folder
	await string // see job
	ready func() // called when await accepts connections; may be nil
}

func (o *Options) check() error {
	o.Arch, o.CPUs, o.Memory = cmp.Or(o.Arch, runtime.GOARCH), cmp.Or(o.CPUs, 1), cmp.Or(o.Memory, 6<<30)
	switch {
	case o.Arch != "amd64" && o.Arch != "arm64":
		return fault.New(fault.Invalid, "unknown architecture %q: use amd64 or arm64", o.Arch)
	case o.CPUs < 1 || o.CPUs > 64:
		return fault.New(fault.Invalid, "a lab has 1 to 64 CPUs, not %d", o.CPUs)
	case o.SlowClock < 0 || o.SlowClock > 16:
		return fault.New(fault.Invalid, "a lab's clock can be slowed 1 to 16 times, not %d", o.SlowClock)
	case o.Memory < 512<<20:
		return fault.New(fault.Invalid, "a lab needs at least 512M of memory")
	case strings.Trim(o.Kernel, "abcdefghijklmnopqrstuvwxyz0123456789+-.") != "" || strings.HasPrefix(o.Kernel, "-"):
		return fault.New(fault.Invalid, "%q is not the name of a package, such as linux-image-amd64", o.Kernel)
	case len(o.Shares) > maxShares:
		return fault.New(fault.Invalid, "a lab has at most %d shared folders", maxShares)
	}
	o.Shares = slices.Clone(o.Shares)
	for i, share := range o.Shares {
		resolved, err := filepath.Abs(share)
		if err == nil {
			resolved, err = filepath.EvalSymlinks(resolved + "/")
		}
		if err != nil {
			return fault.New(fault.Invalid, "cannot share the folder %q: %w", share, err)
		}
		if resolved == "/" {
			return fault.New(fault.Invalid, "cannot share /: name the folders that the command must change")
		}
		o.Shares[i] = resolved
	}
	slices.Sort(o.Shares) // a folder is mounted before those inside it
	return nil
}

// Run runs a command in a new lab and returns its exit status: 128+N if signal N ended it, and 126 or 127 if it could
// not be started. An error is always the lab's own, never the command's.
func Run(ctx context.Context, o Options, c Command) (int, error) {
	if err := o.check(); err != nil {
		return 0, err
	}
	if len(c.Args) == 0 {
		return 0, fault.New(fault.Invalid, "no command to run")
	}
	for reruns := 0; ; reruns++ {
		r := &run{Options: o, Command: c, started: make(chan struct{})}
		status, err := r.run(ctx)
		// Once the command has started, it may have used its input and changed shared folders.
		if !errors.Is(err, errStaleCode) || r.hasStarted() || reruns == 2 {
			return status, err
		}
	}
}

// run is one boot of a lab.
type run struct {
	Options
	Command
	listeners map[int]net.Listener // by forward
	started   chan struct{}        // closed when the command has started
}

func (r *run) hasStarted() bool {
	select {
	case <-r.started:
		return true
	default:
		return false
	}
}

// interrupted is the cause of a lab's end when a signal came before the command had started.
type interrupted struct{ syscall.Signal }

func (i interrupted) Error() string { return i.String() }

func (r *run) run(ctx context.Context) (int, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	go func() {
		select {
		case signal := <-r.Signals:
			cancel(interrupted{signal.(syscall.Signal)})
		case <-r.started:
		case <-ctx.Done():
		}
	}()
	status, err := r.boot(ctx)
	if signal, ok := errors.AsType[interrupted](context.Cause(ctx)); ok {
		return 128 + int(signal.Signal), nil
	}
	return status, err
}

func (r *run) boot(ctx context.Context) (int, error) {
	r.listeners = map[int]net.Listener{}
	for i, forward := range r.Forwards {
		if forward.Inward {
			l, err := forward.listen(ctx)
			if err != nil {
				return 0, fault.New(fault.Unavailable, "cannot forward into the lab: %w", err)
			}
			defer l.Close()
			r.listeners[i] = l
		}
	}
	e, err := r.startEmulator(ctx)
	if err != nil {
		return 0, err
	}
	defer e.stop()
	defer context.AfterFunc(ctx, e.stop)()
	watchdog := time.AfterFunc(bootTimeout, func() {
		if !r.hasStarted() {
			fmt.Fprintf(e.console, "\nthe lab was not up after %v\n", bootTimeout)
			e.stop()
		}
	})
	defer watchdog.Stop()

	last, err := r.converse(e.link)
	e.stop()
	switch {
	case ctx.Err() != nil:
		return 0, ctx.Err()
	case err != nil:
		return 0, diagnose(e.console.String(), cmp.Or(e.err, err))
	case last.Failure != "":
		return 0, fault.New(fault.Unavailable, "the lab could not be set up: %s\n%s", last.Failure, e.console)
	}
	return last.Status, nil
}

var panicLine = regexp.MustCompile(`Kernel panic(?: - not syncing)?(.*)`)

func diagnose(console string, cause error) error {
	switch {
	case strings.Contains(console, "Oops: int3") || strings.Contains(console, "] int3: "):
		cause = errStaleCode
	case panicLine.MatchString(console):
		cause = fmt.Errorf("the lab's own kernel panicked%s", panicLine.FindStringSubmatch(console)[1])
	default:
		cause = fmt.Errorf("the lab's QEMU stopped (%w)", cause)
	}
	return fault.New(fault.Unavailable, "%w\nThis is not a result of the command. The end of the lab's console:\n%s",
		cause, console)
}

// converse hands the job to the inner half, and returns its last event once all output has been written.
func (r *run) converse(link net.Conn) (event, error) {
	if _, err := io.ReadFull(link, make([]byte, 1)); err != nil { // see openPort
		return event{}, err
	}
	session, err := yamux.Client(link, linkConfig())
	if err != nil {
		return event{}, err
	}
	var output sync.WaitGroup
	defer output.Wait()
	defer session.Close()
	s, err := firstStreams(session.OpenStream)
	if err != nil {
		return event{}, err
	}
	j, err := r.job()
	if err != nil {
		return event{}, err
	}
	control := gob.NewEncoder(s.control)
	if err := control.Encode(j); err != nil {
		return event{}, err
	}
	tunnel := newTunnel(session, r.Forwards, false, os.Geteuid())
	for to, from := range map[*io.Writer]io.Reader{&r.Stdout: s.stdout, &r.Stderr: s.stderr} {
		output.Go(func() {
			if _, err := io.Copy(*to, from); err != nil {
				_, _ = io.Copy(io.Discard, from) // the command must not block on output that nobody takes
			}
		})
	}

	for events := gob.NewDecoder(s.control); ; {
		var e event
		switch err := events.Decode(&e); {
		case err != nil:
			return e, err
		case e.Started:
			close(r.started)
			go r.passInput(s.stdin)
			go r.passSignals(control, session.CloseChan())
		case e.Ready:
			for i, l := range r.listeners {
				go tunnel.serve(l, i)
			}
			if r.ready != nil {
				r.ready()
			}
		default:
			output.Wait()
			tunnel.drain()
			return e, nil
		}
	}
}

func (r *run) job() (job, error) {
	dir, err := os.Getwd()
	if err != nil {
		return job{}, err
	}
	user := syscall.Credential{Uid: uint32(os.Getuid()), Gid: uint32(os.Getgid())}
	groups, err := os.Getgroups()
	for _, group := range groups {
		user.Groups = append(user.Groups, uint32(group))
	}
	return job{
		Args: r.Args, Env: r.Env, Dir: cmp.Or(r.dir, dir), User: user, Now: time.Now(), Await: r.await,
		Shares: r.Shares, Disk: r.disk != nil, Network: r.Network, Forwards: r.Forwards,
		Foreign: r.Arch != runtime.GOARCH,
	}, err
}

func (r *run) passInput(stdin io.WriteCloser) {
	if r.Stdin != nil {
		_, _ = io.Copy(stdin, r.Stdin) // the command sees a failure as the end of its input
	}
	stdin.Close()
}

func (r *run) passSignals(control *gob.Encoder, ended <-chan struct{}) {
	for {
		select {
		case signal := <-r.Signals:
			_ = control.Encode(signal.(syscall.Signal)) // fails only when the lab has ended
		case <-ended:
			return
		}
	}
}
