package sandbox

import (
	"context"
	"io"

	"github.com/kosa8-vmm/kosa8/internal/guest"
	"github.com/kosa8-vmm/kosa8/internal/workspace"
	"github.com/kosa8-vmm/kosa8/internal/workspace/patch"
)

// Change is a file that differs.
type Change struct {
	Path    string `json:"path"`
	Change  string `json:"change"`            // added, modified or deleted
	Ignored bool   `json:"ignored,omitempty"` // by git; set only in an Outcome
}

// DiffOptions configure Diff, Patch and ExportChanges.
type DiffOptions struct {
	All bool `json:"all,omitempty"` // include what .gitignore ignores
}

// ApplyOptions configure Apply.
type ApplyOptions struct {
	All    bool `json:"all,omitempty"`
	DryRun bool `json:"dry_run,omitempty"` // check and list, but write nothing
}

// Diff lists what has changed in the first folder that Create copied in, or else in /workspace.
func (s *Sandbox) Diff(ctx context.Context, options DiffOptions) ([]Change, error) {
	set, err := s.changeSet(ctx, guest.DiffOptions{All: options.All})
	if err != nil {
		return nil, err
	}
	defer set.Close()
	return changes(set.Changes), nil
}

// Patch writes Diff's changes as a patch that git apply takes.
func (s *Sandbox) Patch(ctx context.Context, options DiffOptions, w io.Writer) error {
	set, err := s.changeSet(ctx, guest.DiffOptions{All: options.All, Contents: true})
	if err != nil {
		return err
	}
	defer set.Close()
	return patch.Write(w, set)
}

// Apply writes Diff's changes to a folder on the host, and returns those that it made. If any of those files has
// also changed there, it fails with conflict, names them, and writes nothing.
func (s *Sandbox) Apply(ctx context.Context, dir string, options ApplyOptions) ([]Change, error) {
	set, err := s.changeSet(ctx, guest.DiffOptions{All: options.All, Contents: true})
	if err != nil {
		return nil, err
	}
	return apply(set, dir, options.DryRun)
}

// ExportChanges is the first half of Apply, for a folder that another process must write.
func (s *Sandbox) ExportChanges(ctx context.Context, options DiffOptions, w io.Writer) error {
	return s.exportChanges(ctx, guest.DiffOptions{All: options.All, Contents: true}, w)
}

// ApplyChanges is the second half of Apply. It reads what ExportChanges wrote, and does not trust it.
func ApplyChanges(r io.Reader, dir string, dryRun bool) ([]Change, error) {
	set, err := workspace.ReadChanges(r, workspace.Limits{})
	if err != nil {
		return nil, err
	}
	return apply(set, dir, dryRun)
}

// apply closes set.
func apply(set *workspace.ChangeSet, dir string, dryRun bool) ([]Change, error) {
	defer set.Close()
	written, err := set.Apply(dir, workspace.ApplyOptions{DryRun: dryRun})
	return changes(written), err
}

func (s *Sandbox) exportChanges(ctx context.Context, options guest.DiffOptions, w io.Writer) error {
	return s.stream(ctx, func(ctx context.Context, agent *guest.Client) error { return agent.Diff(ctx, options, w) })
}

func (s *Sandbox) changeSet(ctx context.Context, options guest.DiffOptions) (set *workspace.ChangeSet, err error) {
	export := func(ctx context.Context, w io.Writer) error { return s.exportChanges(ctx, options, w) }
	err = pipe(ctx, export, func(r io.Reader) (err error) {
		set, err = workspace.ReadChanges(r, workspace.Limits{})
		return err
	})
	if err != nil && set != nil {
		s.m.note("discard changes", set.Close())
	}
	return set, err
}

func changes(from []workspace.Change) []Change {
	list := make([]Change, len(from))
	for i, c := range from {
		list[i] = Change{Path: c.Path, Change: string(c.Kind)}
	}
	return list
}
