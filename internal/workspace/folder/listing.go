package folder

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"io"
	"runtime"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/termtext"
	"github.com/kosa8-vmm/kosa8/internal/workspace"
	"github.com/kosa8-vmm/kosa8/internal/workspace/hostgit"
)

// A listing is the files of a folder that are neither ignored nor excluded, and the repositories that say so.
type listing struct {
	dir      string
	excluded workspace.Exclusions
	paths    []string // sorted; a tracked one may be missing
	repos    []repository
	warnings []string
}

type repository struct {
	*hostgit.Repo
	at string // in the folder
}

func list(ctx context.Context, dir string, excluded workspace.Exclusions) (*listing, error) {
	l := &listing{dir: dir, excluded: excluded}
	err := l.add(ctx, "")
	slices.Sort(l.paths)
	l.paths = slices.Compact(l.paths)
	return l, err
}

// open returns nil, and warns, for a repository that git cannot read.
func open(ctx context.Context, dir string, untracked bool, warn func(string)) (*hostgit.Repo, error) {
	repo, err := hostgit.Open(ctx, dir, untracked)
	if err != nil && ctx.Err() == nil {
		warn(
			fmt.Sprintf(
				"%s is taken as a plain folder, without git's settings or new commits: %v",
				termtext.Name(dir),
				err,
			),
		)
	}
	return repo, fault.Cause(ctx)
}

func (l *listing) add(ctx context.Context, at string) error {
	dir, excluded := strings.TrimSuffix(l.dir+"/"+at, "/"), within(l.excluded, at)
	var repo *hostgit.Repo
	var names []string
	var err error
	if at == "" || hostgit.IsTop(dir) {
		repo, err = open(ctx, dir, true, func(warning string) { l.warnings = append(l.warnings, warning) })
	}
	if repo != nil {
		l.repos, names = append(l.repos, repository{repo, at}), repo.Untracked
		for _, e := range repo.Entries {
			if names = append(names, e.Path); e.Mode == hostgit.GitlinkMode {
				names = append(names, e.Path+"/")
			}
		}
	} else if err == nil {
		names, err = workspace.Unignored(dir, excluded)
	}
	for _, name := range names {
		switch name, isFolder := strings.CutSuffix(name, "/"); {
		case err != nil || excluded(name, isFolder):
		case !isFolder:
			l.paths = append(l.paths, join(at, name))
		case isPlainFolder(dir + "/" + name):
			err = l.add(ctx, join(at, name))
		}
	}
	return err
}

// isPlainFolder reports whether there is a folder at path, and no link on the way.
func isPlainFolder(path string) bool {
	real, _ := Resolve(path)
	return real == path
}

// tokens returns one for each path.
func (l *listing) tokens() ([]workspace.Token, error) {
	tokens := make([]workspace.Token, len(l.paths))
	share := len(l.paths)/runtime.GOMAXPROCS(0) + 1
	var all errgroup.Group
	for first := 0; first < len(l.paths); first += share {
		all.Go(func() error {
			folder, err := workspace.OpenFolder(l.dir)
			if err != nil {
				return err
			}
			defer folder.Close()
			for i := first; i < min(first+share, len(l.paths)) && err == nil; i++ {
				tokens[i], err = folder.Token(l.paths[i])
			}
			return err
		})
	}
	return tokens, all.Wait()
}

// fingerprint stands for all that a sync looks at. It is empty if a file is too fresh for that.
func (l *listing) fingerprint(tokens []workspace.Token, more ...any) string {
	if slices.Contains(tokens, workspace.Unsure) {
		return ""
	}
	hash := sha256.New()
	fmt.Fprintf(hash, "%q %#v", l.dir, more)
	for _, repo := range l.repos {
		_, _ = io.WriteString(hash, repo.at+"\x00"+repo.Digest)
	}
	var record []byte
	for i, path := range l.paths {
		record = binary.LittleEndian.AppendUint64(append(append(record[:0], path...), 0), uint64(tokens[i]))
		hash.Write(record)
	}
	return fmt.Sprintf("%x", hash.Sum(nil))
}
