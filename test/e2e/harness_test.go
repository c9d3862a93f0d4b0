//go:build vm

package e2e

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/kosa8-vmm/kosa8/vmm"
)

// checkout is the repository's root.
var checkout, _ = filepath.Abs("../..")

// binary returns the path of a built program.
func binary(name string) string {
	return filepath.Join(cmp.Or(os.Getenv("KOSA8_E2E_BIN"), filepath.Join(checkout, "build", "bin")), name)
}

// A testDaemon is the one daemon that all tests share. The tests run outside any lab, at this machine's own speed.
type testDaemon struct {
	home      string
	lab       bool
	temporary bool
	// The daemon's loopback is not ours in a lab, so these two ports are carried across.
	publishPort int // a guest's port published here can be dialled by a test
	hostPort    int // a test's server here can be dialled by the daemon

	process *exec.Cmd // nil for a daemon that was up already
	ended   chan struct{}
	log     bytes.Buffer
}

var (
	shared      testDaemon
	startShared = sync.OnceValue(shared.start)
)

func TestMain(m *testing.M) {
	status := m.Run()
	if err := shared.stop(status != 0); err != nil {
		fmt.Fprintln(os.Stderr, "e2e:", err)
		status = 1
	}
	os.Exit(status)
}

// theDaemon starts the daemon on first use.
func theDaemon(t testing.TB) *testDaemon {
	t.Helper()
	if err := startShared(); err != nil {
		t.Fatalf("no daemon: %v", err)
	}
	return &shared
}

func daemonHome(t testing.TB) string { return theDaemon(t).home }
func inLab(t testing.TB) bool        { return theDaemon(t).lab }

// environ returns an environment in which kosa8 is on PATH, and reaches the daemon.
func environ(t testing.TB) []string { return theDaemon(t).environ() }

func (d *testDaemon) environ() (env []string) {
	for _, entry := range os.Environ() {
		if !strings.HasPrefix(entry, "KOSA8_HOST=") {
			env = append(env, entry)
		}
	}
	return append(env, "KOSA8_HOME="+d.home, "PATH="+binary("")+string(filepath.ListSeparator)+os.Getenv("PATH"))
}

func (d *testDaemon) start() (err error) {
	if _, err := os.Stat(binary("kosa8")); err != nil {
		return fmt.Errorf("%w; run `make build bundle` first", err)
	}
	if d.publishPort, d.hostPort, err = twoFreePorts(); err != nil {
		return err
	}
	unusable := vmm.Check()
	d.lab = unusable != nil
	// A home that outlasts the run has its template stored, which spares the next run a boot.
	if d.home = os.Getenv("KOSA8_E2E_HOME"); d.home == "" {
		// Not under TMPDIR, which may be too long for a socket's path.
		if d.home, err = os.MkdirTemp("/tmp", "kosa8-e2e-"); err != nil {
			return err
		}
		d.temporary = true
	} else if d.running() {
		return nil
	}
	process := exec.Command(binary("kosa8"), "daemon", "run")
	if d.lab {
		fmt.Fprintf(os.Stderr, "e2e: %v\ne2e: so the daemon runs in the lab\n", unusable)
		process = exec.Command(binary("kosa8-lab"), "up", "--foreground",
			"--publish", strconv.Itoa(d.publishPort), "--host-port", strconv.Itoa(d.hostPort))
	}
	process.Env, process.Stdout, process.Stderr = d.environ(), &d.log, &d.log
	if err := d.supervise(process); err != nil {
		return err
	}
	return d.await()
}

func (d *testDaemon) stop(showLog bool) error {
	if d.process == nil {
		return nil
	}
	var early error
	select {
	case <-d.ended:
		early = errors.New("the daemon ended before the tests did")
	default:
		_ = d.process.Process.Kill() // nothing in its home is worth saving
		<-d.ended
	}
	if showLog || early != nil {
		fmt.Fprintf(os.Stderr, "e2e: the daemon printed:\n%s", &d.log)
	}
	if !d.temporary {
		return early
	}
	return errors.Join(early, os.RemoveAll(d.home))
}

func twoFreePorts() (first, second int, err error) {
	for _, port := range []*int{&first, &second} {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			return 0, 0, err
		}
		defer listener.Close()
		*port = listener.Addr().(*net.TCPAddr).Port
	}
	return first, second, nil
}

// supervise starts the daemon so that it cannot outlive the tests, even if they panic or are killed.
func (d *testDaemon) supervise(process *exec.Cmd) error {
	dieWithParent(process)
	started := make(chan error)
	d.ended = make(chan struct{})
	go func() {
		runtime.LockOSThread() // the death signal follows this thread
		defer close(d.ended)
		err := process.Start()
		if started <- err; err == nil {
			_ = process.Wait() // it is killed in the end
		}
	}()
	err := <-started
	if err == nil {
		d.process = process
	}
	return err
}

func (d *testDaemon) running() bool {
	status := exec.Command(binary("kosa8"), "daemon", "status")
	status.Env = d.environ()
	text, _ := status.Output()
	return bytes.HasPrefix(text, []byte("the daemon is running"))
}

func (d *testDaemon) await() error {
	deadline := time.After(5 * time.Minute)
	for !d.running() {
		select {
		case <-d.ended:
			return fmt.Errorf("it ended at once: %s", &d.log)
		case <-deadline:
			return errors.New("it did not come up")
		case <-time.After(250 * time.Millisecond):
		}
	}
	return nil
}
