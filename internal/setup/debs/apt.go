package debs

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// apt uses the system's sources, keys and proxies, but none of its hooks. It has package lists of its own, since the
// system's may be absent, stale or for another architecture, and only root may update them.
type apt struct {
	downloads string
	options   []string
	progress  func(string)
}

func newApt(state, downloads string, r Request) (apt, error) {
	if _, err := exec.LookPath("apt-get"); err != nil {
		return apt{}, fault.New(fault.Unavailable, "this machine has no apt: give the URL of a Debian mirror, "+
			"as in `kosa8 setup --mirror URL`, `make MIRROR=URL` or KOSA8_MIRROR=URL")
	}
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
	a := apt{downloads, []string{"-c", config}, r.Progress}
	for _, option := range []string{
		"APT::Architecture=" + r.Arch, "APT::Architectures::=" + r.Arch, "Acquire::Languages=none",
		"Dir::State::Lists=" + filepath.Join(state, "lists"), "Dir::State::status=" + os.DevNull,
		"Dir::Cache=" + filepath.Join(state, "cache"), "Dir::Cache::pkgcache=pkgcache.bin",
	} {
		a.options = append(a.options, "-o", option)
	}
	return a, nil
}

func (a apt) run(ctx context.Context, program string, args ...string) (string, error) {
	cmd := exec.CommandContext(ctx, program, slices.Concat(a.options, []string{"-q"}, args)...)
	cmd.Dir = a.downloads
	cmd.Env = append(os.Environ(), "LC_ALL=C")
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if ctx.Err() != nil {
		return "", ctx.Err()
	}
	if err != nil {
		return "", fault.New(fault.Unavailable, "%s %s: %w\n%s",
			program, strings.Join(args, " "), err, bytes.TrimSpace(stderr.Bytes()))
	}
	return string(out), nil
}

func (a apt) describe(ctx context.Context, name string) (string, error) {
	// Unlike show, policy succeeds for an unknown name, which tells that apart from a broken apt.
	policy, err := a.run(ctx, "apt-cache", "policy", name)
	if err != nil || !strings.HasPrefix(policy, name+":\n") || strings.Contains(policy, "Candidate: (none)") {
		return "", err
	}
	return a.run(ctx, "apt-cache", "show", "--no-all-versions", name)
}

func (a apt) unpack(ctx context.Context, stanza, tree string) error {
	name := field(stanza, "Package")
	a.progress("fetching " + name)
	if _, err := a.run(ctx, "apt-get", "download", name); err != nil {
		return err
	}
	files, err := os.ReadDir(a.downloads)
	if err != nil {
		return err
	}
	for _, file := range files {
		if strings.HasPrefix(file.Name(), name+"_") {
			return UnpackFile(filepath.Join(a.downloads, file.Name()), tree)
		}
	}
	return fmt.Errorf("apt-get download %s left no file", name)
}
