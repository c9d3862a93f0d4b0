package sandbox

import (
	"context"
	"io"
	"io/fs"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/api/local"
	"github.com/kosa8-vmm/kosa8/internal/guest"
	"github.com/kosa8-vmm/kosa8/internal/workspace"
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
		pack := func(_ context.Context, w io.Writer) error { return workspace.Pack(w, hostPath) }
		return send(ctx, agent, pack, guestPath, guest.CopyOptions{Parents: true})
	})
}

func (s *sandbox) CopyOut(ctx context.Context, guestPath, hostPath string) (skipped []string, err error) {
	download := func(ctx context.Context, w io.Writer) error { return s.Download(ctx, guestPath, w) }
	return local.Pipe(ctx, download, func(r io.Reader) ([]string, error) {
		return workspace.Receive(r, guestPath, hostPath, workspace.Limits{})
	})
}

// send unpacks in the guest the archive that pack writes.
func send(ctx context.Context, agent *guest.Client, pack local.Producer, path string, options guest.CopyOptions) error {
	_, err := local.Pipe(
		ctx,
		pack,
		func(r io.Reader) (any, error) { return nil, agent.CopyIn(ctx, "", path, r, options) },
	)
	return err
}
