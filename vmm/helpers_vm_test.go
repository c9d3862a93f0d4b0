//go:build vm && linux

package vmm

import (
	"bytes"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"sync"
	"testing"

	"github.com/kosa8-vmm/kosa8/cow"
	"github.com/kosa8-vmm/kosa8/internal/dev/vmtest"
)

func TestMain(m *testing.M) {
	if isTestGuest() {
		fmt.Println("the test guest failed:", runTestGuest())
		os.Exit(1)
	}
	status := m.Run()
	if template.cleanUp != nil {
		template.cleanUp()
	}
	os.Exit(status)
}

// readyWatch is a console that closes seen once the test guest listens.
type readyWatch struct {
	line []byte
	seen chan struct{}
}

func (w *readyWatch) Write(data []byte) (int, error) {
	if os.Getenv("KOSA8_TEST_CONSOLE") != "" {
		os.Stderr.Write(data)
	}
	if w.line = append(w.line, data...); bytes.HasSuffix(w.line, []byte(guestReady+"\r\n")) {
		close(w.seen)
	}
	return len(data), nil
}

func bootTestGuest(t *testing.T, config Config) *Machine {
	t.Helper()
	watch := &readyWatch{seen: make(chan struct{})}
	config.Initramfs = vmtest.Initramfs(t, must(os.Executable())(t), map[string]string{"/busybox": vmtest.Busybox(t)})
	config.Cmdline, config.Console = guestFlag+" cryptomgr.notests "+os.Getenv("KOSA8_TEST_CMDLINE"), watch
	m := must(Boot(t.Context(), config))(t)
	select {
	case <-watch.seen:
	case <-m.Done():
		t.Fatal(m.Err())
	}
	return m
}

const (
	testDiskSize = 64 << 20
	baseText     = "the read-only disk"
)

var template struct {
	sync.Once
	*Checkpoint
	cleanUp func()
}

// newGuest forks the run's one template: 2 vCPUs, RAM above 4 GiB, a disk and a read-only disk.
func newGuest(t *testing.T) *Machine {
	t.Helper()
	template.Do(func() {
		dir := must(os.MkdirTemp("", "vmm"))(t)
		store := must(cow.OpenDiskStore(dir))(t)
		m := bootTestGuest(t, Config{
			Kernel:            vmtest.Bundle(t).Kernel(),
			CPUs:              2,
			Memory:            3<<30 + 256<<20,
			Network:           true,
			FreePageReporting: true,
			Disks: []Disk{
				{Writable: must(store.New(testDiskSize))(t)},
				{ReadOnly: strings.NewReader(baseText), Size: 1 << 20, Protected: true},
			},
		})
		defer m.Close()
		check(t, m.FinishReporting(t.Context()))
		template.Checkpoint = must(m.Checkpoint(nil))(t)
		template.cleanUp = func() {
			template.Close()
			store.Close()
			os.RemoveAll(dir)
		}
	})
	if template.Checkpoint == nil {
		t.Fatal("the template did not boot")
	}
	return start(t, template.Checkpoint)
}

func start(t *testing.T, checkpoint *Checkpoint) *Machine {
	t.Helper()
	m := must(checkpoint.Fork(1))(t)[0]
	t.Cleanup(func() { m.Close() })
	check(t, m.Resume())
	return m
}

func fork(t *testing.T, m *Machine, count int) []*Machine {
	t.Helper()
	children := must(m.Fork(count))(t)
	for _, child := range children {
		t.Cleanup(func() { child.Close() })
	}
	return children
}

type halfCloser interface {
	net.Conn
	CloseWrite() error
}

func request(t *testing.T, m *Machine, line string) halfCloser {
	t.Helper()
	conn := must(m.Dial(t.Context(), guestPort))(t).(halfCloser)
	t.Cleanup(func() { conn.Close() })
	must(io.WriteString(conn, line+"\n"))(t)
	return conn
}

func ask(t *testing.T, m *Machine, line string) string {
	t.Helper()
	conn := request(t, m, line)
	defer conn.Close()
	return strings.TrimSpace(string(must(io.ReadAll(conn))(t)))
}

func expect(t *testing.T, m *Machine, line, want string) {
	t.Helper()
	if got := ask(t, m, line); got != want {
		t.Fatalf("%s: got %q, want %q", line, got, want)
	}
}
