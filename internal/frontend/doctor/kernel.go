package doctor

import (
	"io/fs"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/remedy"
)

// A setting is a file in which Linux shows something that decides how well forks work.
type setting struct {
	name, path string
	missing    string   // its value on a kernel that lacks the file
	bad        []string // the values that do harm
	harm, good string   // what they do, and the value to set instead
}

var settings = []setting{
	{
		"huge_pages", "sys/kernel/mm/transparent_hugepage/enabled", "unsupported", []string{"never", "unsupported"},
		"a fork copies a page table entry for every 4 KiB, and pauses for longer", "madvise",
	},
	{
		"ptrace_scope", "proc/sys/kernel/yama/ptrace_scope", "unset", []string{"2", "3"},
		"without privilege, forks must use the slower file strategy (and 3 holds until a reboot)", "1",
	},
	{
		"memfd_noexec", "proc/sys/vm/memfd_noexec", "unset", []string{"2"},
		"forks must use the slower file strategy", "1",
	},
	{
		"overcommit", "proc/sys/vm/overcommit_memory", "unset", []string{"2"},
		"every fork and checkpoint is charged its whole memory, so few fit", "0",
	},
}

func checkKernelSettings(root fs.FS) (checks []Check) {
	for _, s := range settings {
		value := s.missing
		if text, err := fs.ReadFile(root, s.path); err == nil {
			value = chosen(string(text))
		}
		if slices.Contains(s.bad, value) {
			advice := remedy.AsRoot("echo " + s.good + " | sudo tee /" + s.path)
			checks = append(checks, warning(s.name, "%s, so %s: %s", value, s.harm, advice))
		} else {
			checks = append(checks, passed(s.name, "%s", value))
		}
	}
	return checks
}

// chosen reads a plain value, or a menu such as "always [madvise] never".
func chosen(text string) string {
	if _, rest, isMenu := strings.Cut(text, "["); isMenu {
		text, _, _ = strings.Cut(rest, "]")
	}
	return strings.TrimSpace(text)
}

const creationCheck = "vm_creation"

// checkCreation times the one step of a fork that some kernels make slower than all the rest.
func checkCreation() Check {
	// The lock that makes it slow is quick again for a moment after each use.
	const createVM, pause = 0xae01, 50 * time.Millisecond
	device, err := os.OpenFile("/dev/kvm", os.O_RDWR, 0)
	if err != nil {
		return failed(creationCheck, err)
	}
	defer device.Close()
	took := make([]time.Duration, 3)
	for i := range took {
		time.Sleep(pause)
		start := time.Now()
		vm, err := unix.IoctlRetInt(int(device.Fd()), createVM)
		if took[i] = time.Since(start); err == unix.EINTR {
			continue
		} else if err != nil {
			return failed(creationCheck, fault.New(fault.Unavailable, "KVM cannot create a VM: %w", err))
		}
		defer unix.Close(vm)
	}
	slices.Sort(took)
	return judgeCreation(took[1])
}

func judgeCreation(took time.Duration) Check {
	const slow = 5 * time.Millisecond
	if took = took.Round(10 * time.Microsecond); took < slow {
		return passed(creationCheck, "%v", took)
	}
	return warning(creationCheck, "%v, which every fork waits for. Linux 6.0 to 6.11 takes a global lock there. "+
		"Upgrade, or %s, which makes every process's fork and exit a little slower. Or boot with "+
		"kvm.nx_huge_pages=never, which lets a guest hang an Intel CPU that has the iTLB multihit bug",
		took, remedy.AsRoot("sudo mount -o remount,favordynmods /sys/fs/cgroup"))
}
