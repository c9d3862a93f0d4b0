// Package debs fetches Debian packages through apt and unpacks them into the user's cache. It needs no root, installs
// nothing and leaves the system's apt state alone. It holds one lock: a file lock on the cache of an architecture.
package debs

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/kosa8-vmm/kosa8/internal/fault"
)

// Request names what to fetch.
type Request struct {
	Name       string   // of the folder in the cache
	Arch       string   // amd64 or arm64
	Candidates []string // packages, best first: the first one that apt knows is taken
	// Follow says which dependencies to fetch too, such as the kernel behind a meta package. Nil follows none.
	Follow   func(pkg string) bool
	Refresh  bool         // ask apt again, even if the cache has an answer
	Progress func(string) // may be nil
}

// cacheDir returns the folder that holds what was fetched for arch.
func cacheDir(arch string) (string, error) {
	base, err := os.UserCacheDir()
	if err != nil {
		return "", fault.New(fault.Unavailable, "no cache folder: %w", err)
	}
	dir := filepath.Join(base, "kosa8", "packages-v1", arch)
	return dir, os.MkdirAll(dir, 0o700)
}

// Fetch returns a folder with the files of the requested packages, as Unpack leaves them.
func Fetch(ctx context.Context, r Request) (string, error) {
	cache, err := cacheDir(r.Arch)
	if err != nil {
		return "", err
	}
	lock, err := os.Open(cache)
	if err != nil {
		return "", err
	}
	defer lock.Close()
	if err := unix.Flock(int(lock.Fd()), unix.LOCK_EX); err != nil {
		return "", fmt.Errorf("lock %s: %w", cache, err)
	}
	dir := filepath.Join(cache, r.Name)
	if _, err := os.Stat(dir); err == nil && !r.Refresh {
		return dir, nil
	}
	if _, err := exec.LookPath("apt-get"); err != nil {
		return "", fault.New(fault.Unavailable, "this machine has no apt to fetch %s with", r.Candidates[0])
	}
	if r.Progress == nil {
		r.Progress = func(string) {}
	}

	work := filepath.Join(cache, "partial")
	if err := os.RemoveAll(work); err != nil {
		return "", err
	}
	defer os.RemoveAll(work)
	tree := filepath.Join(work, "tree")
	if err := os.MkdirAll(tree, 0o700); err != nil {
		return "", err
	}
	if err := download(ctx, r, cache, work); err != nil {
		return "", err
	}
	if err := unpackAll(work, tree); err != nil {
		return "", err
	}
	if err := os.RemoveAll(dir); err != nil {
		return "", err
	}
	return dir, os.Rename(tree, dir)
}

func unpackAll(downloads, tree string) error {
	entries, err := os.ReadDir(downloads)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		if strings.HasSuffix(entry.Name(), ".deb") {
			if err := UnpackFile(filepath.Join(downloads, entry.Name()), tree); err != nil {
				return err
			}
		}
	}
	return nil
}

// download tries the system's package lists first. They may be absent, stale or for another architecture, and only
// root may update them, so it then makes lists of its own.
func download(ctx context.Context, r Request, cache, work string) error {
	if r.Arch == runtime.GOARCH {
		system := apt{dir: work, options: []string{"-o", "Dir::Cache::pkgcache=" + filepath.Join(work, "pkgcache.bin"), "-o", "Dir::Cache::srcpkgcache="}}
		if err := system.download(ctx, r); err == nil || ctx.Err() != nil {
			return err
		}
	}
	private, err := privateApt(filepath.Join(cache, "apt"), work, r.Arch)
	if err != nil {
		return err
	}
	r.Progress("reading apt's package lists for " + r.Arch)
	// One unreachable source fails the update, and matters only if the package is then missing.
	_, updateErr := private.run(ctx, "apt-get", "update")
	if err := private.download(ctx, r); err != nil {
		return errors.Join(err, updateErr)
	}
	return nil
}

type apt struct {
	dir     string // where downloads go
	options []string
}

// privateApt uses the system's sources, keys and proxies, with state of its own and without the system's hooks.
func privateApt(state, downloads, arch string) (apt, error) {
	for _, dir := range []string{"lists/partial", "cache/archives/partial"} {
		if err := os.MkdirAll(filepath.Join(state, dir), 0o700); err != nil {
			return apt{}, err
		}
	}
	config := filepath.Join(state, "apt.conf")
	const clearing = `#clear APT::Architectures;
#clear APT::Update;
#clear Acquire::IndexTargets::deb::DEP-11;
#clear Acquire::IndexTargets::deb::CNF;
`
	if err := os.WriteFile(config, []byte(clearing), 0o600); err != nil {
		return apt{}, err
	}
	a := apt{dir: downloads, options: []string{"-c", config}}
	for _, option := range []string{
		"APT::Architecture=" + arch, "APT::Architectures::=" + arch, "Acquire::Languages=none",
		"Dir::State::Lists=" + filepath.Join(state, "lists"), "Dir::State::status=" + os.DevNull,
		"Dir::Cache=" + filepath.Join(state, "cache"), "Dir::Cache::pkgcache=pkgcache.bin",
	} {
		a.options = append(a.options, "-o", option)
	}
	return a, nil
}

func (a apt) run(ctx context.Context, program string, args ...string) (string, error) {
	cmd := exec.CommandContext(ctx, program, slices.Concat(a.options, []string{"-q"}, args)...)
	cmd.Dir = a.dir
	cmd.Env = append(os.Environ(), "LC_ALL=C")
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if ctx.Err() != nil {
		return "", ctx.Err()
	}
	if err != nil {
		return "", fault.New(fault.Unavailable, "%s %s: %w\n%s", program, strings.Join(args, " "), err, bytes.TrimSpace(stderr.Bytes()))
	}
	return string(out), nil
}

func (a apt) download(ctx context.Context, r Request) error {
	for _, candidate := range r.Candidates {
		packages, err := a.resolve(ctx, candidate, r.Follow)
		if err != nil {
			return err
		}
		if len(packages) > 0 {
			r.Progress("fetching " + strings.Join(packages, ", "))
			_, err = a.run(ctx, "apt-get", append([]string{"download"}, packages...)...)
			return err
		}
	}
	return fault.New(fault.Unavailable, "apt has none of %s for %s", strings.Join(r.Candidates, ", "), r.Arch)
}

// resolve returns name and the dependencies that follow accepts, or nothing if apt does not know name.
func (a apt) resolve(ctx context.Context, name string, follow func(string) bool) ([]string, error) {
	packages := []string{name}
	for i := 0; i < len(packages); i++ {
		// Unlike show, policy succeeds for an unknown name, which tells that apart from a broken apt.
		policy, err := a.run(ctx, "apt-cache", "policy", packages[i])
		if err != nil {
			return nil, err
		}
		if !strings.HasPrefix(policy, packages[i]+":\n") || strings.Contains(policy, "Candidate: (none)") {
			return nil, nil
		}
		if follow == nil {
			break
		}
		stanza, err := a.run(ctx, "apt-cache", "show", "--no-all-versions", packages[i])
		if err != nil {
			return nil, err
		}
		for _, dependency := range dependencies(stanza) {
			if follow(dependency) && !slices.Contains(packages, dependency) {
				packages = append(packages, dependency)
			}
		}
	}
	return packages, nil
}

// dependencies returns the first alternative of each entry in a control stanza's Depends field.
func dependencies(stanza string) []string {
	var names []string
	for entry := range strings.SplitSeq(field(stanza, "Depends"), ",") {
		if words := strings.Fields(entry); len(words) > 0 {
			names = append(names, words[0])
		}
	}
	return names
}

func field(stanza, name string) string {
	for line := range strings.Lines(stanza) {
		if value, ok := strings.CutPrefix(line, name+":"); ok {
			return strings.TrimSpace(value)
		}
	}
	return ""
}
