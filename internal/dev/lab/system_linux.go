package lab

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"os/exec"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

type mount struct{ source, target, kind, options string }

const ninePOptions = "trans=virtio,version=9p2000.L,msize=512000,access=client,"

var (
	devMount     = mount{"dev", "/dev", "devtmpfs", ""}
	systemMounts = []mount{
		devMount,
		{"pts", "/dev/pts", "devpts", "ptmxmode=666"},
		{"shm", "/dev/shm", "tmpfs", "size=90%"},
		{"proc", "/proc", "proc", ""},
		{"sys", "/sys", "sysfs", ""},
		{"cgroup", "/sys/fs/cgroup", "cgroup2", ""},
		{"scratch", scratchDir, "tmpfs", "size=90%"},
	}
	deviceLinks = map[string]string{
		"/dev/fd": "/proc/self/fd", "/dev/stdin": "fd/0", "/dev/stdout": "fd/1", "/dev/stderr": "fd/2",
	}
)

func mountAll(mounts ...mount) error {
	for _, m := range mounts {
		if err := os.MkdirAll(m.target, 0o755); err != nil {
			return err
		}
		if err := unix.Mount(m.source, m.target, m.kind, unix.MS_NOATIME, m.options); err != nil {
			return fmt.Errorf("mount %s at %s: %w", m.kind, m.target, err)
		}
	}
	return nil
}

// setUp makes the lab look like the machine outside.
func (in *inner) setUp(t *tunnel) error {
	now := unix.NsecToTimespec(in.Now.UnixNano())
	if err := unix.ClockSettime(unix.CLOCK_REALTIME, &now); err != nil {
		return os.NewSyscallError("clock_settime", err)
	}
	for _, step := range []func() error{in.enterRoot, in.mountFolders, in.installTools, in.connect, tune} {
		if err := step(); err != nil {
			return err
		}
	}
	for i, forward := range in.Forwards {
		if !forward.Inward {
			l, err := forward.listen(context.Background())
			if err != nil {
				return err
			}
			go t.serve(l, i)
		}
	}
	return os.Chdir(in.Dir)
}

func (in *inner) enterRoot() error {
	// The outer root is taken not to change, so all of it is cached.
	outer := mount{"root", "/outer", "9p", ninePOptions + "cache=loose"}
	if err := mountAll(outer, mount{"changes", "/changes", "tmpfs", "size=90%"}); err != nil {
		return err
	}
	if err := errors.Join(os.Mkdir("/changes/upper", 0o755), os.Mkdir("/changes/work", 0o755)); err != nil {
		return err
	}
	const layers = "lowerdir=/outer,upperdir=/changes/upper,workdir=/changes/work"
	if err := mountAll(mount{"root", "/new", "overlay", layers}); err != nil {
		return err
	}
	if in.Foreign {
		program, err := os.ReadFile("/busybox")
		if err == nil {
			const dir = "/new" + toolsDir
			err = errors.Join(os.MkdirAll(dir, 0o755), os.WriteFile(dir+"/busybox", program, 0o755))
		}
		if err != nil {
			return err
		}
	}
	// A plain chroot would forbid user namespaces.
	if err := os.Chdir("/new"); err != nil {
		return err
	}
	if err := unix.Mount(".", "/", "", unix.MS_MOVE, ""); err != nil {
		return fmt.Errorf("move the root: %w", err)
	}
	return os.NewSyscallError("chroot", unix.Chroot("."))
}

func (in *inner) mountFolders() error {
	if err := mountAll(systemMounts...); err != nil {
		return err
	}
	for name, target := range deviceLinks {
		if err := os.Symlink(target, name); err != nil {
			return err
		}
	}
	for i, share := range in.Shares {
		// Only mapped files are cached, so each side sees the other's writes.
		if err := mountAll(mount{shareTag(i), share, "9p", ninePOptions + "cache=mmap"}); err != nil {
			return err
		}
	}
	if !in.Disk {
		return nil
	}
	if err := mountAll(mount{"/dev/vda", diskDir, "ext4", "discard"}); err != nil {
		return err
	}
	return errors.Join(os.Chown(diskDir, int(in.User.Uid), int(in.User.Gid)), os.Chmod(diskDir, 0o700))
}

// installTools puts BusyBox in place of outer programs that this architecture cannot run.
func (in *inner) installTools() error {
	if !in.Foreign {
		return nil
	}
	if out, err := exec.Command(toolsDir+"/busybox", "--install", "-s", toolsDir).CombinedOutput(); err != nil {
		return fmt.Errorf("install busybox: %w: %s", err, out)
	}
	for _, dir := range []string{"/bin", "/usr/bin"} {
		if err := unix.Mount(toolsDir, dir, "", unix.MS_BIND, ""); err != nil {
			return fmt.Errorf("mount busybox at %s: %w", dir, err)
		}
	}
	return nil
}

// connect brings up loopback and, if asked, QEMU's user-mode network, whose addresses are fixed.
func (in *inner) connect() error {
	if _, err := linkUp("lo"); err != nil || !in.Network {
		return err
	}
	link, err := linkUp("eth0")
	if err != nil {
		return err
	}
	address := &net.IPNet{IP: net.IPv4(10, 0, 2, 15), Mask: net.CIDRMask(24, 32)}
	if err := netlink.AddrAdd(link, &netlink.Addr{IPNet: address}); err != nil {
		return fmt.Errorf("set the address: %w", err)
	}
	if err := netlink.RouteAdd(&netlink.Route{Gw: net.IPv4(10, 0, 2, 2)}); err != nil {
		return fmt.Errorf("set the route: %w", err)
	}
	// It is often a link to a resolver that does not run here.
	if err := os.Remove("/etc/resolv.conf"); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return os.WriteFile("/etc/resolv.conf", []byte("nameserver 10.0.2.3\n"), 0o644)
}

func linkUp(name string) (netlink.Link, error) {
	link, err := netlink.LinkByName(name)
	if err == nil {
		err = netlink.LinkSetUp(link)
	}
	if err != nil {
		return nil, fmt.Errorf("bring up %s: %w", name, err)
	}
	return link, nil
}

// tune does what a distribution's init would.
func tune() error {
	return errors.Join(os.Chmod("/dev/kvm", 0o666), unix.Sethostname([]byte("localhost")),
		unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 1 << 19, Max: 1 << 19}))
}

// flush makes the command's writes reach the outside, as the lab is about to be cut off.
func (in *inner) flush() error {
	unix.Sync()
	if !in.Disk {
		return nil
	}
	if err := unix.Unmount(diskDir, 0); err != nil {
		return fmt.Errorf("unmount the disk: %w", err)
	}
	return nil
}
