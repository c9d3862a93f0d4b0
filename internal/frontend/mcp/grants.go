package mcp

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sync/semaphore"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/network/netrule"
	"github.com/kosa8-vmm/kosa8/internal/storage/image/source"
)

// grants are what the client may reach on the host.
type grants struct {
	Options // with no links in Dirs, and Egress set if the policy is fixed
	// pathLock is held from the check of a path to the end of its use, or a concurrent apply could put a link there.
	pathLock *semaphore.Weighted
}

func newGrants(options Options) (*grants, error) {
	g := &grants{Options: options, pathLock: semaphore.NewWeighted(1)}
	g.Dirs = nil
	for _, dir := range options.Dirs {
		resolved, err := filepath.Abs(dir)
		if err == nil {
			resolved, err = filepath.EvalSymlinks(resolved)
		}
		if info, statErr := os.Stat(dir); err != nil || statErr != nil || !info.IsDir() {
			return nil, fault.New(fault.Invalid, "--allow-dir %q is not a folder", dir)
		}
		g.Dirs = append(g.Dirs, resolved)
	}
	fixed := slices.DeleteFunc(slices.Clone(g.PublishPorts), func(port int) bool { return port == 0 })
	policy, err := netrule.Rules{Egress: g.Egress, Allow: g.EgressAllow}.Compile()
	if err == nil && len(g.Egress)+len(g.EgressAllow) > 0 {
		g.Egress = policy.Egress()
	}
	return g, cmp.Or(err, netrule.CheckPorts(slices.Concat(g.HostPorts, fixed)...))
}

func (g *grants) describe() string {
	text := fmt.Sprintf("\nHost folders that you may use: %q. Host ports that a guest may reach: %v. "+
		"Host ports that you may publish on, where 0 is any free one: %v.", g.Dirs, g.HostPorts, g.PublishPorts)
	if len(g.Secrets) > 0 {
		text += fmt.Sprintf(" Secrets that you may grant: %q.", g.Secrets)
	}
	if g.Egress != "" {
		text += fmt.Sprintf(" Egress is fixed for all sandboxes: %s.", g.policy())
	}
	return text
}

// hostPath returns path without links, if that is in a granted folder. It need not exist, and the error says
// nothing of what is outside. The caller holds pathLock.
func (g *grants) hostPath(path string) (string, error) {
	absolute, err := filepath.Abs(path)
	if err != nil || path == "" {
		return "", fault.New(fault.Invalid, "%q is not a path", path)
	}
	existing := absolute
	for {
		if _, err := os.Lstat(existing); !errors.Is(err, fs.ErrNotExist) {
			break
		}
		existing = filepath.Dir(existing)
	}
	resolved, err := filepath.EvalSymlinks(existing)
	holds := func(dir string) bool {
		relative, err := filepath.Rel(dir, resolved)
		return err == nil && filepath.IsLocal(relative)
	}
	if err != nil || !slices.ContainsFunc(g.Dirs, holds) {
		return "", fault.New(fault.Forbidden, "%q is not in a folder that this server may use; "+
			"its user can allow one with kosa8 mcp serve --allow-dir DIR", path)
	}
	return filepath.Join(resolved, absolute[len(existing):]), nil
}

// imageRef checks a reference to local files, and returns it as it must be opened. The caller holds pathLock.
func (g *grants) imageRef(ref string) (string, error) {
	if !source.IsLocal(ref) {
		return ref, nil
	}
	ref = source.Absolute(ref)
	_, rest, _ := strings.Cut(ref, ":")
	path, _ := source.SplitTag(rest)
	_, err := g.hostPath(path)
	return ref, err
}

func (g *grants) checkHostPorts(ports []int) error {
	for _, port := range ports {
		if err := netrule.CheckPorts(port); err != nil {
			return err
		}
		if !slices.Contains(g.HostPorts, port) {
			return fault.New(fault.Forbidden, "this server may not open host port %d to a guest; "+
				"its user can allow that with kosa8 mcp serve --allow-host-port %[1]d", port)
		}
	}
	return nil
}

func (g *grants) checkPublish(port int) error {
	if err := netrule.CheckPorts(port); port != 0 && err != nil {
		return err
	}
	if !slices.Contains(g.PublishPorts, port) {
		return fault.New(fault.Forbidden, "this server may not publish on host port %d; "+
			"its user can allow that with kosa8 mcp serve --allow-publish %[1]d", port)
	}
	return nil
}
