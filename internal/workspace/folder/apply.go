package folder

import (
	"cmp"
	"context"
	"strings"

	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/termtext"
	"github.com/kosa8-vmm/kosa8/internal/workspace"
	"github.com/kosa8-vmm/kosa8/internal/workspace/hostgit"
)

// Apply does the work of Sandbox.ApplyWith.
func Apply(ctx context.Context, box Sandbox, dir string, r types.ApplyRequest) (types.ApplyResult, error) {
	paths, err := workspace.ParsePathspec(r.Paths)
	switch {
	case err != nil:
	case r.Branch != "" && (r.All || r.Merge || r.Markers || len(r.Paths) > 0):
		err = fault.New(fault.Invalid, "a branch gets the sandbox's commits as they are, "+
			"so it cannot go with paths, merging or ignored files")
	case r.Branch == "" && r.Message != "":
		err = fault.New(fault.Invalid, "a commit message needs a branch")
	case strings.ContainsRune(r.Branch+r.Message, 0):
		err = fault.New(fault.Invalid, "a branch's name and a commit message cannot contain NUL")
	default:
		dir, err = Resolve(dir)
	}
	if err != nil {
		return types.ApplyResult{}, err
	}
	origin, err := box.Origin(ctx, Name(dir))
	if err != nil {
		return types.ApplyResult{}, err
	}
	a := applying{ApplyRequest: r, box: box, dir: dir, origin: origin, paths: paths}
	a.result = types.ApplyResult{Merged: []string{}, Clashed: []string{}, Warnings: otherFolder(origin, dir)}
	a.request = types.HandoverRequest{Folder: Name(dir), All: r.All, Paths: r.Paths, Expect: r.Expect}
	if r.Branch != "" {
		err = a.toBranch(ctx)
	} else {
		err = box.Handover(ctx, a.request, nil, func(set *workspace.ChangeSet) (bool, error) {
			return !r.DryRun, a.toFiles(ctx, set)
		})
	}
	if err != nil && len(a.result.Warnings) > 0 && fault.CodeOf(err) == fault.Conflict {
		err = fault.New(fault.Conflict, "%w (%s)", err, strings.Join(a.result.Warnings, "; "))
	}
	if err != nil {
		return types.ApplyResult{}, hostError(err)
	}
	return a.result, nil
}

type applying struct {
	types.ApplyRequest
	box     Sandbox
	dir     string
	origin  types.Origin
	paths   workspace.Pathspec
	request types.HandoverRequest
	result  types.ApplyResult
}

func (a *applying) warn(warnings ...string) {
	a.result.Warnings = append(a.result.Warnings, warnings...)
}

func (a *applying) toFiles(ctx context.Context, set *workspace.ChangeSet) (err error) {
	var written []workspace.Change
	write := func(o workspace.ApplyOptions) (err error) {
		o.DryRun, o.Markers = a.DryRun, a.Markers
		written, err = set.Apply(a.dir, o)
		return err
	}
	if a.Merge || a.Markers {
		err = inTemp(func(temp string) error { return write(workspace.ApplyOptions{Merge: hostgit.Merger(ctx, temp)}) })
	} else {
		err = write(workspace.ApplyOptions{})
	}
	a.result.Changes = Listed(written)
	for _, c := range written {
		if c.Merged {
			a.result.Merged = append(a.result.Merged, c.Path)
		}
		if c.Clashed {
			a.result.Clashed = append(a.result.Clashed, c.Path)
		}
	}
	if unused := a.paths.Unused(set.Changes); unused != nil {
		a.warn("nothing has changed at " + workspace.Names(unused) + ", counted from the top of the copied folder")
	}
	if set.Dir == "" && a.origin.Applies > 0 {
		a.warn("this sandbox's guest agent is too old to tell of a change that was undone since the last apply; " +
			"stop and start the sandbox to give it the current one")
	}
	return err
}

func (a *applying) toBranch(ctx context.Context) error {
	repo, err := hostgit.Open(ctx, a.dir, false)
	if err == nil && repo == nil {
		err = fault.New(fault.Invalid, "%s is in no git repository, so it can have no branch", termtext.Name(a.dir))
	}
	if err != nil {
		return err
	}
	patterns, err := exclusions(a.dir, a.origin.Exclude)
	if err := cmp.Or(err, repo.CheckBranch(ctx, a.Branch)); err != nil {
		return err
	}
	options := hostgit.BranchOptions{
		Name: a.Branch, Message: cmp.Or(strings.TrimSpace(a.Message), "Work from sandbox "+a.box.Name()),
		Excluded: workspace.Exclude(patterns).Covers, DryRun: a.DryRun,
	}
	a.request.Scope = types.ScopeEverything
	return a.box.Handover(ctx, a.request, nil, func(set *workspace.ChangeSet) (bool, error) {
		return false, inTemp(func(temp string) error {
			options.Files = set
			made, err := repo.Branch(ctx, temp, guestRepository{a.box, set.Dir}, options)
			a.result.Changes, a.result.Branch = Listed(made.Changes), a.Branch
			a.result.Commit, a.result.Commits = made.Commit, made.Commits
			a.warn(made.Warnings...)
			return err
		})
	})
}
