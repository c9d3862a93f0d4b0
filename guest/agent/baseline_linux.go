package agent

import (
	"bytes"
	"cmp"
	"errors"
	"io"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"

	"github.com/kosa8-vmm/kosa8/internal/base/extent"
	"github.com/kosa8-vmm/kosa8/internal/guest/agentproto"
	"github.com/kosa8-vmm/kosa8/internal/workspace"
)

// inCopiedFolder runs f in the main container. The baseline is nil if nothing was copied in.
func (a *agent) inCopiedFolder(f func(dir string, baseline *os.Root, user account) error) error {
	defer a.heap.bulk()()
	var baseline *os.Root
	dir, err := os.Readlink(baselineLink)
	if err == nil {
		if baseline, err = os.OpenRoot(baselineDir); err != nil {
			return err
		}
		defer baseline.Close()
	} else if !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return a.at(agentproto.Target{Path: dir}, func(dir string, user account) error { return f(dir, baseline, user) })
}

func (a *agent) diff(c *call, request *agentproto.Diff) error {
	options := workspace.ChangeOptions{All: request.All, Contents: request.Contents}
	if c.header.Op == agentproto.OpDiffWanted {
		wanted, err := io.ReadAll(c.Reader())
		if err != nil {
			return err
		}
		options.Wanted, options.Scope = bytes.NewReader(wanted), workspace.Scope(request.Scope)
	}
	a.baseline.RLock()
	defer a.baseline.RUnlock()
	return a.inCopiedFolder(func(dir string, baseline *os.Root, _ account) error {
		return workspace.WriteChanges(c.Writer(agentproto.Data), dir, baseline, options)
	})
}

func (a *agent) survey(c *call, request *agentproto.Survey) error {
	return a.inCopiedFolder(func(dir string, baseline *os.Root, _ account) error {
		return workspace.WriteSurvey(c.Writer(agentproto.Data), dir, baseline, request.Fingerprint)
	})
}

func (a *agent) update(c *call, request *agentproto.Update) error {
	if err := a.registry.usable(); err != nil {
		return err
	}
	a.baseline.Lock()
	defer a.baseline.Unlock()
	var first *os.Root // of a sandbox that has had no copy
	if _, err := os.Readlink(baselineLink); errors.Is(err, fs.ErrNotExist) {
		if first, err = newBaseline(); err != nil {
			return err
		}
		defer first.Close()
	}
	err := a.inCopiedFolder(func(dir string, baseline *os.Root, user account) error {
		options := workspace.UpdateOptions{Owner: user.owner(), Edition: request.Edition, Discard: punchHole}
		stream := c.Reader()
		if err := workspace.Update(stream, dir, cmp.Or(baseline, first), options); err != nil {
			return err
		}
		return relay(io.Discard, stream)
	})
	if err != nil || first == nil {
		return err
	}
	return os.Symlink(agentproto.Workspace, baselineLink)
}

// punchHole may fail, which only costs room.
func punchHole(file *os.File, e extent.Extent) {
	_ = unix.Fallocate(int(file.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, e.Offset, e.Length)
}
