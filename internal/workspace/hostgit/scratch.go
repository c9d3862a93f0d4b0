package hostgit

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"strings"

	"github.com/kosa8-vmm/kosa8/internal/workspace"
)

// A scratch is an empty work tree whose repository borrows a Repo's objects, and runs no filter.
type scratch struct {
	*Repo
	runner
	out string // a folder for the files of a sandbox's .git
}

func (r *Repo) newScratch(temp string) (*scratch, error) {
	dir, err := os.MkdirTemp(temp, "")
	if err != nil {
		return nil, err
	}
	s := &scratch{r, isolated(dir + "/work"), dir + "/out"}
	s.runner = s.with("HOME="+dir, "GIT_WORK_TREE="+s.dir)
	files := map[string][]byte{
		"HEAD": []byte("ref: refs/heads/none\n"), "config": r.configFile(false),
		"objects/info/alternates": []byte(r.commonDir + "/objects\n"),
		"info/attributes":         r.rules["info/attributes"], outerAttributes: r.rules[outerAttributes],
	}
	maps.Copy(files, r.shallowFile(nil))
	return s, errors.Join(writeFiles(s.dir+"/.git", files), os.Mkdir(s.dir+"/.git/refs", 0o755),
		os.MkdirAll(s.out+"/objects/pack", 0o755))
}

// shallowFile adds the commits at which this repository's history is cut off to those that another has.
func (r *Repo) shallowFile(other []byte) map[string][]byte {
	text := string(other)
	for line := range strings.Lines(readText(r.commonDir + "/shallow")) {
		if !strings.Contains(text, line) {
			text += line
		}
	}
	if text == string(other) {
		return nil
	}
	return map[string][]byte{"shallow": []byte(text)}
}

func writeFiles(dir string, files map[string][]byte) error {
	for name, data := range files {
		path := filepath.Join(dir, name)
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, data, 0o644)); err != nil {
			return err
		}
	}
	return nil
}

// has reports whether a text, which may be a sandbox's, is the full name of a commit that is at hand.
func (s *scratch) has(ctx context.Context, commit string) bool {
	if !s.isObjectName(commit) {
		return false
	}
	kind, _ := s.line(ctx, "", "cat-file", "-t", commit)
	return kind == "commit"
}

func (s *scratch) isAncestor(ctx context.Context, older, newer string) bool {
	_, yes, _ := s.ask(ctx, "merge-base", "--is-ancestor", older, newer)
	return yes
}

func (s *scratch) emptyTree(ctx context.Context) (string, error) { return s.line(ctx, "", "mktree") }

// inSandbox returns what stands for a host's commit in the sandbox. For a subfolder that is a commit of the subfolder
// alone, with no history, so that nothing else of the repository gets there. It is the same each time.
func (s *scratch) inSandbox(ctx context.Context, commit string) (string, error) {
	if s.prefix == "" || commit == "" {
		return commit, nil
	}
	tree, found, err := s.ask(ctx, "rev-parse", "-q", "--verify", commit+":"+s.prefix+"/")
	if err == nil && !found {
		tree, err = s.emptyTree(ctx)
	}
	if err != nil {
		return "", err
	}
	dated, err := s.line(ctx, "", "rev-list", "--no-walk", "--timestamp", commit)
	if err != nil {
		return "", err
	}
	when, _, _ := strings.Cut(dated, " ")
	who := "kosa8 <kosa8@localhost> " + when + " +0000"
	return s.writeCommit(
		ctx,
		fmt.Sprintf("tree %s\nauthor %s\ncommitter %[2]s\n\n%s as of %s\n", tree, who, s.prefix, commit),
	)
}

func (s *scratch) writeCommit(ctx context.Context, text string) (string, error) {
	return s.line(ctx, text, "hash-object", "-w", "-t", "commit", "--stdin")
}

// writeIndex returns an index of the entries. A later one takes the place of any that is in its way.
func (s *scratch) writeIndex(ctx context.Context, entries []workspace.IndexEntry) ([]byte, error) {
	var lines []string
	flagged := map[string][]string{}
	for _, e := range entries {
		lines = append(lines, fmt.Sprintf("%o %s %d\t%s", e.Mode, e.Object, e.Stage, e.Path))
		flags := map[string]bool{"--skip-worktree": e.SkipWorktree, "--assume-unchanged": e.AssumeUnchanged}
		for flag, set := range flags {
			if set && e.Stage == 0 {
				flagged[flag] = append(flagged[flag], e.Path)
			}
		}
	}
	_, err := s.output(ctx, "", "read-tree", "--empty")
	if err == nil {
		_, err = s.output(ctx, ended(lines, "\x00"), "update-index", "-z", "--index-info")
	}
	for flag, paths := range flagged {
		if err == nil {
			_, err = s.output(ctx, ended(paths, "\x00"), "update-index", "-z", flag, "--stdin")
		}
	}
	if err != nil {
		return nil, err
	}
	return os.ReadFile(s.dir + "/.git/index")
}

// pack puts a commit and the staged files in a pack in s.out, less what another commit leads to.
func (s *scratch) pack(ctx context.Context, commit, except string, staged []workspace.IndexEntry) error {
	var wanted []string
	if commit != "" {
		wanted = append(wanted, commit)
	}
	if except != "" {
		wanted = append(wanted, "^"+except)
	}
	for _, e := range staged {
		if e.Mode != GitlinkMode && !e.SkipWorktree {
			wanted = append(wanted, e.Object)
		}
	}
	// A partial clone lacks the files that it has never checked out.
	_, err := s.output(ctx, ended(wanted, "\n"),
		"pack-objects", "-q", "--revs", "--non-empty", "--missing=allow-any", s.out+"/objects/pack/pack")
	return err
}
