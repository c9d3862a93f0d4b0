//go:build vm && linux

package vmm

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/kosa8-vmm/kosa8/cow"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

const (
	readDisk  = "sh dd if=/dev/vda bs=4096 count=1 iflag=direct 2>/dev/null | tr -d '\\0'"
	writeDisk = "sh echo %s | dd of=/dev/vda bs=4096 conv=sync oflag=direct 2>/dev/null"
	troubles  = "sh dmesg | grep -iE 'lockup|stall|unstable|BUG:|WARNING: CPU|unchecked MSR|nobody cared|" +
		"ACPI (BIOS )?Error|I/O error'; true"
)

func TestVMGuestSeesItsCPUsMemoryAndDevices(t *testing.T) {
	m := newGuest(t)
	expect(t, m, "sh nproc", "2")
	expect(t, m, "sh grep -c '.-1[0-9a-f]\\{8\\} : System RAM' /proc/iomem", "1")
	expect(t, m, "sh head -c 4096 /dev/vdb | tr -d '\\0'; echo; cat /sys/block/vdb/ro", baseText+"\n1")
	expect(t, m, "sh head -c 100 /dev/hwrng | wc -c", "100")
	expect(t, m, "sh cat /sys/class/net/eth0/mtu", "65520")
	expect(t, m, troubles, "")
}

func TestVMDiskTakesAMebibyteInOneRequest(t *testing.T) {
	const requests = "sh awk '{print $1, $5}' /sys/block/vda/stat"
	m := newGuest(t)
	// Without huge pages, the buffer lies in as many pieces as it has pages.
	expect(t, m, "sh echo never >/sys/kernel/mm/transparent_hugepage/enabled; seq 200000 | head -c 1048576 >/want", "")
	var reads, writes int
	must(fmt.Sscan(ask(t, m, requests), &reads, &writes))(t)
	expect(
		t,
		m,
		"sh dd if=/want of=/dev/vda bs=1M oflag=direct 2>/dev/null; "+
			"dd if=/dev/vda bs=1M count=1 iflag=direct 2>/dev/null | cmp - /want",
		"",
	)
	expect(t, m, requests, fmt.Sprint(reads+1, writes+1))
}

func TestVMForksShareNoWritesAndOutliveTheirParent(t *testing.T) {
	parent := newGuest(t)
	expect(t, parent, "add 100", "100")
	expect(t, parent, fmt.Sprintf(writeDisk, "before"), "")
	children := fork(t, parent, 3)
	expect(t, parent, "add 50", "150")
	expect(t, parent, fmt.Sprintf(writeDisk, "parent"), "")
	for i, child := range children {
		expect(t, child, readDisk, "before")
		expect(t, child, fmt.Sprint("add ", i), fmt.Sprint(100+i))
		expect(t, child, fmt.Sprintf(writeDisk, fmt.Sprint("child", i)), "")
	}
	expect(t, parent, "add 0", "150")
	expect(t, parent, readDisk, "parent")
	check(t, parent.Close())
	for i, child := range children {
		grandchild := fork(t, child, 1)[0]
		check(t, child.Close())
		expect(t, grandchild, "add 0", fmt.Sprint(100+i))
		expect(t, grandchild, readDisk, fmt.Sprint("child", i))
	}
}

func TestVMTimersFireOnEveryCPUAndTheClockNeitherLeapsNorGoesBack(t *testing.T) {
	const rest = 3 * time.Second
	clock := func(m *Machine) time.Duration { return must(time.ParseDuration(ask(t, m, "clock")))(t) }
	m := newGuest(t)
	for depth := range 4 {
		began, before := time.Now(), clock(m)
		var rested time.Duration
		switch depth {
		case 1: // a paused machine's clock stands still
			check(t, m.Pause())
			time.Sleep(rest)
			check(t, m.Resume())
			rested = rest
		case 2: // and so does a checkpoint's
			checkpoint := must(m.Checkpoint(nil))(t)
			time.Sleep(rest)
			m, rested = start(t, checkpoint), rest
			check(t, checkpoint.Close())
		default:
			m = fork(t, m, 1)[0]
		}
		if passed, ran := clock(m)-before, time.Since(began)-rested; passed <= 0 || passed > ran+rest/10 {
			t.Errorf("step %d: the guest's clock moved %v while it ran for %v", depth, passed, ran)
		}
		expect(t, m, "sh for cpu in 1 2; do taskset $cpu usleep 20000 && echo -n $cpu; done", "12")
	}
	expect(t, m, troubles, "")
}

func TestVMKernelReseedsInAFork(t *testing.T) {
	const reseeds = "$(dmesg | grep -c 'reseeded due to virtual machine fork')"
	parent := newGuest(t)
	expect(t, parent, "sh until [ "+reseeds+" = 1 ]; do usleep 50000; done", "")
	expect(t, fork(t, parent, 1)[0], "sh until [ "+reseeds+" = 2 ]; do usleep 50000; done", "")
	expect(t, parent, "sh echo "+reseeds, "1")
}

func TestVMStreamsAndDiskRequestsSurviveForks(t *testing.T) {
	const writer = "sh (i=0; while [ ! -e /stop ]; do i=$((i+1)); yes $i | head -c 262144 > /want; " +
		"dd if=/want of=/dev/vda bs=64k oflag=direct conv=fsync && dd if=/dev/vda bs=64k count=4 iflag=direct | " +
		"cmp - /want || touch /wrong; " +
		"done; touch /stopped) >/dev/null 2>&1 &"
	const verdict = "sh touch /stop; until [ -e /stopped ]; do usleep 50000; done; ls /wrong 2>/dev/null; true"
	parent := newGuest(t)
	expect(t, parent, writer, "")

	stream, stop := request(t, parent, "echo"), make(chan struct{})
	sent, received := sha256.New(), sha256.New()
	sending := make(chan error, 1)
	go func() {
		defer func() { _ = stream.CloseWrite() }()
		source := rand.NewChaCha8([32]byte{})
		for {
			select {
			case <-stop:
				sending <- nil
				return
			default:
			}
			if _, err := io.CopyN(io.MultiWriter(sent, stream), source, 100_000); err != nil {
				sending <- err
				return
			}
		}
	}()
	receiving := make(chan error, 1)
	go func() {
		_, err := io.Copy(received, stream)
		receiving <- err
	}()
	for range 4 {
		child := fork(t, parent, 1)[0]
		expect(t, child, verdict, "")
		check(t, child.Close())
	}
	close(stop)
	check(t, errors.Join(<-sending, <-receiving))
	if !bytes.Equal(sent.Sum(nil), received.Sum(nil)) {
		t.Error("the parent's stream came back changed")
	}
	expect(t, parent, verdict, "")
	expect(t, parent, troubles, "")
}

func TestVMDialToAClosedPortIsRefused(t *testing.T) {
	conn := must(newGuest(t).Dial(t.Context(), guestPort+1))(t)
	defer conn.Close()
	if _, err := conn.Read(make([]byte, 1)); !errors.Is(err, syscall.ECONNREFUSED) {
		t.Fatalf("got %v", err)
	}
}

func TestVMNetworkCardCarriesFramesBothWays(t *testing.T) {
	m := newGuest(t)
	// The other end is a mirror: it swaps the addresses, so the guest answers its own ping.
	m.SetNetwork(func(frame []byte) {
		if len(frame) >= 34 && frame[12] == 0x08 && frame[13] == 0 {
			m.Deliver(
				bytes.Join([][]byte{frame[6:12], frame[:6], frame[12:26], frame[30:34], frame[26:30], frame[34:]}, nil),
			)
		}
	})
	expect(t, m, "sh ip addr add 10.0.0.1/24 dev eth0 && ip link set eth0 up && arp -s 10.0.0.2 02:00:00:00:00:01 && "+
		"ping -A -c 40 -s 60000 10.0.0.2 | grep -o '[0-9]* packets received'", "40 packets received")
}

func TestVMRestoredMachineGoesOn(t *testing.T) {
	m := newGuest(t)
	expect(t, m, "add 7", "7")
	expect(t, m, fmt.Sprintf(writeDisk, "stored"), "")
	checkpoint := must(m.Checkpoint(nil))(t)
	defer checkpoint.Close()
	check(t, m.Close())
	restored := must(Restore(t.Context(), RestoreConfig{
		State: must(checkpoint.State())(t),
		Disks: []Disk{{Writable: must(checkpoint.Disk(0).Writable.Fork())(t)}, checkpoint.Disk(1)},
		Fill: func(ram cow.RAM) error {
			for _, e := range must(checkpoint.Memory().Extents())(t) {
				from := io.NewSectionReader(checkpoint.Memory(), e.Offset, e.Length)
				must(io.CopyBuffer(io.NewOffsetWriter(ram, e.Offset), from, make([]byte, 2<<20)))(t)
			}
			return nil
		},
	}))(t)
	defer restored.Close()
	m = start(t, restored)
	expect(t, m, "add 1", "8")
	expect(t, m, readDisk, "stored")
	expect(t, m, troubles, "")
}

func TestVMGuestsEndIsExplained(t *testing.T) {
	for command, reason := range map[string]string{
		"echo c > /proc/sysrq-trigger": "the guest kernel panicked: sysrq triggered crash",
		"poweroff -f":                  "powered off",
		"reboot -f":                    "rebooted",
	} {
		m := newGuest(t)
		if _, err := io.ReadAll(request(t, m, "sh "+command)); err == nil {
			t.Errorf("%s: the connection ended without an error", command)
		}
		<-m.Done()
		if err := m.Err(); fault.CodeOf(err) != fault.GuestFailed || !strings.Contains(err.Error(), reason) {
			t.Errorf("%s: got %v", command, err)
		}
		if _, err := m.Fork(1); err == nil {
			t.Errorf("%s: an ended machine forked", command)
		}
	}
}
