package agent

import (
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/guest/agentproto"
	"github.com/kosa8-vmm/kosa8/internal/workspace"
)

// seedWorkspace gives a new sandbox's workspace to the main container's user. It starts with whatever the image has at
// that path, which the mount would otherwise hide, and that is also its baseline.
func seedWorkspace(slot int, user account) error {
	if err := os.Chown(workspaceDir, int(user.uid), int(user.gid)); err != nil {
		return err
	}
	source := imageDir(slot) + agentproto.Workspace
	if entries, _ := os.ReadDir(source); len(entries) == 0 || isFile(source) {
		return nil
	}
	baseline, err := newBaseline()
	if err != nil {
		return err
	}
	defer baseline.Close()
	r, w := io.Pipe()
	defer r.Close()
	go func() { w.CloseWithError(workspace.Pack(w, workspace.Contents(source))) }()
	options := workspace.UnpackOptions{Owner: user.owner(), Baseline: baseline, Image: true}
	if err := workspace.Unpack(r, workspaceDir, options); err != nil {
		return fmt.Errorf("copying the image's %s: %w", agentproto.Workspace, err)
	}
	return os.Symlink(agentproto.Workspace, baselineLink)
}

func (a account) owner() *workspace.Owner { return &workspace.Owner{UID: int(a.uid), GID: int(a.gid)} }

func (a *agent) copyIn(c *call, request *agentproto.CopyIn) error {
	defer a.heap.bulk()()
	options := workspace.UnpackOptions{Parents: request.Parents}
	if request.Baseline {
		if err := a.registry.usable(); err != nil {
			return err
		}
		if cmp.Or(request.Container, agentproto.MainContainer) != agentproto.MainContainer {
			return fault.New(fault.Invalid, "only a copy into the main container can have a baseline")
		}
		var err error
		if options.Baseline, err = newBaseline(); err != nil {
			return err
		}
		defer options.Baseline.Close()
	}
	err := a.at(request.Target, func(path string, user account) error {
		options.Owner = user.owner()
		stream := c.Reader()
		if err := workspace.Unpack(stream, path, options); err != nil {
			return err
		}
		// An archive may end before its stream does, and the sender may still fail.
		return relay(io.Discard, stream)
	})
	if err != nil || !request.Baseline {
		return err
	}
	return os.Symlink(filepath.Clean(resolve(request.Path)), baselineLink)
}

// newBaseline empties the baseline. It counts again only once baselineLink is back.
func newBaseline() (*os.Root, error) {
	err := errors.Join(os.RemoveAll(baselineLink), os.RemoveAll(baselineDir), os.Mkdir(baselineDir, 0o700))
	if err != nil {
		return nil, err
	}
	return os.OpenRoot(baselineDir)
}

func (a *agent) copyOut(c *call, target *agentproto.Target) error {
	defer a.heap.bulk()()
	return a.at(*target, func(path string, _ account) error {
		return buffered(c, func(w io.Writer) error { return workspace.Pack(w, path) })
	})
}

// buffered gathers an archive's many small writes into whole frames.
func buffered(c *call, write func(io.Writer) error) error {
	w := bufio.NewWriterSize(c.Writer(agentproto.Data), agentproto.MaxChunk)
	if err := write(w); err != nil {
		return err
	}
	return w.Flush()
}
