package lab

import (
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"runtime"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/termtext"
)

// emulator is a running QEMU.
type emulator struct {
	process *os.Process
	link    net.Conn
	console *console
	done    chan struct{} // closed once QEMU has ended and the console is complete
	err     error         // how it ended; set before done is closed
}

// initramfsAddress lies past the x86-64 kernel, and within the smallest lab.
const initramfsAddress = "0x8000000"

func shareTag(i int) string { return "share" + strconv.Itoa(i) }

func (o *Options) qemuArgs(kernel string, initrdSize int) []string {
	// An oops ends QEMU at once. The rest leaves out work that only slows an emulated machine.
	cmdline := initMarker + "=1 quiet oops=panic panic=-1 mitigations=off nokaslr init_on_alloc=0 nowatchdog" +
		" audit=0 cryptomgr.notests rodata=off swiotlb=noforce thash_entries=4096 initcall_blacklist=jent_mod_init" +
		" transparent_hugepage=always kvm.halt_poll_ns=0 rcupdate.rcu_expedited=1 rcupdate.rcu_cpu_stall_suppress=1"
	var args []string
	if o.Arch == "amd64" {
		// Five-level paging lengthens every nested walk, and "fast" string moves are emulated a byte at a time.
		args = []string{"-cpu", "max,la57=off,erms=off,fsrm=off,fsrs=off,fzrm=off,fsrc=off"}
		// A PC's kernel checks its APIC timer against the PIT, which cannot be slowed, and falls back on the PIT.
		// Every timer would then fire early, many times over. This board has no PIT.
		args = append(args, "-M", "microvm,acpi=on,pcie=on,pit=off,pic=off,rtc=on,ioapic2=off,auto-kernel-cmdline=off")
		// On this board, -initrd would overwrite the ACPI tables.
		args = append(args, "-device", "loader,file=/proc/self/fd/4,force-raw=on,addr="+initramfsAddress)
		// Linux reserves an initramfs before it parses initrdmem, so it would count these pages as free, and free them
		// again after unpacking. With memmap they are not its own, and it unpacks a copy.
		cmdline += fmt.Sprintf(" initrdmem=%s,%d memmap=%dM$%[1]s", initramfsAddress, initrdSize, initrdSize>>20+1)
		cmdline += " console=ttyS0 reboot=t no_timer_check tsc=reliable " + clockArgs(max(o.SlowClock, 1))
	} else {
		args = []string{"-M", "virt,virtualization=on,gic-version=3", "-cpu", "cortex-a72"}
		args = append(args, "-initrd", "/proc/self/fd/4")
		cmdline += " console=ttyAMA0"
	}
	args = append(args, "-accel", "tcg", "-smp", strconv.Itoa(o.CPUs), "-m", fmt.Sprintf("%dM", o.Memory>>20),
		"-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-serial", "stdio",
		"-kernel", kernel, "-append", cmdline+" "+o.KernelArgs, "-chardev", "socket,id=link,fd=3",
		"-device", "virtio-serial-pci,max_ports=2", "-device", "virtserialport,chardev=link,nr=1")

	escape := strings.NewReplacer(",", ",,").Replace
	export := func(tag, path, options string) {
		args = append(args, "-fsdev",
			fmt.Sprintf("local,id=%s,path=%s,security_model=none,multidevs=remap%s", tag, escape(path), options),
			"-device", fmt.Sprintf("virtio-9p-pci,fsdev=%s,mount_tag=%[1]s", tag))
	}
	export("root", "/", ",readonly=on")
	for i, share := range o.Shares {
		export(shareTag(i), share, "")
	}
	if o.disk != nil {
		args = append(args,
			"-drive", "if=none,id=disk,format=raw,discard=unmap,file.locking=off,file.filename=/proc/self/fd/5",
			"-device", "virtio-blk-pci,drive=disk")
	}
	if o.Network {
		args = append(args, "-netdev", "user,id=net,ipv6=off", "-device", "virtio-net-pci,netdev=net,romfile=")
	}
	return args
}

func (o *Options) startEmulator(ctx context.Context) (*emulator, error) {
	name := map[string]string{"amd64": "qemu-system-x86_64", "arm64": "qemu-system-aarch64"}[o.Arch]
	if _, err := exec.LookPath(name); err != nil {
		return nil, fault.New(fault.Unavailable, "%s is not installed: install QEMU 10, as scripts/deps does", name)
	}
	programs, err := o.programs(ctx)
	if err != nil {
		return nil, err
	}
	kernel, modules, err := o.bootFiles(ctx)
	if err != nil {
		return nil, err
	}
	fd, err := unix.MemfdCreate("initramfs", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("memfd_create", err)
	}
	archive := os.NewFile(uintptr(fd), "initramfs")
	defer archive.Close()
	size, err := archive.Write(append(modules, programs...))
	if err != nil {
		return nil, err
	}
	link, farEnd, err := socketPair()
	if err != nil {
		return nil, err
	}
	defer farEnd.Close()

	e := &emulator{link: link, console: newConsole(o.Console), done: make(chan struct{})}
	cmd := exec.Command(name, o.qemuArgs(kernel, size)...)
	cmd.Stdout, cmd.Stderr = e.console, e.console
	cmd.ExtraFiles = []*os.File{farEnd, archive, o.disk} // descriptors 3, 4 and 5
	// A group of its own keeps the terminal's signals, which are meant for the command, from QEMU.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	started := make(chan error)
	go func() {
		// Pdeathsig fires when the starting thread ends, so that thread must outlive QEMU.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		err := cmd.Start()
		started <- err
		if err == nil {
			e.err = cmd.Wait()
			close(e.done)
		}
	}()
	if err := <-started; err != nil {
		link.Close()
		return nil, err
	}
	e.process = cmd.Process
	return e, nil
}

// stop returns once QEMU is gone.
func (e *emulator) stop() {
	_ = e.process.Kill() // it may have ended by itself
	<-e.done
	e.link.Close()
}

func socketPair() (net.Conn, *os.File, error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, nil, os.NewSyscallError("socketpair", err)
	}
	near, far := os.NewFile(uintptr(fds[0]), "link"), os.NewFile(uintptr(fds[1]), "link")
	defer near.Close()
	conn, err := net.FileConn(near)
	if err != nil {
		far.Close()
		return nil, nil, err
	}
	return conn, far, nil
}

// console keeps the end of what the lab's kernel and QEMU print.
type console struct {
	tail *termtext.Tail
	copy io.Writer // may be nil
}

func newConsole(copy io.Writer) *console { return &console{termtext.NewTail(16 << 10), copy} }

func (c *console) Write(p []byte) (int, error) {
	if c.copy != nil {
		_, _ = c.copy.Write(p) // a full log must not stop the lab
	}
	return c.tail.Write(p)
}

func (c *console) String() string {
	return strings.TrimSpace(strings.ReplaceAll(c.tail.String(), "\r", ""))
}
