package sandbox

import (
	"context"
	"io"
	"io/fs"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/api/local"
	"github.com/kosa8-vmm/kosa8/internal/guest"
	"github.com/kosa8-vmm/kosa8/internal/workspace"
	"github.com/kosa8-vmm/kosa8/internal/workspace/patch"
)

func (s *sandbox) ReadFile(ctx context.Context, path string, w io.Writer) error {
	return s.stream(ctx, func(ctx context.Context, agent *guest.Client) error {
		return agent.ReadFile(ctx, "", path, w)
	})
}

func (s *sandbox) WriteFile(ctx context.Context, path string, r io.Reader, mode fs.FileMode) error {
	return s.stream(ctx, func(ctx context.Context, agent *guest.Client) error {
		return agent.WriteFile(ctx, "", path, mode, r)
	})
}

func (s *sandbox) Stat(ctx context.Context, path string) (info FileInfo, err error) {
	err = s.ask(ctx, func(ctx context.Context, agent *guest.Client) error {
		found, err := agent.Stat(ctx, "", path)
		modified := time.Unix(0, found.Modified.UnixNano)
		info = FileInfo{Size: found.Size, Mode: found.Mode, IsDir: found.Mode.IsDir(), Modified: modified}
		return err
	})
	return info, err
}

func (s *sandbox) Upload(ctx context.Context, path string, tar io.Reader) error {
	return s.stream(ctx, func(ctx context.Context, agent *guest.Client) error {
		return agent.CopyIn(ctx, "", path, tar, guest.CopyOptions{Parents: true})
	})
}

func (s *sandbox) Download(ctx context.Context, path string, tar io.Writer) error {
	return s.stream(ctx, func(ctx context.Context, agent *guest.Client) error {
		return agent.CopyOut(ctx, "", path, tar)
	})
}

func (s *sandbox) CopyIn(ctx context.Context, hostPath, guestPath string) error {
	return s.stream(ctx, func(ctx context.Context, agent *guest.Client) error {
		return sendPath(ctx, agent, hostPath, guestPath, guest.CopyOptions{Parents: true})
	})
}

func (s *sandbox) CopyOut(ctx context.Context, guestPath, hostPath string) (skipped []string, err error) {
	download := func(ctx context.Context, w io.Writer) error { return s.Download(ctx, guestPath, w) }
	return local.Pipe(ctx, download, func(r io.Reader) ([]string, error) {
		return workspace.Receive(r, guestPath, hostPath, workspace.Limits{})
	})
}

func sendPath(ctx context.Context, agent *guest.Client, hostPath, guestPath string, options guest.CopyOptions) error {
	_, err := local.Pipe(ctx, func(_ context.Context, w io.Writer) error { return workspace.Pack(w, hostPath) },
		func(r io.Reader) (any, error) { return nil, agent.CopyIn(ctx, "", guestPath, r, options) })
	return err
}

func (s *sandbox) Diff(ctx context.Context, options DiffOptions) ([]Change, error) {
	list := func(set *workspace.ChangeSet) ([]workspace.Change, error) { return set.Changes, nil }
	return local.Pipe(ctx, s.differ(options.All, false), func(r io.Reader) ([]Change, error) {
		return local.UseChanges(r, list)
	})
}

func (s *sandbox) Patch(ctx context.Context, options DiffOptions, w io.Writer) error {
	write := func(set *workspace.ChangeSet) ([]workspace.Change, error) { return nil, patch.Write(w, set) }
	_, err := local.Pipe(ctx, s.differ(options.All, true), func(r io.Reader) ([]Change, error) {
		return local.UseChanges(r, write)
	})
	return err
}

func (s *sandbox) Apply(ctx context.Context, dir string, options ApplyOptions) ([]Change, error) {
	return local.Pipe(ctx, s.differ(options.All, true), func(r io.Reader) ([]Change, error) {
		return ApplyChanges(r, dir, options.DryRun)
	})
}

func (s *sandbox) ExportChanges(ctx context.Context, options DiffOptions, w io.Writer) error {
	return s.differ(options.All, true)(ctx, w)
}

// ApplyChanges is the second half of Sandbox.Apply. It reads what Sandbox.ExportChanges wrote, and does not trust it.
func ApplyChanges(r io.Reader, dir string, dryRun bool) ([]Change, error) {
	return local.ApplyChanges(r, dir, dryRun)
}

// differ exports the guest's changes.
func (s *sandbox) differ(all, contents bool) local.Producer {
	options := guest.DiffOptions{All: all, Contents: contents}
	return func(ctx context.Context, w io.Writer) error {
		return s.stream(ctx, func(ctx context.Context, agent *guest.Client) error {
			return agent.Diff(ctx, options, w)
		})
	}
}
