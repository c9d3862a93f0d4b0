// Package buildcontext reads a Dockerfile and the folder that it is built from. It holds no locks.
package buildcontext

import (
	"cmp"
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/moby/patternmatcher"
	"github.com/moby/patternmatcher/ignorefile"

	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/textfile"
	"github.com/kosa8-vmm/kosa8/internal/workspace"
	"github.com/kosa8-vmm/kosa8/internal/workspace/folder"
)

// Resolve returns o with its Text and Origin, and a function that writes the context as a tar archive.
func Resolve(o types.BuildOptions) (_ types.BuildOptions, pack func(context.Context, io.Writer) error, err error) {
	switch {
	case o.File == "" && o.Dir == "" && o.Text != "" && o.Tar != nil:
		return o, func(_ context.Context, w io.Writer) error {
			_, err := io.Copy(w, o.Tar)
			return err
		}, nil
	case o.File == "" || o.Text != "" || o.Tar != nil:
		return o, nil, fault.New(fault.Invalid, "a build needs either a Dockerfile's path, or its text and a context")
	}
	if o.Text, err = textfile.Read(o.File); err != nil {
		return o, nil, err
	}
	if strings.TrimSpace(o.Text) == "" {
		return o, nil, fault.New(fault.Invalid, "%q is empty; a Dockerfile starts with FROM", o.File)
	}
	dir, err := folder.Resolve(cmp.Or(o.Dir, filepath.Dir(o.File)))
	if err != nil {
		return o, nil, fault.New(fault.Invalid, "cannot read the build's context: %w", err)
	}
	o.Origin = cmp.Or(o.Origin, dir)
	ignored, err := readIgnored(o.File+".dockerignore", filepath.Join(dir, ".dockerignore"))
	return o, func(ctx context.Context, w io.Writer) error { return write(ctx, w, dir, ignored) }, err
}

// readIgnored reads the first of the files that exists.
func readIgnored(files ...string) (*patternmatcher.PatternMatcher, error) {
	for _, file := range files {
		if _, err := os.Stat(file); errors.Is(err, fs.ErrNotExist) {
			continue
		}
		text, err := textfile.Read(file)
		if err != nil {
			return nil, err
		}
		var matcher *patternmatcher.PatternMatcher
		patterns, err := ignorefile.ReadAll(strings.NewReader(text))
		if err == nil {
			matcher, err = patternmatcher.New(patterns)
		}
		if err != nil {
			return nil, fault.New(fault.Invalid, "%q: %w", file, err)
		}
		return matcher, nil
	}
	return patternmatcher.New(nil)
}

func write(ctx context.Context, w io.Writer, dir string, ignored *patternmatcher.PatternMatcher) error {
	packer := workspace.NewPacker(w)
	err := filepath.WalkDir(dir, func(path string, entry fs.DirEntry, walkErr error) error {
		name, _ := filepath.Rel(dir, path) // both are absolute
		if name == "." || ctx.Err() != nil {
			return cmp.Or(walkErr, ctx.Err())
		}
		switch skip, err := ignored.MatchesOrParentMatches(name); {
		case err != nil:
			return fault.New(fault.Invalid, ".dockerignore: %w", err)
		case !skip && walkErr != nil:
			return fault.New(fault.Invalid, "%w; name it in .dockerignore if the build does not need it", walkErr)
		case !skip:
			return packer.Add(path, name, true)
		case entry.IsDir() && (walkErr != nil || !ignored.Exclusions()):
			return fs.SkipDir
		}
		return nil
	})
	if err != nil {
		return err
	}
	return packer.Close()
}
