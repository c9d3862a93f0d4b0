package sandbox

import (
	"cmp"
	"context"
	"io"
	"io/fs"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/guest"
	"github.com/kosa8-vmm/kosa8/internal/workspace"
)

// FileInfo describes a file in a sandbox.
type FileInfo struct {
	Size     int64       `json:"size"`
	Mode     fs.FileMode `json:"mode"`
	IsDir    bool        `json:"is_dir"`
	Modified time.Time   `json:"modified"`
}

// ReadFile copies a regular file to w. As in all calls on files, the path is as the main container sees it, and a
// relative one is under /workspace. The guest decides how much it sends, so w should have a limit.
func (s *Sandbox) ReadFile(ctx context.Context, path string, w io.Writer) error {
	return s.stream(ctx, func(ctx context.Context, agent *guest.Client) error { return agent.ReadFile(ctx, "", path, w) })
}

// WriteFile replaces a file in one step, and makes its parent folders. Mode 0 keeps the old mode, or else is 0644.
func (s *Sandbox) WriteFile(ctx context.Context, path string, r io.Reader, mode fs.FileMode) error {
	return s.stream(ctx, func(ctx context.Context, agent *guest.Client) error { return agent.WriteFile(ctx, "", path, mode, r) })
}

// Stat describes a file, following links.
func (s *Sandbox) Stat(ctx context.Context, path string) (info FileInfo, err error) {
	err = s.ask(ctx, func(ctx context.Context, agent *guest.Client) error {
		found, err := agent.Stat(ctx, "", path)
		info = FileInfo{found.Size, found.Mode, found.Mode.IsDir(), found.ModTime}
		return err
	})
	return info, err
}

// Upload unpacks a tar archive at a path in the guest, by the rules of CopyIn.
func (s *Sandbox) Upload(ctx context.Context, path string, tar io.Reader) error {
	return s.stream(ctx, func(ctx context.Context, agent *guest.Client) error {
		return agent.CopyIn(ctx, "", path, tar, guest.CopyOptions{Parents: true})
	})
}

// Download writes a tar archive of a file or folder. It comes from the guest, so unpack it with distrust.
func (s *Sandbox) Download(ctx context.Context, path string, tar io.Writer) error {
	return s.stream(ctx, func(ctx context.Context, agent *guest.Client) error { return agent.CopyOut(ctx, "", path, tar) })
}

// CopyIn copies a file or folder to the guest with its modes, links and times. As with docker cp, a source that
// ends in "/." stands for its contents, and a destination that is a folder receives the source inside it.
func (s *Sandbox) CopyIn(ctx context.Context, hostPath, guestPath string) error {
	return s.stream(ctx, func(ctx context.Context, agent *guest.Client) error {
		return sendPath(ctx, agent, hostPath, guestPath, guest.CopyOptions{Parents: true})
	})
}

// CopyOut is the reverse of CopyIn. It writes nothing outside hostPath, and returns the names of what it left
// out: special files, and .git folders, whose hooks the host would run.
func (s *Sandbox) CopyOut(ctx context.Context, guestPath, hostPath string) (skipped []string, err error) {
	download := func(ctx context.Context, w io.Writer) error { return s.Download(ctx, guestPath, w) }
	err = pipe(ctx, download, func(r io.Reader) (err error) {
		skipped, err = workspace.Receive(r, guestPath, hostPath, workspace.Limits{})
		return err
	})
	return skipped, err
}

func sendPath(ctx context.Context, agent *guest.Client, hostPath, guestPath string, options guest.CopyOptions) error {
	return pipe(ctx, func(_ context.Context, w io.Writer) error { return workspace.Pack(w, hostPath) },
		func(r io.Reader) error { return agent.CopyIn(ctx, "", guestPath, r, options) })
}

// pipe connects a producer to a consumer, and returns the error of whichever failed first.
// If the consumer ends first, the producer's context does too.
func pipe(ctx context.Context, produce func(context.Context, io.Writer) error, consume func(io.Reader) error) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	r, w := io.Pipe()
	var failure error
	produced := make(chan struct{})
	go func() {
		failure = produce(ctx, w)
		close(produced)
		w.CloseWithError(failure)
	}()
	consumed := consume(r)
	select {
	case <-produced:
		return cmp.Or(failure, consumed)
	default:
		// What the producer says from here on only echoes the closed pipe.
		cancel()
		r.Close()
		<-produced
		return consumed
	}
}
