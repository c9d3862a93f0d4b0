package compat

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/kosa8-vmm/kosa8/internal/base/lockfile"
)

// releaseCommit is the last release. Nothing else changes here at the next one.
const releaseCommit = "8a88da2d7b61be6e7e54e8f1aa5b455715e0acd9"

const module = "github.com/kosa8-vmm/kosa8"

var (
	checkout, _ = filepath.Abs("../..")
	cache       = filepath.Join(checkout, "build", "compat")
)

// A version is a source tree of kosa8, and the programs built from it.
type version struct{ name, tree, bin string }

// releaseTree returns the release's source, from git history.
func releaseTree(t *testing.T) string {
	t.Helper()
	tree := filepath.Join(cache, releaseCommit)
	cached(t, "source", func() {
		archive := tree + ".tar"
		defer os.Remove(archive)
		if out, err := tool(checkout, "git", "archive", "-o", archive, releaseCommit).CombinedOutput(); err != nil {
			t.Fatalf("the release, commit %s, is not in this checkout's history. Use a git clone, and if it is "+
				"shallow run `git fetch --unshallow`.\ngit archive: %v: %s", releaseCommit, err, out)
		}
		must(t, os.RemoveAll(tree))
		must(t, os.Mkdir(tree, 0o755))
		output(t, tool(tree, "tar", "-xf", archive))
	})
	return tree
}

// release builds the release's programs with its own Makefile.
func release(t *testing.T) version {
	t.Helper()
	tree := releaseTree(t)
	cached(t, "programs", func() { output(t, tool(tree, "make", "build")) })
	return version{"the release", tree, filepath.Join(tree, "build", "bin")}
}

// today builds the checkout's programs apart from build/bin, which other tests may be running.
func today(t *testing.T) version {
	t.Helper()
	watchSource(t)
	v := version{"today's code", checkout, filepath.Join(cache, "today")}
	must(t, buildToday())
	return v
}

var buildToday = sync.OnceValue(func() error {
	build := tool(checkout, "go", "build", "-o", filepath.Join(cache, "today")+"/", "./cmd/kosa8", "./cmd/kosa8-lab")
	if out, err := build.CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w\n%s", build, err, out)
	}
	return nil
})

// cached runs one step of the release's build, unless an earlier run finished it.
func cached(t *testing.T, step string, build func()) {
	t.Helper()
	must(t, os.MkdirAll(cache, 0o755))
	stamp := filepath.Join(cache, releaseCommit, ".built-"+step)
	lock, err := lockfile.Acquire(filepath.Join(cache, step+".lock"))
	must(t, err)
	defer lock.Close()
	if _, err := os.Stat(stamp); errors.Is(err, fs.ErrNotExist) {
		build()
		must(t, os.WriteFile(stamp, nil, 0o644))
	}
}

// tool prepares a build command. The release's tree lies inside the checkout, whose commit and make are not its own.
func tool(dir, name string, args ...string) *exec.Cmd {
	cmd := exec.Command(name, args...)
	cmd.Dir = dir
	cmd.Env = append(cmd.Environ(), "CGO_ENABLED=0", "GOWORK=off", "MAKEFLAGS=",
		"GOFLAGS=-buildvcs=false "+os.Getenv("GOFLAGS"))
	return cmd
}

// watchSource looks at every source file. go test does not see what a subprocess reads, and would reuse an old result.
func watchSource(t *testing.T) {
	t.Helper()
	must(t, filepath.WalkDir(checkout, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || path == checkout {
			return err
		}
		switch name := entry.Name(); {
		case entry.IsDir() && (name == "build" || name == "dist" || name == "node_modules" || name[0] == '.'):
			return fs.SkipDir
		case strings.HasSuffix(name, ".go") || name == "go.mod":
			_, err = os.Stat(path)
		}
		return err
	}))
}
