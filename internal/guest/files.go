package guest

import (
	"context"
	"io"
	"io/fs"
	"path"
	"strings"

	"github.com/kosa8-vmm/kosa8/internal/guest/agentproto"
)

func target(id, path string) agentproto.Target { return agentproto.Target{Container: id, Path: path} }

// ReadFile writes a regular file to w, whose error ends the call. Here and in the other file calls, a path is as the
// container sees it, and a relative one starts at Workspace.
func (c *Client) ReadFile(ctx context.Context, container, path string, w io.Writer) error {
	return c.call(ctx, exchange{op: agentproto.OpReadFile, request: new(target(container, path)), data: w})
}

// WriteFile replaces a file in one step, and makes its missing parents. What is new belongs to the container's user.
// A zero mode keeps the file's own, or is 0644 for a new one.
func (c *Client) WriteFile(ctx context.Context, container, path string, mode fs.FileMode, r io.Reader) error {
	if r == nil {
		r = strings.NewReader("")
	}
	request := agentproto.WriteFile{Target: target(container, path), Mode: mode}
	return c.call(ctx, exchange{op: agentproto.OpWriteFile, request: &request, upload: r})
}

// Stat describes a file, following links.
func (c *Client) Stat(ctx context.Context, container, path string) (FileInfo, error) {
	var info FileInfo
	err := c.call(ctx, exchange{op: agentproto.OpStat, request: new(target(container, path)), reply: &info})
	if err != nil {
		return FileInfo{}, err
	}
	if info.Size < 0 {
		return FileInfo{}, violation("it reports a negative size")
	}
	return info, nil
}

// CopyOptions adjusts CopyIn.
type CopyOptions struct {
	// Parents makes the destination's missing parents.
	Parents bool
	// Baseline makes the destination, as copied, what Diff compares with. The archive must hold a folder's contents,
	// and go to the main container.
	Baseline bool
}

// CopyIn unpacks a tar archive at dst, keeping modes, links and times. The files belong to the container's user.
func (c *Client) CopyIn(ctx context.Context, container, dst string, tar io.Reader, o CopyOptions) error {
	request := agentproto.CopyIn{Target: target(container, dst), Parents: o.Parents, Baseline: o.Baseline}
	return c.call(ctx, exchange{op: agentproto.OpCopyIn, request: &request, upload: tar})
}

// CopyOut writes a tar archive of src, or of its contents if src ends in "/.". The guest chooses every byte of it.
func (c *Client) CopyOut(ctx context.Context, container, src string, tar io.Writer) error {
	return c.call(ctx, exchange{op: agentproto.OpCopyOut, request: new(target(container, src)), data: tar})
}

// Diff writes a stream of the differences between the folder that was copied with a baseline and that baseline. If
// none was, it compares Workspace with an empty folder.
func (c *Client) Diff(ctx context.Context, o DiffOptions, w io.Writer) error {
	return c.call(ctx, exchange{op: agentproto.OpDiff, request: &o, data: w})
}

// DiffWanted is Diff in detail, and with the files that a workspace.WriteWanted stream names.
func (c *Client) DiffWanted(ctx context.Context, o DiffOptions, wanted io.Reader, w io.Writer) error {
	return c.call(ctx, exchange{op: agentproto.OpDiffWanted, request: &o, upload: wanted, data: w})
}

// Survey writes a stream for workspace.ReadSurvey.
func (c *Client) Survey(ctx context.Context, fingerprint string, w io.Writer) error {
	return c.call(
		ctx,
		exchange{op: agentproto.OpSurvey, request: &agentproto.Survey{Fingerprint: fingerprint}, data: w},
	)
}

// Update has the guest carry out workspace.Update.
func (c *Client) Update(ctx context.Context, edition uint64, changes io.Reader) error {
	return c.call(
		ctx,
		exchange{op: agentproto.OpUpdate, request: &agentproto.Update{Edition: edition}, upload: changes},
	)
}

// Changes lists up to limit of the files in Workspace and the container's root that changed since a Wake with
// TrackChanges. Those that git ignores come last. Its cost follows the number of changes, not of files.
func (c *Client) Changes(ctx context.Context, container string, limit int) (_ []Change, truncated bool, err error) {
	var list agentproto.ChangeList
	request := agentproto.ListChanges{Container: container, Limit: limit}
	err = c.call(ctx, exchange{op: agentproto.OpChanges, request: &request, reply: &list})
	if err != nil {
		return nil, false, err
	}
	if len(list.Changes) > max(limit, 0) {
		return nil, false, violation("it lists %d changes when asked for %d", len(list.Changes), limit)
	}
	for _, change := range list.Changes {
		if !validChange(change) {
			return nil, false, violation("it lists an impossible change")
		}
	}
	return list.Changes, list.Truncated, nil
}

func validChange(c agentproto.Change) bool {
	known := c.Kind == agentproto.Added || c.Kind == agentproto.Modified || c.Kind == agentproto.Deleted
	rooted := "/" + strings.TrimPrefix(c.Path, "/")
	return known && rooted != "/" && rooted == path.Clean(rooted) && !strings.ContainsRune(rooted, 0)
}

// StopTracking ends the recording that Wake began, and frees the memory that it takes in the guest.
func (c *Client) StopTracking(ctx context.Context) error {
	return c.call(ctx, exchange{op: agentproto.OpStopTracking})
}
