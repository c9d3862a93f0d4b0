package hostmem

import (
	"errors"
	"io/fs"
	"os"
	"path"
	"strconv"
	"strings"
)

// Available returns the least of what the host and each cgroup above this process can still hand out.
func Available() (int64, error) { return available(os.DirFS("/")) }

// controller names the files of one version of the cgroup memory controller.
type controller struct {
	root, usage, reclaimable string
	limits                   []string
}

var (
	unified = controller{"sys/fs/cgroup", "memory.current", "inactive_file ", []string{"memory.max", "memory.high"}}
	legacy  = controller{"sys/fs/cgroup/memory", "memory.usage_in_bytes", "total_inactive_file ",
		[]string{"memory.limit_in_bytes"}}
)

// unlimited is below what cgroup v1 shows for no limit, and above any real one.
const unlimited = 1 << 60

func available(root fs.FS) (int64, error) {
	kib, ok := number(root, "proc/meminfo", "MemAvailable:")
	if !ok {
		return 0, errors.New("/proc/meminfo does not give MemAvailable")
	}
	least := kib << 10
	groups, _ := fs.ReadFile(root, "proc/self/cgroup") // absent on a kernel without cgroups
	for line := range strings.Lines(string(groups)) {
		switch f := strings.SplitN(strings.TrimSpace(line), ":", 3); {
		case len(f) < 3:
		case f[1] == "":
			least = min(least, unified.headroom(root, f[2]))
		case strings.Contains(","+f[1]+",", ",memory,"):
			least = min(least, legacy.headroom(root, f[2]))
		}
	}
	return max(least, 0), nil
}

// headroom walks up from group, since a limit on any ancestor applies. In a container only the top may be visible.
func (c controller) headroom(root fs.FS, group string) int64 {
	least := int64(unlimited)
	for group = path.Clean("/" + group); ; group = path.Dir(group) {
		dir := path.Join(c.root, group)
		for _, name := range c.limits {
			if limit, ok := number(root, path.Join(dir, name), ""); ok && limit < unlimited {
				used, _ := number(root, path.Join(dir, c.usage), "")
				cache, _ := number(root, path.Join(dir, "memory.stat"), c.reclaimable)
				least = min(least, limit-max(used-cache, 0))
			}
		}
		if group == "/" {
			return least
		}
	}
}

// number returns the count that follows prefix on the first line of a file that starts with it.
func number(root fs.FS, name, prefix string) (int64, bool) {
	data, err := fs.ReadFile(root, name)
	if err != nil {
		return 0, false
	}
	for line := range strings.Lines(string(data)) {
		if rest, ok := strings.CutPrefix(line, prefix); ok {
			word, _, _ := strings.Cut(strings.TrimSpace(rest), " ")
			n, err := strconv.ParseInt(word, 10, 64)
			return n, err == nil && n >= 0
		}
	}
	return 0, false
}
