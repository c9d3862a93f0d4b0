package agent

import (
	"cmp"
	"io"
	"math"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// account is who a command runs as.
type account struct {
	uid, gid uint32
	groups   []uint32
	home     string
}

// parseAccount resolves "USER" or "USER:GROUP", each a name or a number, against the text of /etc/passwd and
// /etc/group, as container runtimes do. An empty USER is root.
func parseAccount(spec, passwd, groups string) (account, error) {
	user, group, _ := strings.Cut(spec, ":")
	a := account{home: "/"}
	name := ""
	entry, uid, ok := findEntry(passwd, cmp.Or(user, "0"), 6)
	if !ok {
		return account{}, fault.New(fault.Invalid,
			"the container's /etc/passwd has no user %q; give a name from it, or a number", user)
	}
	if a.uid = uid; entry != nil {
		name = entry[0]
		a.gid, _ = parseID(entry[3])
		a.home = cmp.Or(entry[5], a.home)
	} else if uid == 0 {
		a.home = "/root"
	}
	if group != "" {
		if _, a.gid, ok = findEntry(groups, group, 3); !ok {
			return account{}, fault.New(fault.Invalid,
				"the container's /etc/group has no group %q; give a name from it, or a number", group)
		}
	}
	a.groups = []uint32{a.gid}
	if group != "" || name == "" {
		return a, nil
	}
	const maxGroups = 1024
	for line := range strings.Lines(groups) {
		fields := splitEntry(line)
		if len(fields) < 4 || !slices.Contains(strings.Split(fields[3], ","), name) {
			continue
		}
		if gid, ok := parseID(fields[2]); ok && len(a.groups) < maxGroups && !slices.Contains(a.groups, gid) {
			a.groups = append(a.groups, gid)
		}
	}
	return a, nil
}

// findEntry looks up a name or a number among the lines that have enough fields. A number needs no entry.
func findEntry(table, key string, minFields int) (entry []string, id uint32, ok bool) {
	wanted, numeric := parseID(key)
	for line := range strings.Lines(table) {
		fields := splitEntry(line)
		if len(fields) < minFields {
			continue
		}
		if id, ok := parseID(fields[2]); ok && (numeric && id == wanted || !numeric && fields[0] == key) {
			return fields, id, true
		}
	}
	return nil, wanted, numeric
}

func splitEntry(line string) []string { return strings.Split(strings.TrimSpace(line), ":") }

func parseID(text string) (uint32, bool) {
	id, err := strconv.ParseUint(text, 10, 32)
	if err != nil || id == math.MaxUint32 { // the kernel takes that one for "no change"
		return 0, false
	}
	return uint32(id), true
}

// mergeEnv joins lists of KEY=VALUE, in which a later value replaces an earlier one.
func mergeEnv(lists ...[]string) []string {
	merged := make([]string, 0, 16)
	places := make(map[string]int, 8)
	for _, list := range lists {
		for _, pair := range list {
			key, _, _ := strings.Cut(pair, "=")
			if i, ok := places[key]; ok {
				merged[i] = pair
			} else {
				places[key] = len(merged)
				merged = append(merged, pair)
			}
		}
	}
	return merged
}

// knownAccount is an account, and the state of the files that it was read from.
type knownAccount struct {
	account
	files [2]fileVersion
}

type fileVersion struct {
	inode   uint64
	size    int64
	changed unix.Timespec
}

// currentAccount returns the container's user, as its files now have it. It must run inside the container.
func (in *instance) currentAccount() (account, error) {
	var files [2]fileVersion
	for i, path := range [...]string{"/etc/passwd", "/etc/group"} {
		var stat unix.Stat_t
		_ = unix.Stat(path, &stat) // a missing file is a state too
		files[i] = fileVersion{stat.Ino, stat.Size, stat.Ctim}
	}
	if known := in.account.Load(); known != nil && known.files == files {
		return known.account, nil
	}
	user, err := lookUpAccount(in.spec.User)
	if err == nil {
		in.account.Store(&knownAccount{user, files})
	}
	return user, err
}

// lookUpAccount must run inside the container.
func lookUpAccount(spec string) (account, error) {
	return parseAccount(spec, readTable("/etc/passwd"), readTable("/etc/group"))
}

// readTable takes a file that is missing or unreadable for an empty one, as in an image with a single program.
func readTable(path string) string {
	const limit = 4 << 20
	file, err := openRegular(path)
	if err != nil {
		return ""
	}
	defer file.Close()
	text, _ := io.ReadAll(io.LimitReader(file, limit))
	return string(text)
}
