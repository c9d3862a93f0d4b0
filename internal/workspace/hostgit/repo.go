package hostgit

import (
	"context"
	"crypto/sha256"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/workspace"
)

// GitlinkMode is a submodule's mode in an index.
const GitlinkMode = 0o160000

// A Repo is a folder in a git work tree, as it was when it was opened. Paths are relative to that folder.
type Repo struct {
	Entries   []workspace.IndexEntry
	Untracked []string // and not ignored; a repository within this one has a final slash
	Head      string   // empty before the first commit
	// Digest changes with all that a sandbox's .git must follow.
	Digest string

	top, prefix       string // prefix leads from the top to the folder, and is empty if they are one
	gitDir, commonDir string
	format            string // of object names
	ref               string // the branch that HEAD is on, if any
	config            []setting
	rules             map[string][]byte // files for a sandbox's .git
	git               runner
}

// Top returns the nearest folder at or above dir that has a .git, or "". Left to search, git would also take a folder
// that a sandbox has laid out as a bare repository.
func Top(dir string) string {
	for ; ; dir = filepath.Dir(dir) {
		if IsTop(dir) {
			return dir
		}
		if dir == filepath.Dir(dir) {
			return ""
		}
	}
}

// IsTop reports whether dir has a .git.
func IsTop(dir string) bool {
	_, err := os.Lstat(dir + "/.git")
	return err == nil
}

// Open reads the repository that dir is in, or returns nil. Dir is absolute, and has no links. A folder that its
// repository ignores altogether, as under a home folder that is one, is in none.
func Open(ctx context.Context, dir string, untracked bool) (*Repo, error) {
	r := &Repo{top: Top(dir)}
	if r.top == "" {
		return nil, nil
	}
	r.prefix = strings.TrimPrefix(dir[len(r.top):], "/")
	r.git = runner{r.top, append(userEnv(), "GIT_CEILING_DIRECTORIES="+filepath.Dir(r.top))}
	places, err := r.git.line(ctx, "", "rev-parse",
		"--show-toplevel", "--absolute-git-dir", "--git-common-dir", "--show-object-format")
	if err != nil {
		return nil, err
	}
	found := strings.Split(places, "\n")
	if len(found) != 4 || !sameFolder(found[0], r.top) {
		return nil, fault.New(fault.Invalid, "git does not take %q for the top of a work tree", r.top)
	}
	r.gitDir, r.commonDir, r.format = found[1], absolute(r.top, found[2]), found[3]
	r.git = runner{dir, r.git.with("GIT_DIR="+r.gitDir, "GIT_WORK_TREE="+r.top).env}
	if err := r.read(ctx, untracked); err != nil {
		return nil, err
	}
	if r.prefix != "" && len(r.Entries) == 0 {
		atTop := runner{r.top, r.git.env}
		if _, ignored, err := atTop.ask(ctx, "check-ignore", "-q", "--", "./"+r.prefix); ignored || err != nil {
			return nil, err
		}
	}
	return r, nil
}

func sameFolder(a, b string) bool {
	first, _ := os.Stat(a)
	second, _ := os.Stat(b)
	return os.SameFile(first, second)
}

func absolute(dir, path string) string {
	if filepath.IsAbs(path) {
		return path
	}
	return filepath.Join(dir, path)
}

func (r *Repo) read(ctx context.Context, untracked bool) error {
	var index string
	var all errgroup.Group
	all.Go(func() error {
		if !untracked {
			return nil
		}
		out, err := r.git.output(ctx, "", "ls-files", "-z", "--others", "--exclude-standard")
		r.Untracked = records(out)
		return err
	})
	all.Go(func() (err error) {
		index, err = r.git.output(ctx, "", "ls-files", "-z", "--stage", "-v")
		r.Entries = parseEntries(index)
		return err
	})
	all.Go(func() (err error) {
		if r.Head, _, err = r.git.ask(ctx, "rev-parse", "-q", "--verify", "HEAD"); err == nil {
			r.ref, _, err = r.git.ask(ctx, "symbolic-ref", "-q", "HEAD")
		}
		return err
	})
	all.Go(func() error {
		out, err := r.git.output(ctx, "", "config", "-z", "--list", "--show-scope")
		r.config = parseConfig(out)
		r.rules = r.readRules()
		return err
	})
	if err := all.Wait(); err != nil {
		return err
	}
	digest := sha256.New()
	fmt.Fprintln(digest, r.Head, r.ref, index)
	for _, name := range slices.Sorted(maps.Keys(r.rules)) {
		fmt.Fprintln(digest, name, hashOf(r.rules[name]))
	}
	r.Digest = fmt.Sprintf("%x", digest.Sum(nil))
	return nil
}

func hashOf(data []byte) string { return fmt.Sprintf("%x", sha256.Sum256(data)) }

// parseEntries reads lines of the form "H 100644 OBJECT 0\tPATH".
func parseEntries(out string) []workspace.IndexEntry {
	const modeStart, objectStart = len("H "), len("H 100644 ")
	lines := records(out)
	entries := make([]workspace.IndexEntry, len(lines))
	for i, line := range lines {
		about, path, _ := strings.Cut(line, "\t")
		mode, _ := strconv.ParseUint(about[modeStart:objectStart-1], 8, 32)
		entries[i] = workspace.IndexEntry{
			Path:            path,
			Object:          about[objectStart : len(about)-2],
			Mode:            uint32(mode),
			Stage:           int(about[len(about)-1] - '0'),
			SkipWorktree:    about[0] == 'S' || about[0] == 's',
			AssumeUnchanged: about[0] >= 'a',
		}
	}
	return entries
}

func (r *Repo) isObjectName(text string) bool {
	length := map[string]int{"sha1": 40, "sha256": 64}[r.format]
	return len(text) == length && strings.Trim(text, "0123456789abcdef") == ""
}
