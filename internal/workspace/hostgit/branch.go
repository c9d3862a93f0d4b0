package hostgit

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"maps"
	"path"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/workspace"
)

// BranchOptions describe a branch to make from a sandbox's work.
type BranchOptions struct {
	Name, Message string
	Files         *workspace.ChangeSet // every file of the sandbox that git does not ignore
	Excluded      Excluded
	DryRun        bool
}

// A Branch is what was made.
type Branch struct {
	Commit   string
	Commits  int                // that are new to the repository
	Changes  []workspace.Change // since the commit that the sandbox started from; only Path and Kind are set
	Warnings []string
}

// CheckBranch refuses a name that a new branch cannot have.
func (r *Repo) CheckBranch(ctx context.Context, name string) error {
	ref := "refs/heads/" + name
	_, valid, err := r.git.ask(ctx, "check-ref-format", ref)
	if err != nil {
		return err
	}
	if !valid || name[0] == '-' || name == "HEAD" {
		return fault.New(fault.Invalid, "%.200q is not a name that git allows for a branch", name)
	}
	if _, exists, err := r.git.ask(ctx, "show-ref", "--verify", "-q", ref); !exists && ref != r.ref {
		return err
	}
	return fault.New(fault.Exists, "the branch %.200q exists already: choose another name, or delete it first", name)
}

// Branch puts a sandbox's commits, and any uncommitted rest, on a new branch. Only objects and that one ref are
// written.
func (r *Repo) Branch(ctx context.Context, temp string, g Guest, o BranchOptions) (b Branch, _ error) {
	v := newVisit(g)
	n := v.note(ctx)
	_, head := v.head(ctx)
	index, _ := workspace.ParseGitIndex(v.file(ctx, "index"))
	if v.file(ctx, "HEAD") == nil && (v.err == nil || fault.CodeOf(v.err) == fault.Invalid) {
		return b, fault.New(
			fault.NotFound,
			"the sandbox's folder has no git repository; kosa8 sync gives it the host's",
		)
	}
	s, err := r.newScratch(temp)
	if err := cmp.Or(v.err, err); err != nil {
		return b, err
	}
	bases, err := s.bases(ctx, n)
	if err != nil {
		return b, err
	}
	tips, err := r.git.output(ctx, "", "for-each-ref", "--format=%(objectname)")
	if err != nil {
		return b, err
	}
	known, shared := slices.AppendSeq(strings.Fields(tips+r.Head), maps.Values(bases)), slices.Collect(maps.Keys(bases))
	if r.prefix == "" {
		shared = known
	}
	if head != "" {
		if err := s.fetch(ctx, g, head, shared); err != nil {
			return b, err
		}
	}
	if b.Commit, err = s.commitRest(ctx, head, index, o, &b); err != nil {
		return b, err
	}
	if b.Changes, err = s.changesSince(ctx, n.Base, b.Commit); err != nil {
		return b, err
	}
	if r.prefix != "" {
		if b.Commit, err = s.replay(ctx, b.Commit, bases); err != nil {
			return b, err
		}
	}
	count, err := s.line(ctx, walk(b.Commit, known), "rev-list", "--count", "--stdin")
	if b.Commits, _ = strconv.Atoi(count); err != nil || o.DryRun {
		return b, err
	}
	if b.Commits > 0 {
		if err := s.deliver(ctx, b.Commit, known); err != nil {
			return b, err
		}
	}
	// The empty value makes git refuse a branch that has appeared meanwhile.
	_, err = r.git.output(ctx, "", "update-ref", "-m", "kosa8 apply", "refs/heads/"+o.Name, b.Commit, "")
	return b, err
}

// deliver copies to the repository what the commit leads to, and nothing else that the sandbox sent.
func (s *scratch) deliver(ctx context.Context, commit string, known []string) error {
	reader, writer := io.Pipe()
	var both errgroup.Group
	both.Go(func() error {
		err := s.stream(ctx, strings.NewReader(walk(commit, known)), writer, "pack-objects", "-q", "--revs", "--stdout")
		writer.Close()
		return err
	})
	both.Go(func() error {
		defer reader.Close()
		return s.git.stream(ctx, reader, nil, "index-pack", "--stdin")
	})
	return both.Wait()
}

// commitRest commits the sandbox's files as git add -A would, unless head has them all.
func (s *scratch) commitRest(ctx context.Context, head string, index []workspace.IndexEntry, o BranchOptions,
	b *Branch) (string, error) {
	if _, err := s.output(ctx, "", "read-tree", cmp.Or(head, "--empty")); err != nil {
		return "", err
	}
	before, err := s.line(ctx, "", "write-tree", "--missing-ok")
	if err == nil {
		err = s.stage(ctx, index, o, b)
	}
	if err != nil {
		return "", err
	}
	tree, err := s.line(ctx, "", "write-tree", "--missing-ok")
	if err != nil || tree == before && head != "" {
		return head, err
	}
	text := "tree " + tree + "\n"
	if head != "" {
		text += "parent " + head + "\n"
	}
	for _, role := range []string{"author", "committer"} {
		who, err := s.git.line(ctx, "", "var", "GIT_"+strings.ToUpper(role)+"_IDENT")
		if err != nil {
			return "", fault.New(fault.Invalid, "the sandbox has uncommitted changes, and git has no name to commit "+
				"them under: set user.name and user.email with git config")
		}
		text += role + " " + who + "\n"
	}
	return s.writeCommit(ctx, text+"\n"+strings.TrimSpace(o.Message)+"\n")
}

// stage writes the sandbox's files to the scratch work tree, and from there to its index.
func (s *scratch) stage(ctx context.Context, index []workspace.IndexEntry, o BranchOptions, b *Branch) error {
	listed, err := s.output(ctx, "", "ls-files", "-z", "--stage", "-v")
	if err != nil {
		return err
	}
	committed, elsewhere := parseEntries(listed), map[string]bool{}
	for _, e := range slices.Concat(committed, index) {
		elsewhere[e.Path] = elsewhere[e.Path] || e.Mode == GitlinkMode || e.SkipWorktree && o.Files.Find(e.Path) == nil
	}
	var gone, present, leftOut []string
	var files workspace.ChangeSet
	for _, c := range o.Files.Changes {
		if s.inOtherRepository(c.Path, elsewhere) {
			if c.Kind != "" {
				leftOut = append(leftOut, c.Path)
			}
		} else if c.New != nil {
			files.Changes, present = append(
				files.Changes,
				workspace.Change{Path: c.Path, New: c.New},
			), append(
				present,
				c.Path,
			)
		}
	}
	for _, e := range committed {
		if files.Find(e.Path) == nil && !elsewhere[e.Path] && !o.Excluded(e.Path, false) {
			gone = append(gone, e.Path)
		}
	}
	if _, err := files.Apply(s.dir, workspace.ApplyOptions{}); err != nil {
		return err
	}
	// Without its filter, such a file would be committed in another form: unencrypted, or outside large file storage.
	filters, err := s.output(ctx, ended(present, "\x00"), "check-attr", "-z", "--stdin", "filter")
	if err != nil {
		return err
	}
	present = nil
	for answer := range slices.Chunk(records(filters), 3) {
		if path, filter := answer[0], answer[len(answer)-1]; filter == "unspecified" || filter == "unset" {
			present = append(present, path)
		} else if o.Files.Find(path).Kind != "" {
			leftOut = append(leftOut, path)
		}
	}
	if leftOut != nil {
		b.Warnings = append(
			b.Warnings,
			fmt.Sprintf("uncommitted changes to %s are not on the branch, as they are in a "+
				"submodule or need a git filter; bring them with kosa8 apply", workspace.Names(leftOut)),
		)
	}
	if _, err := s.output(ctx, ended(gone, "\x00"), "update-index", "-z", "--force-remove", "--stdin"); err != nil {
		return err
	}
	_, err = s.output(ctx, ended(present, "\x00"), "update-index", "-z", "--add", "--replace", "--stdin")
	return err
}

// inOtherRepository reports whether a folder above a file is a submodule, or a repository on the host.
func (s *scratch) inOtherRepository(file string, known map[string]bool) bool {
	folder := path.Dir(file)
	if folder == "." {
		return false
	}
	if _, checked := known[folder+"/"]; !checked {
		known[folder+"/"] = known[folder] || IsTop(s.git.dir+"/"+folder) || s.inOtherRepository(folder, known)
	}
	return known[folder+"/"]
}

func (s *scratch) changesSince(ctx context.Context, base, commit string) (changes []workspace.Change, err error) {
	if s.has(ctx, base) {
		base, err = s.inSandbox(ctx, base)
	} else {
		base, err = s.emptyTree(ctx)
	}
	if err != nil {
		return nil, err
	}
	out, err := s.output(ctx, "", "diff-tree", "-r", "-z", "--name-status", base, commit)
	for pair := range slices.Chunk(records(out), 2) {
		kind := map[string]workspace.Kind{"A": workspace.Added, "D": workspace.Deleted}[pair[0]]
		changes = append(changes, workspace.Change{Path: pair[len(pair)-1], Kind: cmp.Or(kind, workspace.Modified)})
	}
	return changes, err
}
