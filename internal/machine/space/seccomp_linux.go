package space

import (
	"encoding/binary"
	"runtime"

	"golang.org/x/sys/unix"
)

// rule allows a system call whose argument, masked, has a value. A zero mask allows every use.
type rule struct {
	number           uint32
	arg, mask, value uint32
}

const namespaceFlags = unix.CLONE_NEWNS | unix.CLONE_NEWCGROUP | unix.CLONE_NEWUTS | unix.CLONE_NEWIPC |
	unix.CLONE_NEWUSER | unix.CLONE_NEWPID | unix.CLONE_NEWNET

var allowed = []rule{
	{number: unix.SYS_IOCTL, arg: 1, mask: 0xff00, value: 0xae00}, // KVM's alone
	{number: unix.SYS_FUTEX, arg: 1, mask: ^uint32(0)},            // FUTEX_WAIT
	{number: unix.SYS_WRITE},
	{number: unix.SYS_PREAD64}, // KVM's statistics
	{number: unix.SYS_RT_SIGTIMEDWAIT},
	{number: unix.SYS_CLONE, mask: namespaceFlags},
	{number: unix.SYS_MMAP, arg: 2, mask: unix.PROT_EXEC},
	{number: unix.SYS_MADVISE},
	{number: unix.SYS_MEMFD_CREATE},
	{number: unix.SYS_FTRUNCATE},
	{number: unix.SYS_EVENTFD2},
	{number: unix.SYS_CLOSE},
	{number: unix.SYS_CLOSE_RANGE},
	{number: unix.SYS_PRCTL, mask: ^uint32(0), value: unix.PR_SET_PDEATHSIG},
	{number: unix.SYS_GETPPID},
	{number: unix.SYS_RESTART_SYSCALL},
	{number: unix.SYS_EXIT_GROUP},
}

// confine appends the calls after which a space and its clones die on any call not in allowed.
func confine(b *Batch) error {
	const numberAt, archAt, argsAt = 0, 4, 16 // struct seccomp_data
	load := func(offset uint32) unix.SockFilter {
		return unix.SockFilter{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: offset}
	}
	skipUnless := func(value uint32, count uint8) unix.SockFilter {
		return unix.SockFilter{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: value, Jf: count}
	}
	allow := unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ALLOW}
	kill := unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_KILL_PROCESS}

	var rules []unix.SockFilter
	for _, r := range allowed {
		if r.mask == 0 {
			rules = append(rules, skipUnless(r.number, 1), allow)
			continue
		}
		mask := unix.SockFilter{Code: unix.BPF_ALU | unix.BPF_AND | unix.BPF_K, K: r.mask}
		rules = append(rules, skipUnless(r.number, 5), load(argsAt+8*r.arg), mask, skipUnless(r.value, 1), allow, kill)
	}
	arch := map[string]uint32{"amd64": unix.AUDIT_ARCH_X86_64, "arm64": unix.AUDIT_ARCH_AARCH64}[runtime.GOARCH]
	filter := []unix.SockFilter{load(archAt), skipUnless(arch, uint8(len(rules)+1)), load(numberAt)}
	filter = append(append(filter, rules...), kill)
	code, err := binary.Append(nil, le, filter)

	program := b.Words(uint64(len(filter)), 0) // struct sock_fprog
	b.Point(program, 8, b.Put(code))
	b.Call("give up new privileges", unix.SYS_PRCTL, Int(unix.PR_SET_NO_NEW_PRIVS), Int(1))
	// The guest chooses its own speculation controls; without the flag older hosts force theirs.
	b.Call("install the seccomp filter", unix.SYS_SECCOMP,
		Int(unix.SECCOMP_SET_MODE_FILTER), Int(unix.SECCOMP_FILTER_FLAG_SPEC_ALLOW), program)
	return err
}
