package hostgit

import (
	"bytes"
	"cmp"
	"context"
	"maps"
	"slices"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/workspace"
)

// An Update is what a sandbox's .git needs to follow the host's.
type Update struct {
	Parts   []Part
	Old     map[string][]byte // what a part must still hold, if it is there already
	Moved   bool              // HEAD is put on the host's commit
	Warning string
}

// Update brings the sandbox the host's commit and staged changes. It moves HEAD only if that loses no commit, and
// never touches another branch. Some of its parts are made in temp.
func (r *Repo) Update(ctx context.Context, temp string, g Guest, excluded Excluded) (u Update, err error) {
	v := newVisit(g)
	n := v.note(ctx)
	switch {
	case fault.CodeOf(v.err) == fault.Invalid:
		return Update{
			Warning: "its .git in the sandbox is not a folder, so it gets no commits; remove that .git there",
		}, nil
	case v.err != nil || n.Digest == r.Digest:
		return u, v.err
	case v.file(ctx, "HEAD") == nil:
		// Without a commit it would have empty folders, which a sync does not make.
		if u.Moved = v.err == nil && r.Head != ""; u.Moved {
			u.Parts, v.err = r.Copy(ctx, temp, excluded)
		}
		return u, v.err
	case v.file(ctx, "index.lock") != nil:
		return u, fault.New(fault.Conflict, "nothing was written, as git is at work in the sandbox; "+
			"sync again when it has ended, or if it has crashed remove .git/index.lock there")
	}
	s, err := r.newScratch(temp)
	if err != nil {
		return u, err
	}
	sent := v.file(ctx, sentIndex)
	if n.Version == 0 { // the .git was copied as it was
		if n.Ref, n.Base = v.head(ctx); r.prefix != "" || n.Base != "" && !s.has(ctx, n.Base) {
			u.Warning = "its repository in the sandbox is not one that kosa8 can follow, so it gets no commits; " +
				"remove that .git there to get the host's"
			return u, v.err
		}
		n.Seen, sent = n.Base, v.file(ctx, "index")
	}
	files := map[string][]byte{}
	if err := s.update(ctx, v, n, sent, r.sandboxEntries(excluded), files, &u); err != nil {
		return u, err
	}
	maps.DeleteFunc(files, func(name string, data []byte) bool {
		old := v.file(ctx, name)
		return old != nil && bytes.Equal(old, data)
	})
	if err := cmp.Or(v.err, writeFiles(s.out, files)); err != nil {
		return u, err
	}
	u.Parts, err = partsOf(s.out, ".")
	u.Old = v.read
	return u, err
}

func (s *scratch) update(ctx context.Context, v *visit, n note, sent []byte, entries []workspace.IndexEntry,
	files map[string][]byte, u *Update) error {
	bases, err := s.bases(ctx, n)
	if err != nil {
		return err
	}
	head, err := s.inSandbox(ctx, s.Head)
	if err != nil {
		return err
	}
	next, seen := s.newNote(), ""
	maps.Copy(next.Left, n.Left)
	for theirs, ours := range bases {
		if ours == n.Seen {
			seen = theirs
		}
	}
	if next.Ref, next.Base = n.Ref, n.Base; s.Head != n.Seen || s.ref != n.Ref {
		if ref, follows := s.follow(ctx, v, n, bases); follows {
			if left, commit := v.head(ctx); left != ref {
				next.Left[left] = commit
			}
			maps.Copy(files, headFiles(ref, head))
			next.Ref, next.Base, u.Moved = s.ref, s.Head, head != ""
		} else {
			u.Warning = "the sandbox has commits of its own, so its HEAD stays, " +
				"and the host's changes are staged there. The host's commit is kosa8/host: rebase onto that there, " +
				"or bring them home with kosa8 apply --branch"
		}
	}
	if head != "" {
		files[hostRef] = []byte(head + "\n")
	}
	if s.prefix == "" {
		maps.Copy(files, s.shallowFile(v.file(ctx, "shallow")))
	}
	for name, data := range s.rules {
		// One that was edited in the sandbox stays.
		if old := v.file(ctx, name); next.Rules[name] != n.Rules[name] && (old == nil || hashOf(old) == n.Rules[name]) {
			files[name] = data
		}
	}
	files[noteFile] = next.encode()
	merged, staged, changed := mergeIndexes(sent, v.file(ctx, "index"), entries)
	if changed || n.Version == 0 {
		if files[sentIndex], err = s.writeIndex(ctx, entries); err == nil {
			files["index"], err = s.writeIndex(ctx, merged)
		}
	}
	return cmp.Or(err, s.pack(ctx, head, seen, staged))
}

// follow says whether the sandbox's HEAD can go to the host's commit, and on which branch.
func (s *scratch) follow(ctx context.Context, v *visit, n note, bases map[string]string) (ref string, follows bool) {
	ref, commit := v.head(ctx)
	if commit != "" && bases[commit] == "" && !s.cameHome(ctx, v, commit, n, bases) {
		return "", false
	}
	if ref != n.Ref || ref == s.ref {
		return ref, s.Head != "" || commit == "" // a branch that was made in the sandbox stays checked out
	}
	if s.ref == "" {
		return "", true
	}
	// A subfolder's branch that kosa8 left behind is at a commit that only the note still knows.
	taken := v.resolve(ctx, s.ref)
	return s.ref, taken == "" || s.has(ctx, taken) || n.Left[s.ref] == taken
}

// cameHome reports whether a commit that was made in the sandbox is now in the host's history.
func (s *scratch) cameHome(ctx context.Context, g Guest, commit string, n note, bases map[string]string) bool {
	if s.prefix != "" {
		if s.fetch(ctx, g, commit, slices.Collect(maps.Keys(bases))) != nil {
			return false
		}
		commit, _ = s.replay(ctx, commit, bases) // with none, the answer is no
	}
	// One that is older than the base was checked out on purpose.
	return s.has(ctx, commit) && s.isAncestor(ctx, commit, s.Head) &&
		(!s.has(ctx, n.Base) || !s.isAncestor(ctx, commit, n.Base))
}

// mergeIndexes takes the host's entries at the paths where it has changed them since they were sent, and otherwise
// keeps what the sandbox has staged.
func mergeIndexes(
	sentIndex, guestIndex []byte,
	host []workspace.IndexEntry,
) (merged, staged []workspace.IndexEntry, changed bool) {
	byPath := func(entries []workspace.IndexEntry) map[string][]workspace.IndexEntry {
		paths := map[string][]workspace.IndexEntry{}
		for _, e := range entries {
			paths[e.Path] = append(paths[e.Path], e)
		}
		return paths
	}
	sent, _ := workspace.ParseGitIndex(sentIndex)
	guest, whole := workspace.ParseGitIndex(guestIndex)
	if !whole {
		guest = sent
	}
	before, now := byPath(sent), byPath(host)
	same := func(e workspace.IndexEntry) bool { return slices.Equal(before[e.Path], now[e.Path]) }
	staged = slices.DeleteFunc(slices.Clone(host), same)
	kept := slices.DeleteFunc(slices.Clone(guest), func(e workspace.IndexEntry) bool { return !same(e) })
	return append(kept, staged...), staged, !slices.Equal(sent, host)
}
