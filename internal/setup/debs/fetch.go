// Package debs fetches Debian packages, through apt or from a mirror, and unpacks them into the user's cache. It needs
// no root, installs nothing and leaves the system's apt state alone. It holds one lock: a file lock on the cache of an
// architecture.
package debs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/lockfile"
	"github.com/kosa8-vmm/kosa8/internal/setup/distrokernel"
)

// Request names what to fetch.
type Request struct {
	Name       string   // of the folder in the cache
	Arch       string   // amd64 or arm64
	Candidates []string // packages, best first
	// Follow says which dependencies to fetch too, such as the kernel behind a meta package. Nil follows none.
	Follow func(pkg string) bool
	// Check judges a candidate's files before they are cached. One that fails is thrown away, and one that is not
	// ideal is taken only if no later one is.
	Check    func(tree string) (ideal bool, err error)
	Mirror   *Mirror      // nil is the one at $KOSA8_MIRROR, or else apt
	Refresh  bool         // ask again, even if the cache has an answer
	Progress func(string) // may be nil
}

// A source has packages.
type source interface {
	// describe returns a package's control stanza, or "" if there is no such package.
	describe(ctx context.Context, name string) (stanza string, err error)
	unpack(ctx context.Context, stanza, tree string) error
}

// Fetch returns a folder with the files of the requested packages, as Unpack leaves them.
func Fetch(ctx context.Context, r Request) (string, error) {
	base, err := os.UserCacheDir()
	if err != nil {
		return "", fault.New(fault.Unavailable, "no cache folder: %w", err)
	}
	cache := filepath.Join(base, "kosa8", "packages-v1", r.Arch)
	if err := os.MkdirAll(cache, 0o700); err != nil {
		return "", err
	}
	lock, err := lockfile.Acquire(cache)
	if err != nil {
		return "", err
	}
	defer lock.Close()
	dir := filepath.Join(cache, r.Name)
	if _, err := os.Stat(dir); err == nil && !r.Refresh {
		return dir, nil
	}
	if r.Progress == nil {
		r.Progress = func(string) {}
	}

	work := filepath.Join(cache, "partial")
	if err := errors.Join(os.RemoveAll(work), os.Mkdir(work, 0o700)); err != nil {
		return "", err
	}
	defer os.RemoveAll(work)
	tree, err := r.download(ctx, cache, work)
	if err != nil {
		return "", err
	}
	if err := os.RemoveAll(dir); err != nil {
		return "", err
	}
	return dir, os.Rename(tree, dir)
}

func (r Request) download(ctx context.Context, cache, work string) (string, error) {
	if mirror := cmp.Or(r.Mirror, NewMirror("", Downloader{Progress: r.Progress})); mirror != nil {
		index, err := mirror.index(ctx, r.Arch, work)
		if err != nil {
			return "", err
		}
		return r.choose(ctx, index, work)
	}
	a, err := newApt(filepath.Join(cache, "apt"), work, r)
	if err != nil {
		return "", err
	}
	r.Progress("reading apt's package lists for " + r.Arch)
	// One unreachable source fails the update, and matters only if the package is then missing.
	_, updateErr := a.run(ctx, "apt-get", "update")
	tree, err := r.choose(ctx, a, work)
	if err != nil {
		return "", errors.Join(err, updateErr)
	}
	return tree, nil
}

// choose unpacks candidates under work until one is ideal, and returns the folder of the best.
func (r Request) choose(ctx context.Context, from source, work string) (best string, _ error) {
	var refusals error
	for _, candidate := range r.Candidates {
		tree := filepath.Join(work, candidate)
		if known, err := r.unpack(ctx, from, candidate, tree); err != nil {
			return "", err
		} else if !known {
			continue
		}
		switch ideal, err := r.Check(tree); {
		case err != nil:
			r.Progress(fmt.Sprintf("refused %s: %v", candidate, err))
			refusals = errors.Join(refusals, fmt.Errorf("%s: %w", candidate, err))
		case ideal:
			return tree, nil
		default:
			r.Progress(candidate + " lacks a feature; looking for a better one")
			best = cmp.Or(best, tree)
		}
	}
	if best != "" {
		return best, nil
	}
	names := strings.Join(r.Candidates, ", ")
	return "", cmp.Or(refusals, fault.New(fault.Unavailable, "the sources have none of %s for %s", names, r.Arch))
}

// unpack puts a package, and the dependencies that r follows, in tree. It reports whether the source has them all.
func (r Request) unpack(ctx context.Context, from source, name, tree string) (known bool, _ error) {
	if err := os.Mkdir(tree, 0o700); err != nil {
		return false, err
	}
	for names, i := []string{name}, 0; i < len(names); i++ {
		stanza, err := from.describe(ctx, names[i])
		if err != nil || stanza == "" {
			return false, err
		}
		if err := from.unpack(ctx, stanza, tree); err != nil {
			return false, err
		}
		for entry := range strings.SplitSeq(field(stanza, "Depends"), ",") {
			first, _, _ := strings.Cut(strings.TrimSpace(entry), " ") // of the alternatives, without its version
			if r.Follow != nil && r.Follow(first) && !slices.Contains(names, first) {
				names = append(names, first)
			}
		}
	}
	return true, nil
}

func field(stanza, name string) string {
	for line := range strings.Lines(stanza) {
		if value, ok := strings.CutPrefix(line, name+":"); ok {
			return strings.TrimSpace(value)
		}
	}
	return ""
}

// HostKernel asks for a full kernel, with KVM and 9p. The candidates are those of Debian 12, Debian 13 and Ubuntu.
func HostKernel(arch string) Request {
	return kernel("host-kernel", arch, "linux-image-6.12-"+arch, "linux-image-"+arch)
}

// GuestKernel asks for the smallest kernel that has what a guest needs.
func GuestKernel(arch string) Request {
	return kernel("guest-kernel", arch, "linux-image-6.12-cloud-"+arch, "linux-image-cloud-"+arch, "linux-image-"+arch)
}

func kernel(name, arch string, debian ...string) Request {
	return Request{
		Name: name, Arch: arch,
		// The plain kernel of Ubuntu 22.04 is too old for VMGenID.
		Candidates: append(debian, "linux-image-generic-hwe-22.04", "linux-image-generic"),
		Follow: func(pkg string) bool {
			return strings.HasPrefix(pkg, "linux-image-") || strings.HasPrefix(pkg, "linux-modules-") ||
				strings.HasPrefix(pkg, "linux-binary-")
		},
		Check: func(tree string) (bool, error) {
			found, err := distrokernel.Find(tree)
			if err == nil {
				_, err = found.Image(arch)
			}
			return true, err
		},
	}
}

// Busybox asks for a static BusyBox.
func Busybox(arch string) Request {
	check := func(tree string) (bool, error) {
		_, err := FindBusybox(tree)
		return true, err
	}
	return Request{Name: "busybox", Arch: arch, Candidates: []string{"busybox-static"}, Check: check}
}

// FindBusybox returns the path of BusyBox in a tree laid out as / is.
func FindBusybox(root string) (string, error) {
	for _, dir := range []string{"usr/bin", "bin", "usr/sbin", "sbin"} {
		program := filepath.Join(root, dir, "busybox")
		if _, err := os.Stat(program); err == nil {
			return program, nil
		}
	}
	return "", fault.New(fault.NotFound, "no busybox under %s", root)
}
