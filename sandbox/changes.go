package sandbox

import (
	"bytes"
	"cmp"
	"context"
	"io"
	"path"
	"slices"

	"github.com/kosa8-vmm/kosa8/internal/api/local"
	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/guest"
	"github.com/kosa8-vmm/kosa8/internal/workspace"
	"github.com/kosa8-vmm/kosa8/internal/workspace/folder"
	"github.com/kosa8-vmm/kosa8/internal/workspace/patch"
)

const maxSpooled = 64 << 30

// A query asks the guest for files. The zero value asks for the changes, with their contents.
type query struct {
	all, listOnly bool
	scope         workspace.Scope
	wanted        workspace.Wanted
	limits        workspace.Limits
}

// changes returns a set that must be closed. An old agent sends none of the details, and no file that has not changed.
func (s *sandbox) changes(ctx context.Context, q query) (*workspace.ChangeSet, error) {
	options := guest.DiffOptions{All: q.all, Contents: !q.listOnly, Scope: int(q.scope)}
	// A guest has no more to send than the old and the new version of a full disk.
	q.limits.Bytes, q.limits.Spool = cmp.Or(q.limits.Bytes, min(2*s.record().DiskSize, maxSpooled)), &s.m.room
	var wanted bytes.Buffer
	if err := workspace.WriteWanted(&wanted, q.wanted); err != nil {
		return nil, err
	}
	read := func(ask func(context.Context, *guest.Client, io.Writer) error) (*workspace.ChangeSet, error) {
		export := func(ctx context.Context, w io.Writer) error {
			return s.stream(ctx, func(ctx context.Context, agent *guest.Client) error { return ask(ctx, agent, w) })
		}
		return local.Pipe(ctx, export, func(r io.Reader) (*workspace.ChangeSet, error) {
			return workspace.ReadChanges(r, q.limits)
		})
	}
	set, err := read(func(ctx context.Context, agent *guest.Client, w io.Writer) error {
		return agent.DiffWanted(ctx, options, &wanted, w)
	})
	if fault.CodeOf(err) != fault.Incompatible || q.scope != workspace.Changed {
		return set, err
	}
	return read(
		func(ctx context.Context, agent *guest.Client, w io.Writer) error { return agent.Diff(ctx, options, w) },
	)
}

func (s *sandbox) Diff(ctx context.Context, options DiffOptions) ([]Change, error) {
	set, err := s.changes(ctx, query{all: options.All, listOnly: true})
	if err != nil {
		return nil, err
	}
	defer set.Close()
	set.Keep(func(c workspace.Change) bool { return c.Kind != "" })
	return folder.Listed(set.Changes), nil
}

func (s *sandbox) Patch(ctx context.Context, options DiffOptions, w io.Writer) error {
	set, err := s.changes(ctx, query{all: options.All})
	if err != nil {
		return err
	}
	defer set.Close()
	return patch.Write(w, set)
}

func (s *sandbox) ExportChanges(ctx context.Context, options DiffOptions, w io.Writer) error {
	return s.stream(ctx, func(ctx context.Context, agent *guest.Client) error {
		return agent.Diff(ctx, guest.DiffOptions{All: options.All, Contents: true}, w)
	})
}

// ApplyChanges writes to dir what Sandbox.ExportChanges wrote, which it does not trust.
func ApplyChanges(r io.Reader, dir string, dryRun bool) ([]Change, error) {
	set, err := workspace.ReadChanges(r, workspace.Limits{})
	if err != nil {
		return nil, err
	}
	defer set.Close()
	written, err := set.Apply(dir, workspace.ApplyOptions{DryRun: dryRun})
	return folder.Listed(written), err
}

func (s *sandbox) Compare(ctx context.Context, options CompareOptions) (result Comparison, _ error) {
	paths, err := workspace.ParsePathspec(options.Paths)
	if err != nil {
		return result, err
	}
	var set *workspace.ChangeSet
	if options.From == "" {
		set, err = s.changes(ctx, query{all: options.All})
	} else {
		set, err = s.changesFrom(ctx, options.From, query{all: options.All})
	}
	if err != nil {
		return result, err
	}
	defer set.Close()
	set.Keep(func(c workspace.Change) bool { return c.Kind != "" && paths.Picks(c.Path) })
	if result, err = count(ctx, set.Changes); err == nil {
		result.Digest, err = patch.Digest(set.Changes)
	}
	if err == nil && options.Patch != nil {
		err = patch.Write(options.Patch, set)
	}
	return result, err
}

// changesFrom lists what turns another sandbox's files into this one's.
func (s *sandbox) changesFrom(ctx context.Context, name string, q query) (*workspace.ChangeSet, error) {
	handle, err := s.m.Get(name)
	if err != nil {
		return nil, err
	}
	other := inner(handle)
	// Relatives' changes are enough, unless one of them has since had a sync.
	if other.line() != s.line() {
		q.scope = workspace.Everything
	}
	from, to, err := both(ctx, other, s, q)
	if err == nil && q.scope == workspace.Changed && from.Edition != to.Edition {
		from.Close()
		to.Close()
		q.scope = workspace.Everything
		from, to, err = both(ctx, other, s, q)
	}
	if err != nil {
		return nil, err
	}
	return workspace.Between(from, to, q.scope == workspace.Everything)
}

func both(ctx context.Context, a, b *sandbox, q query) (first, second *workspace.ChangeSet, err error) {
	if first, err = a.changes(ctx, q); err != nil {
		return nil, nil, err
	}
	if second, err = b.changes(ctx, q); err != nil {
		first.Close()
	}
	return first, second, err
}

func count(ctx context.Context, changes []workspace.Change) (Comparison, error) {
	result := Comparison{Files: []FileChange{}}
	for _, c := range changes {
		added, removed, binary, err := patch.Count(c)
		if err != nil || ctx.Err() != nil {
			return result, fault.Explain(ctx, cmp.Or(err, ctx.Err()))
		}
		result.Files = append(result.Files, types.FileChange{
			Path: c.Path, Change: string(c.Kind), LinesAdded: added, LinesRemoved: removed, Binary: binary,
		})
		result.LinesAdded, result.LinesRemoved = result.LinesAdded+added, result.LinesRemoved+removed
	}
	return result, nil
}

// maxCounted bounds what explore reads of each branch to count its lines.
const maxCounted = 64 << 20

// branchLines counts what a branch of s has changed since its fork. Changed has its files, or if more only some.
func (s *sandbox) branchLines(
	ctx context.Context,
	b *Sandbox,
	changed []Change,
	more bool,
) (added, removed int, _ error) {
	branch, limits := inner(b), workspace.Limits{Bytes: maxCounted}
	wanted := workspace.Wanted{}
	for _, c := range changed {
		if !c.Ignored {
			wanted[copyTarget(Copy{Guest: c.Path})] = workspace.Always
		}
	}
	// Ignored files come last, so a list that has one has all the others.
	if more && !slices.ContainsFunc(changed, func(c Change) bool { return c.Ignored }) {
		for _, side := range []*sandbox{s, branch} {
			set, err := side.changes(ctx, query{listOnly: true})
			if err != nil {
				return 0, 0, err
			}
			for _, c := range set.Changes {
				wanted[path.Join(set.Dir, c.Path)] = workspace.Always
			}
		}
	}
	if len(wanted) == 0 {
		return 0, 0, nil
	}
	from, to, err := both(ctx, s, branch, query{scope: workspace.NoOthers, wanted: wanted, limits: limits})
	if err != nil {
		return 0, 0, err
	}
	// A file that is absent has only its folder's time.
	forked := branch.created.UnixNano()
	moved := slices.ContainsFunc(from.Changes, func(c workspace.Change) bool {
		return c.Edition > uint64(forked) || c.New != nil && c.Kind != "" && c.Written > forked
	})
	set, err := workspace.Between(from, to, true)
	if err != nil {
		return 0, 0, err
	}
	defer set.Close()
	if moved {
		return 0, 0, fault.New(fault.Conflict, "the parent has changed the same files since the fork")
	}
	result, err := count(ctx, set.Changes)
	return result.LinesAdded, result.LinesRemoved, err
}
