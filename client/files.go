package client

import (
	"context"
	"io"
	"io/fs"

	"github.com/kosa8-vmm/kosa8/internal/api/local"
	"github.com/kosa8-vmm/kosa8/internal/api/wire"
	"github.com/kosa8-vmm/kosa8/internal/workspace"
)

// ReadFile copies a regular file to w. As in all calls on files, a relative guest path is under /workspace. The guest
// decides how much it sends, so w should have a limit.
func (s *Sandbox) ReadFile(ctx context.Context, path string, w io.Writer) error {
	return only(transfer(ctx, s.client, wire.ReadFile, s.Name(), wire.PathRequest{Path: path}, streams{stdout: w}))
}

// WriteFile replaces a file in one step, and makes its parent folders. Mode 0 keeps the old mode, or else is 0644.
func (s *Sandbox) WriteFile(ctx context.Context, path string, r io.Reader, mode fs.FileMode) error {
	request := wire.WriteRequest{PathRequest: wire.PathRequest{Path: path}, Mode: mode}
	return only(transfer(ctx, s.client, wire.WriteFile, s.Name(), request, streams{inputs: []producer{from(r)}}))
}

// Stat describes a file, following links.
func (s *Sandbox) Stat(ctx context.Context, path string) (FileInfo, error) {
	return call(ctx, s.client, wire.Stat, s.Name(), wire.PathRequest{Path: path})
}

// Upload unpacks a tar archive at a path in the guest, by the rules of CopyIn.
func (s *Sandbox) Upload(ctx context.Context, path string, tar io.Reader) error {
	return s.upload(ctx, path, from(tar))
}

func (s *Sandbox) upload(ctx context.Context, path string, tar producer) error {
	with := streams{inputs: []producer{tar}}
	return only(transfer(ctx, s.client, wire.Upload, s.Name(), wire.PathRequest{Path: path}, with))
}

// Download writes a tar archive of a file or folder. It comes from the guest, so unpack it with distrust.
func (s *Sandbox) Download(ctx context.Context, path string, tar io.Writer) error {
	return only(transfer(ctx, s.client, wire.Download, s.Name(), wire.PathRequest{Path: path}, streams{stdout: tar}))
}

// CopyIn copies a file or folder to the guest with its modes, links and times. As with docker cp, a source that
// ends in "/." stands for its contents, and a destination that is a folder receives the source inside it.
func (s *Sandbox) CopyIn(ctx context.Context, hostPath, guestPath string) error {
	return s.upload(ctx, guestPath, pack(hostPath))
}

// CopyOut is the reverse of CopyIn. It writes nothing outside hostPath, and returns the names of what it left out:
// special files, and .git folders.
func (s *Sandbox) CopyOut(ctx context.Context, guestPath, hostPath string) (skipped []string, err error) {
	result, err := local.Pipe(ctx,
		func(ctx context.Context, w io.Writer) error { return s.Download(ctx, guestPath, w) },
		func(r io.Reader) ([]string, error) {
			return workspace.Receive(r, guestPath, hostPath, workspace.Limits{})
		})
	return result, typed(err)
}
