// Package doctor finds out whether sandboxes can run here, and says what to do if they cannot. It changes nothing on
// the host, and only SelfTest starts a daemon. It holds no locks.
package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/cow"
	"github.com/kosa8-vmm/kosa8/guest/bundle"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/remedy"
	"github.com/kosa8-vmm/kosa8/internal/base/units"
	"github.com/kosa8-vmm/kosa8/internal/base/version"
	"github.com/kosa8-vmm/kosa8/internal/setup/distrokernel"
	"github.com/kosa8-vmm/kosa8/vmm"
)

const (
	// checkTimeout bounds the wait for a hypervisor or a daemon that hangs.
	checkTimeout = 1500 * time.Millisecond

	lowDiskSpace = 4 << 30
	noDiskSpace  = 64 << 20
)

// Status is a check's verdict.
type Status string

// The verdicts.
const (
	OK      Status = "ok"
	Warning Status = "warning" // sandboxes run, but less well
	Failed  Status = "failed"
)

// Check is one finding.
type Check struct {
	Name   string `json:"name"`
	Status Status `json:"status"`
	Detail string `json:"detail"` // with the remedy, unless the status is OK
	// Err is why the check failed.
	Err error `json:"-"`
	// DurationMS is set by SelfTest.
	DurationMS float64 `json:"duration_ms,omitempty"`
}

func passed(name, format string, args ...any) Check {
	return Check{Name: name, Status: OK, Detail: fmt.Sprintf(format, args...)}
}

func warning(name, format string, args ...any) Check {
	return Check{Name: name, Status: Warning, Detail: fmt.Sprintf(format, args...)}
}

func failed(name string, err error) Check {
	return Check{Name: name, Status: Failed, Detail: err.Error(), Err: err}
}

// Examine checks this machine, its state folder home, and the daemon that c reaches. If that daemon is remote, this
// machine does not matter, and is left out.
func Examine(ctx context.Context, c *client.Client, home string, remote bool) []Check {
	var daemon daemonState
	var asking sync.WaitGroup
	asking.Go(func() { daemon = askDaemon(ctx, c) })
	if remote {
		asking.Wait()
		return []Check{daemon.check(true)}
	}
	hypervisor := withTimeout(vmm.Check, checkTimeout)
	guest := checkBundle(home)
	asking.Wait()

	checks := []Check{checkHypervisor(hypervisor, daemon), guest}
	if !daemon.inLab() { // a lab has a kernel of its own
		checks = append(checks, checkMemory())
		if runtime.GOOS == "linux" {
			checks = append(checks, checkKernelSettings(os.DirFS("/"))...)
		}
		if hypervisor == nil && runtime.GOOS+"/"+runtime.GOARCH == "linux/amd64" {
			checks = append(checks, checkCreation())
		}
	}
	checks = append(checks, checkNetwork(), checkHome(home), daemon.check(hypervisor == nil || daemon.inLab()))
	if daemon.Running && runtime.GOOS == "linux" {
		checks = append(checks, daemon.checkConfinement())
	}
	return checks
}

func withTimeout(check func() error, limit time.Duration) error {
	answer := make(chan error, 1)
	go func() { answer <- check() }()
	select {
	case err := <-answer:
		return err
	case <-time.After(limit):
		return fault.New(fault.Unavailable, "the hypervisor did not answer within %s: "+
			"stop any other, and look in the kernel's log. %s", limit, remedy.TryLab())
	}
}

func checkHypervisor(err error, daemon daemonState) Check {
	const name = "hypervisor"
	switch {
	case err == nil && runtime.GOOS == "darwin":
		return passed(name, "Hypervisor.framework can run Linux")
	case err == nil:
		return passed(name, "/dev/kvm can run Linux")
	case daemon.inLab():
		return warning(name, "this machine's own cannot run Linux, so sandboxes run in the lab, many times slower; "+
			"for the reason, %s and then `kosa8 doctor`", remedy.Lab("down"))
	}
	return failed(name, err)
}

func checkBundle(home string) Check {
	const name = "bundle"
	found, err := bundle.Find(home)
	if err == nil {
		err = cmp.Or(found.Verify(), distrokernel.CheckBootsOn(runtime.GOOS, found.KernelRelease))
	}
	if err != nil {
		return failed(name, err)
	}
	return passed(name, "Linux %s, in %s", found.KernelRelease, found.Dir)
}

func checkMemory() Check {
	const name = "memory"
	switch strategy, notice, err := cow.DefaultStrategy(); {
	case err != nil:
		return failed(name, err)
	case notice != "":
		return warning(name, "%s", notice)
	default:
		return passed(name, "forks use the %q strategy", strategy)
	}
}

// checkHome looks at the nearest folder that exists, since the home may not have been made yet.
func checkHome(home string) Check {
	const name = "disk"
	dir := home
	info, err := os.Stat(dir)
	for errors.Is(err, fs.ErrNotExist) && dir != filepath.Dir(dir) {
		dir = filepath.Dir(dir)
		info, err = os.Stat(dir)
	}
	if err == nil && !info.IsDir() {
		err = unix.ENOTDIR
	}
	var space unix.Statfs_t
	if err == nil {
		err = errors.Join(unix.Access(dir, unix.W_OK|unix.X_OK), unix.Statfs(dir, &space))
	}
	if err != nil {
		return failed(name, fault.New(fault.Unavailable,
			"cannot keep state in %s: %w; set KOSA8_HOME to a folder of your own", home, err))
	}
	return judgeSpace(name, home, int64(space.Bavail*uint64(space.Bsize)))
}

func judgeSpace(name, home string, free int64) Check {
	const advice = "free some, run `kosa8 prune`, or set KOSA8_HOME to a folder on another disk"
	switch {
	case free < noDiskSpace:
		return failed(name, fault.New(fault.Exhausted, "only %s is free for %s: %s",
			units.FormatSize(free), home, advice))
	case free < lowDiskSpace:
		return warning(name, "only %s is free for %s: %s", units.FormatSize(free), home, advice)
	}
	return passed(name, "%s is free for %s", units.FormatSize(free), home)
}

type daemonState struct {
	client.Status
	err, hypervisor error
}

func askDaemon(ctx context.Context, c *client.Client) (d daemonState) {
	ctx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	if d.Status, d.err = c.Status(ctx); d.Running {
		d.hypervisor = c.Check(ctx)
	}
	return d
}

func (d daemonState) inLab() bool { return d.Running && d.Lab }

// check reports on the daemon's own hypervisor only if ours has not been blamed already.
func (d daemonState) check(withHypervisor bool) Check {
	const name = "daemon"
	where := "running"
	if d.Lab {
		where = "a lab serves the socket"
	}
	switch {
	case d.err != nil:
		return failed(name, fmt.Errorf("it does not answer: %w", d.err))
	case !d.Running:
		return passed(name, "not running; the first command that needs it starts it")
	case d.hypervisor != nil && withHypervisor:
		return failed(name, fmt.Errorf("%s, but it cannot run sandboxes: %w. Once that is fixed, restart it",
			where, d.hypervisor))
	case d.Version != version.String():
		return warning(name, "%s, with version %s, and this kosa8 is %s: restart it",
			where, d.Version, version.String())
	}
	return passed(name, "%s: pid %d, version %s", where, d.PID, d.Version)
}

func (d daemonState) checkConfinement() Check {
	const name, advice = "confinement", "unset KOSA8_CONFINE, use Linux 5.19 or later with landlock in lsm=, " +
		"and restart the daemon"
	switch {
	case d.Landlock > 0 && d.Seccomp:
		return passed(name, "Landlock %d keeps the daemon to its home, and seccomp to the calls it needs", d.Landlock)
	case d.Seccomp:
		return warning(name, "seccomp only, so the daemon can read all your files: %s", advice)
	case d.Landlock > 0:
		return warning(name, "Landlock %d only, as the kernel has no seccomp", d.Landlock)
	}
	return warning(name, "none, so the daemon can do all that you can: %s", advice)
}
