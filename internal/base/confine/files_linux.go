package confine

import (
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"syscall"

	"github.com/landlock-lsm/go-landlock/landlock"
	ll "github.com/landlock-lsm/go-landlock/landlock/syscall"
	"golang.org/x/sys/unix"
)

// marker holds the id of the process that has confined itself.
const marker = "KOSA8_CONFINED"

const (
	read   = ll.AccessFSReadFile | ll.AccessFSReadDir
	update = read | ll.AccessFSWriteFile | ll.AccessFSTruncate
	device = update | ll.AccessFSIoctlDev
	run    = read | ll.AccessFSExecute
	// It may make no link in its home, since the links there say what the next daemon may reach.
	own = update | ll.AccessFSMakeReg | ll.AccessFSMakeDir | ll.AccessFSMakeSock |
		ll.AccessFSRemoveFile | ll.AccessFSRemoveDir | ll.AccessFSRefer
	ofFiles = (device | run) &^ ll.AccessFSReadDir
)

// Files restricts the process with Landlock, and returns the kernel's version of that, or 0 if it has none to use.
//
// It starts the program afresh with the same arguments, and returns when that calls it in turn. Before Linux 7.0 a
// restriction is one thread's, and threads that are restricted one by one cannot reach each other's child processes.
func Files(access Access) (landlockABI int, _ error) {
	pid := strconv.Itoa(os.Getpid())
	if os.Getenv(marker) == pid {
		if _, err := os.ReadDir("/"); !errors.Is(err, fs.ErrPermission) {
			return 0, nil
		}
		abi, err := ll.LandlockGetABIVersion()
		return abi, errors.Join(err, unix.CloseRange(3, math.MaxUint32, unix.CLOSE_RANGE_CLOEXEC))
	}
	self, err := os.Executable()
	if err != nil {
		return 0, err
	}
	config := landlock.Config{HandledAccessFS: landlock.V6.HandledAccessFS, Scoped: landlock.V6.Scoped}.BestEffort()
	ruleset, flags, err := config.NewRulesetFD(rules(access, self)...)
	if err != nil || ruleset < 0 {
		return 0, err
	}
	runtime.LockOSThread()
	err = errors.Join(os.Setenv(marker, pid), os.Setenv("TMPDIR", access.Home),
		unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), ll.LandlockRestrictSelf(ruleset, flags))
	if err == nil {
		err = syscall.Exec(self, os.Args, os.Environ())
	}
	return 0, fmt.Errorf("start %s under Landlock: %w", self, err)
}

func rules(access Access, self string) (rules []landlock.Rule) {
	allow := func(rights landlock.AccessFSSet, paths ...string) {
		for _, path := range paths {
			info, err := os.Stat(path)
			if err != nil || info.Mode()&(fs.ModeNamedPipe|fs.ModeSocket) != 0 {
				continue
			}
			// It stays open, or a file system such as 9p would forget the inode that the rule is tied to.
			if _, err := unix.Open(path, unix.O_PATH, 0); err == nil && info.IsDir() {
				rules = append(rules, landlock.PathAccess(rights, path))
			} else if err == nil {
				rules = append(rules, landlock.PathAccess(rights&ofFiles, path))
			}
		}
	}
	allow(own, append(linksIn(access.Home), access.Home)...)
	allow(update, "/proc") // for its helpers' out-of-memory scores
	allow(device, "/dev/kvm", os.DevNull)
	allow(run, self, "/lib", "/lib64", "/usr/lib", "/usr/lib64")
	allow(read, slices.Concat(access.Read, resolverFolders(), trustRoots())...)
	allow(read, "/sys", "/etc/localtime", "/usr/share/zoneinfo")
	return rules
}

// linksIn finds the parts of a home that its user has moved elsewhere.
func linksIn(dir string) (links []string) {
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		if entry.Type() == fs.ModeSymlink {
			links = append(links, filepath.Join(dir, entry.Name()))
		}
	}
	return links
}

// resolverFolders are whole folders, as their files are replaced when the host changes networks.
func resolverFolders() []string {
	folders := []string{"/etc"}
	for _, name := range []string{"resolv.conf", "hosts", "nsswitch.conf"} {
		if file, err := filepath.EvalSymlinks("/etc/" + name); err == nil && filepath.Dir(file) != "/" {
			folders = append(folders, filepath.Dir(file))
		}
	}
	return folders
}

// trustRoots is where the certificates that /etc links to may be.
func trustRoots() []string {
	return append(filepath.SplitList(os.Getenv("SSL_CERT_DIR")), os.Getenv("SSL_CERT_FILE"),
		"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem",
		"/etc/ssl/cert.pem", "/usr/share/ca-certificates", "/usr/local/share/ca-certificates")
}
