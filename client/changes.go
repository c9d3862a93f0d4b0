package client

import (
	"cmp"
	"context"
	"io"

	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/api/wire"
	"github.com/kosa8-vmm/kosa8/internal/workspace"
	"github.com/kosa8-vmm/kosa8/internal/workspace/folder"
)

// Diff lists what has changed in the first folder that Create copied in, or else in /workspace, since the copy or the
// last Sync.
func (s *Sandbox) Diff(ctx context.Context, options DiffOptions) ([]Change, error) {
	return call(ctx, s.client, wire.Diff, s.Name(), options)
}

// Patch writes Diff's changes as a patch that git apply takes.
func (s *Sandbox) Patch(ctx context.Context, options DiffOptions, w io.Writer) error {
	return only(transfer(ctx, s.client, wire.Patch, s.Name(), options, streams{stdout: w}))
}

// Compare is Diff and Patch from one reading, with counts of lines and a digest. It can also take part of the changes,
// or compare two sandboxes.
func (s *Sandbox) Compare(ctx context.Context, options CompareOptions) (Comparison, error) {
	request := wire.CompareRequest{CompareOptions: options, SendPatch: options.Patch != nil}
	return transfer(ctx, s.client, wire.Compare, s.Name(), request, streams{stdout: options.Patch})
}

// Apply writes Diff's changes to a folder on this host, and returns those that it made. The daemon remembers them, so
// that a later Apply brings the next change or an undo. If any of those files has also changed here, it fails with
// conflict, names them, and writes nothing.
func (s *Sandbox) Apply(ctx context.Context, dir string, options ApplyOptions) ([]Change, error) {
	result, err := s.ApplyWith(ctx, dir, ApplyRequest{All: options.All, DryRun: options.DryRun})
	return result.Changes, err
}

// ApplyWith is Apply with all its options, and with its warnings.
func (s *Sandbox) ApplyWith(ctx context.Context, dir string, request ApplyRequest) (ApplyResult, error) {
	result, err := folder.Apply(ctx, remoteFolder{s}, dir, request)
	return result, typed(err)
}

// Sync brings the changes and new commits of a folder on this host into the sandbox; an empty dir is the folder that
// was copied. If a file has changed on both sides, it fails with conflict, names them, and writes nothing.
func (s *Sandbox) Sync(ctx context.Context, dir string, options SyncOptions) (SyncResult, error) {
	result, err := folder.Sync(ctx, remoteFolder{s}, dir, options)
	return result, typed(err)
}

// remoteFolder is folder.Sandbox by way of the daemon.
type remoteFolder struct{ *Sandbox }

func (f remoteFolder) Origin(ctx context.Context, dir string) (types.Origin, error) {
	return call(ctx, f.client, wire.Origin, f.Name(), wire.OriginRequest{Folder: dir})
}

func (f remoteFolder) Survey(ctx context.Context, fingerprint string, w io.Writer) error {
	request := wire.SurveyRequest{Fingerprint: fingerprint}
	return only(transfer(ctx, f.client, wire.Survey, f.Name(), request, streams{stdout: w}))
}

func (f remoteFolder) Update(ctx context.Context, request types.UpdateRequest, changes io.Reader) error {
	return only(transfer(ctx, f.client, wire.Update, f.Name(), request, streams{inputs: []producer{from(changes)}}))
}

func (f remoteFolder) Handover(ctx context.Context, request types.HandoverRequest, wanted workspace.Wanted,
	use func(*workspace.ChangeSet) (bool, error)) error {
	files, received := io.Pipe()
	defer files.Close()
	var failure error
	ask := func(w io.Writer) error { return workspace.WriteWanted(w, wanted) }
	// The daemon waits for this input, and so can tell a client that wrote the files from one that died.
	answer := func(w io.Writer) error {
		set, err := workspace.ReadChanges(files, workspace.Limits{})
		if files.Close(); err != nil {
			return err
		}
		defer set.Close()
		var applied bool
		if applied, failure = use(set); applied && failure == nil {
			_, err = io.WriteString(w, wire.Applied)
		}
		return err
	}
	stream, err := open(ctx, f.client, wire.Handover, f.Name(), request,
		streams{inputs: []producer{ask, answer}, stdout: received})
	if err != nil {
		return err
	}
	sent := stream.sendInputs()
	err = stream.wait(new(wire.None))
	received.Close()
	<-sent // even after ctx has ended, as the folder may be half written
	return cmp.Or(failure, err)
}
