package confine

import (
	"net"
	"runtime"
	"strings"

	seccomp "github.com/elastic/go-seccomp-bpf"
	"golang.org/x/sys/unix"
)

// allowedCalls are those of Go's runtime and libraries, of the daemon, and of the helpers that it starts.
const allowedCalls = `
	read readv pread64 preadv write writev pwrite64 pwritev lseek openat close close_range dup dup3 pipe2 fcntl flock
	ioctl fstat fstatfs statfs statx getdents64 readlinkat faccessat faccessat2 getcwd chdir mkdirat unlinkat linkat
	renameat renameat2 fchmod fchmodat utimensat umask ftruncate truncate fallocate fadvise64 fsync fdatasync
	sync_file_range copy_file_range sendfile splice memfd_create eventfd2
	brk mmap munmap mremap mprotect madvise mincore msync membarrier
	process_vm_readv process_vm_writev process_madvise pidfd_open pidfd_getfd pidfd_send_signal
	execve exit exit_group wait4 waitid kill tgkill setpgid getpid getppid gettid getuid geteuid getgid getegid
	prctl seccomp prlimit64 getrlimit getrusage getpriority setpriority sysinfo uname getrandom
	futex set_robust_list set_tid_address rseq sched_yield sched_getaffinity restart_syscall
	rt_sigaction rt_sigprocmask rt_sigreturn rt_sigtimedwait sigaltstack
	nanosleep clock_nanosleep clock_gettime gettimeofday setitimer timer_create timer_settime timer_delete
	epoll_create1 epoll_ctl epoll_pwait ppoll pselect6
	bind listen accept4 connect shutdown getsockname getpeername getsockopt setsockopt sendto recvfrom sendmsg recvmsg`

var allowedOn = map[string]string{
	"amd64": " newfstatat arch_prctl open stat lstat access poll epoll_wait",
	"arm64": " fstatat",
}

// Calls restricts the process with seccomp, and says whether the kernel can. It can open no Unix socket afterwards,
// which Landlock would let lead anywhere.
func Calls() (inForce bool, _ error) {
	if !seccomp.Supported() {
		return false, nil
	}
	net.DefaultResolver.PreferGo = true // in a build with cgo, the C library's would ask over such a socket
	when := func(name string, argument uint32, is seccomp.Operation, value uint64) seccomp.NameWithConditions {
		return seccomp.NameWithConditions{
			Name: name, Conditions: []seccomp.Condition{{Argument: argument, Operation: is, Value: value}},
		}
	}
	const namespaces = unix.CLONE_NEWNS | unix.CLONE_NEWCGROUP | unix.CLONE_NEWUTS | unix.CLONE_NEWIPC |
		unix.CLONE_NEWUSER | unix.CLONE_NEWPID | unix.CLONE_NEWNET
	policy := seccomp.Policy{DefaultAction: seccomp.ActionErrno, Syscalls: []seccomp.SyscallGroup{
		// A filter cannot read its flags. This error has a C library use clone.
		{Action: seccomp.ActionErrno | seccomp.Action(unix.ENOSYS), Names: []string{"clone3"}},
		{
			Action: seccomp.ActionAllow, Names: strings.Fields(allowedCalls + allowedOn[runtime.GOARCH]),
			NamesWithCondtions: []seccomp.NameWithConditions{
				when("clone", 0, seccomp.BitsNotSet, namespaces),
				when("socketpair", 1, seccomp.Equal, unix.SOCK_STREAM),
				when("socket", 0, seccomp.Equal, unix.AF_INET),
				when("socket", 0, seccomp.Equal, unix.AF_INET6),
				when("socket", 0, seccomp.Equal, unix.AF_NETLINK), // to list the host's addresses
			},
		},
	}}
	runtime.LockOSThread() // the filter must come from the thread that gave up new privileges
	defer runtime.UnlockOSThread()
	// Without the second flag, older hosts would force slow speculation controls on guests.
	const flags = seccomp.FilterFlagTSync | unix.SECCOMP_FILTER_FLAG_SPEC_ALLOW
	err := seccomp.LoadFilter(seccomp.Filter{NoNewPrivs: true, Flag: flags, Policy: policy})
	return err == nil, err
}
