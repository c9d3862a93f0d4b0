package agent

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/signal"
	"strconv"
	"strings"

	"github.com/u-root/u-root/pkg/libinit"
	"golang.org/x/sys/unix"

	"github.com/kosa8-vmm/kosa8/internal/guest/agentproto"
)

// initName is argv[0] of a container's PID 1, which is the agent's own program.
const initName = "kosa8-init"

// What programs look for under Docker.
const (
	dockerDir       = "/var/lib/docker"
	containerMarker = "/.dockerenv"
	mountTable      = "/etc/mtab"
)

// runInit builds a container's file system in its new namespaces, closes stderr to say that it is done, and then
// becomes the main process or only exists. Its arguments are the image's folder, the container's, and any alias of the
// workspace.
func runInit(args []string) error {
	if len(args) != 3 {
		return errNotAGuest
	}
	// With SIGCHLD ignored the kernel reaps orphans itself, so this process never has to wake.
	signal.Ignore()
	err := errors.Join(writeValue("/proc/self/oom_score_adj", "-1000"), buildRoot(args[0], args[1], args[2]))
	if err != nil {
		return err
	}
	// With the number kept taken, no descriptor that arrives gets it.
	if err := unix.Dup3(0, 2, 0); err != nil {
		return err
	}
	awaitOrder()
	for {
		_ = unix.Pause()
	}
}

// bindMount is something of the guest's that appears in a container.
type bindMount struct {
	source, target string
	folder         bool
	readOnly       bool
	tree           int
}

func buildRoot(image, dir, workspaceAlias string) error {
	mounts := []bindMount{
		{source: workspaceDir, target: agentproto.Workspace, folder: true},
		{source: identityDir, target: identityDir, folder: true, readOnly: true},
		{source: workloadsCgroup, target: cgroupRoot, folder: true},
	}
	if workspaceAlias != "" {
		mounts = append(mounts, bindMount{source: workspaceDir, target: workspaceAlias, folder: true})
	}
	for _, name := range etcFiles {
		mounts = append(mounts, bindMount{source: etcDir + "/" + name, target: "/etc/" + name})
	}
	// Mounts are cloned before the root changes and attached after, so the image's links resolve inside the image.
	for i := range mounts {
		if err := mounts[i].clone(); err != nil {
			return fmt.Errorf("sharing %s: %w", mounts[i].source, err)
		}
	}
	// Docker cannot put overlays on an overlay, so it gets a folder of the disk itself.
	docker := bindMount{source: dir + "/docker", target: dockerDir, folder: true}
	dockerErr := errors.Join(os.MkdirAll(docker.source, 0o710), docker.clone())
	if err := enterOverlay(image, dir); err != nil {
		return err
	}
	unix.Umask(0)
	if err := create(systemFiles()...); err != nil {
		return err
	}
	for _, s := range mounts {
		if err := s.attach(); err != nil {
			return fmt.Errorf("mounting %s: %w", s.target, err)
		}
	}
	// A container starts without these if its disk is full, or its image has something else there.
	_ = os.Symlink("/proc/mounts", mountTable)
	_ = unix.Mknod(containerMarker, unix.S_IFREG|0o755, 0)
	if hidden, _ := os.ReadDir(dockerDir); dockerErr == nil && len(hidden) == 0 && mayRunDocker(dir) {
		_ = docker.attach()
	}
	return nil
}

// mayRunDocker includes the main container whatever its image, since a user installs things there.
func mayRunDocker(dir string) bool {
	_, err := findProgram("dockerd", strings.TrimPrefix(defaultPath, "PATH="), "/")
	return err == nil || dir == containerDir(agentproto.MainContainer)
}

func enterOverlay(image, dir string) error {
	const root = "/container"
	// Without redirects and metadata-only copies, a file's path in the upper folder is its path in the container.
	options := "lowerdir=" + image + ",upperdir=" + dir + "/upper,workdir=" + dir + "/work," +
		"index=off,redirect_dir=off,metacopy=off"
	if err := create(directory(root), fileSystem("overlay", root, unix.MS_NOATIME, options)); err != nil {
		return err
	}
	// An initramfs cannot be pivoted away from. Covering it also gives the overlay to whoever joins this namespace.
	if err := os.Chdir(root); err != nil {
		return err
	}
	if err := create(libinit.Mount{Source: ".", Target: "/", Flags: unix.MS_MOVE}); err != nil {
		return err
	}
	return os.NewSyscallError("chroot", unix.Chroot("."))
}

func systemFiles() []libinit.Creator {
	device := func(name string, major, minor uint32) libinit.Dev {
		return libinit.Dev{Name: "/dev/" + name, Mode: unix.S_IFCHR | 0o666, Dev: int(unix.Mkdev(major, minor))}
	}
	files := []libinit.Creator{
		directory("/proc"), fileSystem("proc", "/proc", restrictedMount, ""),
		directory("/sys"), fileSystem("sysfs", "/sys", restrictedMount, ""),
		directory("/dev"), fileSystem("tmpfs", "/dev", unix.MS_NOSUID, "mode=755,size=64m"),
		directory("/dev/pts"),
		fileSystem("devpts", "/dev/pts", unix.MS_NOSUID|unix.MS_NOEXEC, "ptmxmode=666,mode=620,gid=5"),
		directory("/dev/shm"),
		libinit.Mount{Source: "shm", Target: "/dev/shm", FSType: "tmpfs", Flags: unix.MS_NOSUID | unix.MS_NODEV},
		directory("/dev/mqueue"), fileSystem("mqueue", "/dev/mqueue", restrictedMount, ""),
		device("null", 1, 3), device("zero", 1, 5), device("full", 1, 7),
		device("random", 1, 8), device("urandom", 1, 9), device("tty", 5, 0),
		directory("/dev/net"), device("net/tun", 10, 200), device("fuse", 10, 229),
		libinit.Dev{Name: "/dev/kmsg", Mode: unix.S_IFCHR | 0o644, Dev: int(unix.Mkdev(1, 11))},
		libinit.Dev{Name: "/dev/loop-control", Mode: unix.S_IFCHR | 0o660, Dev: int(unix.Mkdev(10, 237))},
		libinit.Symlink{NewPath: "/dev/core", Target: "/proc/kcore"},
		libinit.Symlink{NewPath: "/dev/ptmx", Target: "pts/ptmx"},
		libinit.Symlink{NewPath: "/dev/fd", Target: "/proc/self/fd"},
		libinit.Symlink{NewPath: "/dev/stdin", Target: "/proc/self/fd/0"},
		libinit.Symlink{NewPath: "/dev/stdout", Target: "/proc/self/fd/1"},
		libinit.Symlink{NewPath: "/dev/stderr", Target: "/proc/self/fd/2"},
		directory("/etc"),
	}
	for i := range 8 {
		loop := libinit.Dev{Name: "/dev/loop" + strconv.Itoa(i), Mode: unix.S_IFBLK | 0o660}
		loop.Dev = int(unix.Mkdev(7, uint32(i)))
		files = append(files, loop)
	}
	return files
}

func (s *bindMount) clone() (err error) {
	s.tree, err = unix.OpenTree(unix.AT_FDCWD, s.source, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	if err != nil || !s.readOnly {
		return err
	}
	return unix.MountSetattr(s.tree, "", unix.AT_EMPTY_PATH, &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY})
}

func (s bindMount) attach() error {
	defer unix.Close(s.tree)
	if err := s.makeTarget(); err != nil {
		return err
	}
	return unix.MoveMount(s.tree, "", unix.AT_FDCWD, s.target, unix.MOVE_MOUNT_F_EMPTY_PATH|unix.MOVE_MOUNT_T_SYMLINKS)
}

func (s bindMount) makeTarget() error {
	if s.folder {
		return os.MkdirAll(s.target, 0o755)
	}
	info, err := os.Lstat(s.target)
	if err == nil && info.Mode().IsRegular() {
		return nil
	}
	// Images often have a dangling link here.
	if err := os.Remove(s.target); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return os.WriteFile(s.target, nil, 0o644)
}
