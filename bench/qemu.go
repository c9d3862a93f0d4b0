package main

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/kosa8-vmm/kosa8/guest/bundle"
	"github.com/kosa8-vmm/kosa8/internal/setup/initramfs"
	"github.com/kosa8-vmm/kosa8/internal/storage/ext4"
)

const (
	suiteQEMU   = "qemu"
	qemuProgram = "qemu-system-x86_64"
)

// qemu is one QEMU on KVM, with our guest kernel and the workload as init.
type qemu struct {
	process  *exec.Cmd
	keyboard io.Writer
	console  *bufio.Reader
	monitor  net.Conn
	replies  *json.Decoder
}

type qemuSetup struct{ dir, kernel, initramfs string }

func (s qemuSetup) start(ctx context.Context, extra ...string) (_ *qemu, err error) {
	pair, err := syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM, 0)
	if err != nil {
		return nil, err
	}
	syscall.CloseOnExec(pair[0])
	near, far := os.NewFile(uintptr(pair[0]), "monitor"), os.NewFile(uintptr(pair[1]), "monitor")
	defer near.Close()
	defer far.Close()
	q := &qemu{process: exec.CommandContext(ctx, qemuProgram, append([]string{
		"-M", "microvm,acpi=on,pit=off,pic=off,rtc=off", "-accel", "kvm", "-cpu", "host", "-smp", "2", "-m", "2G",
		"-nodefaults", "-no-reboot", "-display", "none", "-serial", "stdio",
		"-global", "virtio-mmio.force-legacy=false", "-kernel", s.kernel, "-initrd", s.initramfs,
		"-chardev", "socket,id=monitor,fd=3", "-mon", "chardev=monitor,mode=control",
		"-append", "console=ttyS0 quiet panic=-1 cryptomgr.notests tsc=nowatchdog reboot=t workload_init=1",
	}, extra...)...)}
	q.process.ExtraFiles, q.process.Stderr = []*os.File{far}, os.Stderr
	keyboard, inErr := q.process.StdinPipe()
	console, outErr := q.process.StdoutPipe()
	q.monitor, err = net.FileConn(near)
	if err = errors.Join(err, inErr, outErr); err == nil {
		err = q.process.Start()
	}
	if err != nil {
		return nil, err
	}
	far.Close() // so that QEMU's end is the monitor's
	q.keyboard, q.console, q.replies = keyboard, bufio.NewReader(console), json.NewDecoder(q.monitor)
	const events = `"arguments": {"capabilities": [{"capability": "events", "state": true}]}`
	err = errors.Join(q.command(`"qmp_capabilities"`), q.command(`"migrate-set-capabilities", `+events))
	if err != nil {
		q.close()
		return nil, err
	}
	return q, nil
}

func (q *qemu) close() {
	q.monitor.Close()
	_ = q.process.Process.Kill() // it may have ended
	_ = q.process.Wait()
}

type qemuMessage struct {
	Return, Error json.RawMessage
	Event         string
	Data          struct{ Status string }
}

func (q *qemu) await(wanted func(qemuMessage) bool) error {
	for {
		var m qemuMessage
		if err := q.replies.Decode(&m); err != nil {
			return fmt.Errorf("QEMU's monitor: %w", err)
		}
		if m.Error != nil || m.Data.Status == "failed" {
			return fmt.Errorf("QEMU failed: %s%s", m.Error, m.Event)
		}
		if wanted(m) {
			return nil
		}
	}
}

func (q *qemu) command(body string) error {
	if _, err := fmt.Fprintf(q.monitor, `{"execute": %s}`, body); err != nil {
		return err
	}
	return q.await(func(m qemuMessage) bool { return m.Return != nil })
}

// awaitMigrated polls, because QEMU reports a migration complete before it leaves the state in
// which it refuses to go on, and no event marks that.
func (q *qemu) awaitMigrated() (err error) {
	for finishing := true; finishing && err == nil; {
		if _, err = io.WriteString(q.monitor, `{"execute": "query-status"}`); err == nil {
			err = q.await(func(m qemuMessage) bool {
				finishing = bytes.Contains(m.Return, []byte("finish-migrate"))
				return m.Return != nil
			})
		}
	}
	return err
}

// took waits for the workload's next report.
func (q *qemu) took() (time.Duration, error) {
	for seen := ""; ; {
		line, err := q.console.ReadString('\n')
		if _, report, found := strings.Cut(line, "took "); found {
			return parseTook(report)
		}
		if seen += line; err != nil {
			return 0, fmt.Errorf("QEMU's guest ended with: %q", seen[max(len(seen)-1000, 0):])
		}
	}
}

func (q *qemu) workload(words ...any) (time.Duration, error) {
	if _, err := fmt.Fprintln(q.keyboard, words...); err != nil {
		return 0, err
	}
	return q.took()
}

func (s qemuSetup) boot(ctx context.Context, use func(*qemu) error, extra ...string) error {
	q, err := s.start(ctx, extra...)
	if err != nil {
		return err
	}
	defer q.close()
	if _, err := q.took(); err != nil {
		return err
	}
	return use(q)
}

// clone migrates a stopped guest, which is QEMU's quickest way, to a QEMU that was started
// beforehand. Its first command starts no process, and it has no disk to copy.
func (s qemuSetup) clone(ctx context.Context, r recorder, parent *qemu) error {
	child, err := s.start(ctx, "-incoming", "defer")
	if err != nil {
		return err
	}
	defer child.close()
	uri := fmt.Sprintf(`"arguments": {"uri": %q}`, "unix:"+filepath.Join(s.dir, "migration"))
	completed := func(m qemuMessage) bool { return m.Data.Status == "completed" }
	var start time.Time
	err = runSteps(
		func() error { return child.command(`"migrate-incoming", ` + uri) },
		func() error {
			return parent.command(`"migrate-set-parameters", "arguments": {"max-bandwidth": 1099511627776}`)
		},
		func() error { start = time.Now(); return parent.command(`"stop"`) },
		func() error { return parent.command(`"migrate", ` + uri) },
		func() error { return parent.await(completed) },
		parent.awaitMigrated,
		func() error {
			defer func() { r.time(measurePause, time.Since(start)) }()
			return parent.command(`"cont"`)
		},
		func() error { return child.await(completed) },
		func() error { return child.command(`"cont"`) },
	)
	if err == nil {
		_, err = child.workload("nothing")
		r.time(measureOutput, time.Since(start))
	}
	if err == nil {
		_, err = child.workload("age", 1) // fails unless the copy has its parent's file
	}
	return err
}

func (o options) wantsQEMU(name string) bool {
	if !onX86 || !o.wants(suiteQEMU, name) {
		return false
	}
	_, err := exec.LookPath(qemuProgram)
	if err != nil {
		fmt.Fprintf(os.Stderr, "bench: %s is not installed, so it is left out\n", qemuProgram)
	}
	return err == nil
}

// withQEMU appends the workload to the bundle's initramfs, where it replaces the agent.
func withQEMU(ctx context.Context, o options, use func(context.Context, qemuSetup) error) error {
	// A guest that hangs must not take the other results with it.
	ctx, cancel := context.WithTimeout(ctx, 3*time.Minute+time.Duration(o.samples)*time.Second)
	defer cancel()
	b, err := bundle.Find("")
	if err != nil {
		return err
	}
	original, readErr := os.ReadFile(b.Initramfs())
	program, err := os.ReadFile(filepath.Join(o.tools, "workload"))
	if err = errors.Join(readErr, err); err != nil {
		return err
	}
	addition, err := initramfs.Build(map[string][]byte{"/init": program}, nil)
	if err != nil {
		return err
	}
	s := qemuSetup{o.dir, b.Kernel(), filepath.Join(o.dir, "initramfs")}
	// QEMU's microvm loads this over the ACPI tables at the very end of RAM, unless it stops early in its last page.
	joined := append(original, addition...)
	if err := os.WriteFile(s.initramfs, append(joined, make([]byte, page-len(joined)%page+4)...), 0o600); err != nil {
		return err
	}
	return use(ctx, s)
}

func runQEMUClones(ctx context.Context, o options, results *Results) error {
	if !o.wantsQEMU(caseDirty) {
		return nil
	}
	return withQEMU(ctx, o, func(ctx context.Context, s qemuSetup) error {
		return s.boot(ctx, func(parent *qemu) error {
			_, err := parent.workload("fill", 1024)
			for n := 0; err == nil && n < max(o.samples/20, 3); n++ {
				err = s.clone(ctx, recorder{results, suiteQEMU, caseDirty}, parent)
			}
			return err
		})
	})
}

// bootWithDevices gives the guest virtio-blk on a raw file, and the user-mode network.
func (s qemuSetup) bootWithDevices(ctx context.Context, use func(*qemu) error) error {
	disk, err := os.Create(filepath.Join(s.dir, "disk"))
	if err != nil {
		return err
	}
	if err := errors.Join(disk.Truncate(1<<30), ext4.Format(disk, 1<<30), disk.Close()); err != nil {
		return err
	}
	return s.boot(ctx, use,
		"-drive", "if=none,id=disk,format=raw,file="+strings.ReplaceAll(disk.Name(), ",", ",,"),
		"-device", "virtio-blk-device,drive=disk",
		"-netdev", "user,id=net,ipv6=off", "-device", "virtio-net-device,netdev=net")
}
