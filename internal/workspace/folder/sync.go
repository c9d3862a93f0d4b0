package folder

import (
	"cmp"
	"context"
	"io"
	"path"
	"path/filepath"
	"slices"

	"github.com/kosa8-vmm/kosa8/internal/api/local"
	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/termtext"
	"github.com/kosa8-vmm/kosa8/internal/workspace"
)

// Sync does the work of Sandbox.Sync.
func Sync(ctx context.Context, box Sandbox, dir string, o types.SyncOptions) (types.SyncResult, error) {
	s := syncing{box: box, result: types.SyncResult{Changes: []types.Change{}}}
	defer s.update.Close()
	if err := s.run(ctx, dir, o); err != nil {
		return types.SyncResult{}, hostError(err)
	}
	return s.result, nil
}

type syncing struct {
	box Sandbox
	*listing
	survey workspace.Survey
	update workspace.ChangeSet
	result types.SyncResult
}

// source returns the folder to read, and what the sandbox knows of it.
func source(ctx context.Context, box Sandbox, dir string) (_ string, origin types.Origin, err error) {
	if dir != "" {
		if dir, err = Resolve(dir); err != nil {
			return "", origin, err
		}
	}
	if origin, err = box.Origin(ctx, Name(dir)); err != nil || dir != "" {
		return dir, origin, err
	}
	if origin.Dir == "" {
		return "", origin, fault.New(fault.Invalid,
			"sandbox %s does not know which folder it came from: name the folder to sync", box.Name())
	}
	// Through a link that has taken its place, another folder would be sent unasked.
	if !isPlainFolder(origin.Dir) {
		return "", origin, fault.New(
			fault.NotFound,
			"the copy came from %s, which is no longer a folder here: name the folder to sync",
			termtext.Name(origin.Dir),
		)
	}
	return origin.Dir, origin, nil
}

func (s *syncing) run(ctx context.Context, dir string, o types.SyncOptions) error {
	dir, origin, err := source(ctx, s.box, dir)
	if err := cmp.Or(CheckExclude(o.Exclude), err); err != nil {
		return err
	}
	patterns, err := exclusions(dir, AddPatterns(origin.Exclude, o.Exclude))
	if err != nil {
		return err
	}
	if s.listing, err = list(ctx, dir, workspace.Exclude(patterns)); err != nil {
		return err
	}
	tokens, err := s.tokens()
	if err != nil {
		return err
	}
	elsewhere := otherFolder(origin, dir)
	s.result.Dir, s.result.Warnings = dir, append(elsewhere, s.warnings...)
	s.update.Fingerprint = s.fingerprint(tokens, patterns, origin.Applies)
	survey := func(ctx context.Context, w io.Writer) error { return s.box.Survey(ctx, s.update.Fingerprint, w) }
	if s.survey, err = local.Pipe(ctx, survey, workspace.ReadSurvey); err != nil || s.survey.UpToDate {
		return err
	}
	if len(elsewhere) > 0 && len(s.survey.Tokens) > 0 &&
		!slices.ContainsFunc(s.paths, func(path string) bool { return s.survey.Tokens[path] != workspace.Absent }) {
		return fault.New(fault.Invalid, "nothing was written: %s. They have no file in common, so a sync would delete "+
			"all of the sandbox's; to add a folder, use kosa8 sandbox cp", elsewhere[0])
	}
	if err := s.planFiles(ctx, tokens); err != nil {
		return err
	}
	if err := inTemp(func(temp string) error { return s.planCommits(ctx, temp) }); err != nil {
		return err
	}
	send := func(_ context.Context, w io.Writer) error { return s.update.Send(w) }
	_, err = local.Pipe(ctx, send, func(r io.Reader) (any, error) {
		return nil, s.box.Update(ctx, types.UpdateRequest{Folder: Name(dir), Exclude: o.Exclude}, r)
	})
	return err
}

// AddPatterns puts the added patterns last, where they decide, and keeps each once.
func AddPatterns(patterns, added []string) []string {
	return append(
		slices.DeleteFunc(slices.Clone(patterns), func(p string) bool { return slices.Contains(added, p) }),
		added...)
}

// planFiles looks at each file that has changed on the host since the baseline, or that was applied to it.
func (s *syncing) planFiles(ctx context.Context, tokens []workspace.Token) error {
	host, err := workspace.OpenFolder(s.dir)
	if err != nil {
		return err
	}
	defer host.Close()
	wanted, listed := workspace.Wanted{}, map[string]workspace.Token{}
	for i, path := range s.paths {
		listed[path] = tokens[i]
		if (tokens[i] != s.survey.Tokens[path] || tokens[i] == workspace.Unsure) && workspace.IsWork(path) {
			wanted[path] = workspace.Always
		}
	}
	// A file that is there but not listed is ignored on the host.
	concerns := func(path string) bool {
		if _, isListed := listed[path]; isListed || s.excluded.Covers(path, false) {
			return isListed
		}
		token, err := host.Token(path)
		return err == nil && token == workspace.Absent
	}
	for path := range s.survey.Tokens {
		if _, isListed := listed[path]; !isListed && concerns(path) {
			wanted[path] = workspace.Always
		}
	}
	request := types.HandoverRequest{Folder: Name(s.dir), Scope: types.ScopeWanted}
	return s.box.Handover(ctx, request, wanted, func(set *workspace.ChangeSet) (bool, error) {
		var conflicts []string
		for _, c := range set.Changes {
			if !concerns(c.Path) {
				continue
			}
			var ours *workspace.File
			var err error
			if listed[c.Path] != workspace.Absent { // or the guest would choose what is read
				ours, err = host.Read(c.Path, &s.update)
			}
			var agreed bool
			if err == nil {
				agreed, err = s.planFile(c, ours, listed[c.Path])
			}
			if err != nil {
				return false, err
			}
			if !agreed {
				conflicts = append(conflicts, c.Path)
			}
		}
		if conflicts != nil {
			return false, workspace.SyncConflict(conflicts)
		}
		return false, nil
	})
}

// planFile reports false if both sides have changed a file, and differently.
func (s *syncing) planFile(c workspace.Change, host *workspace.File, token workspace.Token) (agreed bool, _ error) {
	base, sandbox := c.Old, c.New
	if c.HostKnown {
		base = c.Host
	}
	var failure error
	is := func(relation func(a, b *workspace.File) (bool, error), a, b *workspace.File) bool {
		holds, err := relation(a, b)
		failure = cmp.Or(failure, err)
		return holds
	}
	result := host
	switch {
	case is(workspace.Identical, base, sandbox), is(workspace.Identical, host, sandbox):
	case is(workspace.Same, base, host):
		// The sandbox's change stays. Permissions that only the host has changed, or its umask, must not count as
		// another.
		if result = sandbox; sandbox != nil && base != nil && sandbox.Mode == base.Mode {
			result = sandbox.WithMode(host.Mode)
		}
	case !is(workspace.Same, host, sandbox):
		return false, failure
	}
	change := workspace.Change{Path: c.Path, Host: host, HostKnown: true}
	if host != nil {
		change.Token = token
	}
	if !is(workspace.Identical, sandbox, result) {
		// The handed-over contents do not outlast the call.
		var err error
		if change.Old, err = s.update.Copy(sandbox); err == nil && result != host {
			result = change.Old.WithMode(result.Mode)
		}
		change.New, failure = result, cmp.Or(failure, err)
		s.result.Changes = append(
			s.result.Changes,
			types.Change{Path: c.Path, Change: string(workspace.KindOf(sandbox, result))},
		)
	}
	s.update.Changes = append(s.update.Changes, change)
	return true, failure
}

func (s *syncing) planCommits(ctx context.Context, temp string) error {
	for _, repo := range s.repos {
		if s.excluded.Covers(join(repo.at, ".git"), true) {
			continue
		}
		guest := guestRepository{s.box, path.Join(s.survey.Dir, repo.at)}
		update, err := repo.Update(ctx, temp, guest, within(s.excluded, repo.at))
		if err != nil {
			return err
		}
		if update.Warning != "" {
			s.result.Warnings = append(s.result.Warnings, termtext.Name(path.Join(s.dir, repo.at))+": "+update.Warning)
		}
		if update.Moved && repo.at == "" {
			s.result.Commit = repo.Head
		}
		planned := map[string]bool{} // two object stores may have one file
		for _, part := range update.Parts {
			if part.IsFolder || planned[part.Name] {
				continue
			}
			planned[part.Name] = true
			change := workspace.Change{Path: path.Join(repo.at, ".git", part.Name)}
			if change.New, err = s.read(part.Path); err != nil {
				return err
			}
			if old := update.Old[part.Name]; old != nil {
				change.Old = workspace.FileOf(0o644, old)
			}
			s.update.Changes = append(s.update.Changes, change)
		}
	}
	return nil
}

func (s *syncing) read(file string) (*workspace.File, error) {
	folder, err := workspace.OpenFolder(filepath.Dir(file))
	if err != nil {
		return nil, err
	}
	defer folder.Close()
	return folder.Read(filepath.Base(file), &s.update)
}
