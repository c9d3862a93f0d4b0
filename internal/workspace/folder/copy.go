package folder

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"path"
	"path/filepath"
	"strings"

	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/workspace"
	"github.com/kosa8-vmm/kosa8/internal/workspace/hostgit"
)

// A copy with this many bytes or entries shows its progress.
const (
	largeBytes   = 32 << 20
	largeEntries = 5000
	progressStep = 1 << 20
	entryBytes   = 1536 // of a tar stream, besides the contents
	maxOrigin    = 4096
)

// CheckCopy refuses a copy that names no source, two, or one that is not a folder. It returns the source's Name.
func CheckCopy(c types.Copy) (origin string, _ error) {
	if (c.Dir == "") == (c.Tar == nil) {
		return "", fault.New(fault.Invalid, "a copy needs either a host folder or a tar stream")
	}
	if c.Dir == "" && c.Origin != "" && (!filepath.IsAbs(c.Origin) || len(c.Origin) > maxOrigin) {
		return "", fault.New(fault.Invalid, "the origin %.200q is not an absolute path", c.Origin)
	}
	if c.Dir == "" {
		return c.Origin, nil
	}
	dir, err := Resolve(c.Dir)
	if err != nil {
		return "", fault.New(fault.Invalid, "cannot copy the folder: %w", err)
	}
	return Name(dir), nil
}

// Pack writes a folder's contents as the tar archive that a new sandbox starts from, by config's Exclude, CopyWarning
// and CopyProgress. Each repository in it gets a .git that works by itself, and holds no credential.
func Pack(ctx context.Context, w io.Writer, dir string, config types.Config) error {
	dir, err := Resolve(dir)
	if err != nil {
		return err
	}
	patterns, err := exclusions(dir, config.Exclude)
	if err != nil {
		return err
	}
	return hostError(inTemp(func(temp string) error {
		p := packing{dir: dir, temp: temp, excluded: workspace.Exclude(patterns), warn: func(string) {}}
		if config.CopyWarning != nil {
			p.warn = config.CopyWarning
		}
		if err := p.plan(ctx); err != nil {
			return err
		}
		if err := p.warnOfSecrets(ctx); err != nil {
			return err
		}
		return p.write(ctx, w, config.CopyProgress)
	}))
}

type packing struct {
	dir, temp string
	excluded  workspace.Exclusions
	warn      func(string)
	parts     []hostgit.Part // named as in the archive
}

func (p *packing) plan(ctx context.Context) error {
	remade := map[string]bool{} // the folders whose .git is not copied as it is
	return filepath.WalkDir(p.dir, func(file string, entry fs.DirEntry, err error) error {
		var info fs.FileInfo
		if err == nil {
			info, err = entry.Info()
		}
		name := strings.TrimPrefix(file[len(p.dir):], "/")
		switch {
		case errors.Is(err, fs.ErrNotExist) && name != "":
			return nil
		case err != nil || ctx.Err() != nil:
			return errors.Join(err, fault.Cause(ctx))
		case p.excluded.Covers(name, entry.IsDir()),
			entry.Name() == ".git" && remade[filepath.Dir(file)],
			holdsLogins(name):
			if entry.IsDir() {
				return fs.SkipDir
			}
			return nil
		}
		p.parts = append(p.parts, hostgit.Part{Name: name, Path: file, Size: info.Size(), IsFolder: entry.IsDir()})
		if entry.IsDir() && (name == "" || hostgit.IsTop(file)) && !p.excluded.Covers(join(name, ".git"), true) {
			remade[file], err = p.addRepository(ctx, file, name)
		}
		return err
	})
}

// holdsLogins picks out where git keeps URLs, in a .git that git could not read.
func holdsLogins(name string) bool {
	base := path.Base(name)
	return strings.Contains("/"+name, "/.git/") && (base == "config" || base == "config.worktree" || base == "logs")
}

func (p *packing) addRepository(ctx context.Context, dir, at string) (added bool, _ error) {
	repo, err := open(ctx, dir, false, p.warn)
	if repo == nil {
		return false, err
	}
	parts, err := repo.Copy(ctx, p.temp, within(p.excluded, at))
	for _, part := range parts {
		part.Name = path.Join(at, ".git", part.Name)
		p.parts = append(p.parts, part)
	}
	return true, err
}

func (p *packing) write(ctx context.Context, w io.Writer, report func(types.Progress)) error {
	progress := &progressWriter{w: w, Progress: types.Progress{ID: p.dir, Stage: "copying"}}
	for _, part := range p.parts {
		if progress.Total += entryBytes; !part.IsFolder {
			progress.Total += part.Size
		}
	}
	if progress.Total >= largeBytes || len(p.parts) >= largeEntries {
		progress.report = report
	}
	out := workspace.NewPacker(progress)
	for _, part := range p.parts {
		// Work trees of one repository share its objects, in the sandbox too.
		shared := strings.Contains("/"+part.Name, "/.git/objects/")
		if err := errors.Join(
			fault.Cause(ctx),
			out.Add(part.Path, strings.TrimSuffix("./"+part.Name, "/"), shared),
		); err != nil {
			return err
		}
	}
	if err := out.Close(); err != nil || progress.report == nil {
		return err
	}
	report(types.Progress{ID: p.dir, Stage: "done", Done: progress.Total, Total: progress.Total})
	return nil
}

type progressWriter struct {
	types.Progress
	w        io.Writer
	report   func(types.Progress) // may be nil
	reported int64
}

func (w *progressWriter) Write(data []byte) (int, error) {
	n, err := w.w.Write(data)
	if w.Done = min(w.Done+int64(n), w.Total); w.report != nil && w.Done-w.reported >= progressStep {
		w.reported = w.Done
		w.report(w.Progress)
	}
	return n, err
}
