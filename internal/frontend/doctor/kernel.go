package doctor

import (
	"io/fs"
	"slices"
	"strings"
	"time"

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
