// Package folder is the host's side of a copied folder: what goes in at the start and with each sync, and what comes
// home. It runs in the caller's process, whether the sandbox is there too or in a daemon. It holds no locks.
package folder

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"

	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/termtext"
	"github.com/kosa8-vmm/kosa8/internal/base/textfile"
	"github.com/kosa8-vmm/kosa8/internal/workspace"
	"github.com/kosa8-vmm/kosa8/internal/workspace/hostgit"
)

// Sandbox is the other side.
type Sandbox interface {
	Name() string
	Exec(ctx context.Context, command types.Command) (types.Exit, error)
	ReadFile(ctx context.Context, path string, w io.Writer) error

	// Origin counts the applies to a folder, which if empty is the one that was copied.
	Origin(ctx context.Context, folder string) (types.Origin, error)
	// Survey writes a stream for workspace.ReadSurvey.
	Survey(ctx context.Context, fingerprint string, w io.Writer) error
	// Handover lends files to use. If use says that the folder now has them, that is remembered.
	Handover(ctx context.Context, request types.HandoverRequest, wanted workspace.Wanted,
		use func(*workspace.ChangeSet) (applied bool, _ error)) error
	// Update takes a stream for workspace.Update.
	Update(ctx context.Context, request types.UpdateRequest, changes io.Reader) error
}

// Resolve returns a folder's absolute path without links.
func Resolve(dir string) (string, error) {
	// Links go first, as they decide what a later .. means.
	real, err := filepath.EvalSymlinks(dir)
	if err == nil && !filepath.IsAbs(real) {
		var here string
		if here, err = os.Getwd(); err == nil {
			real, err = filepath.EvalSymlinks(here + "/" + real)
		}
	}
	if errors.Is(err, fs.ErrNotExist) {
		return "", fault.New(fault.NotFound, "the folder %q does not exist", dir)
	}
	if err != nil {
		return "", hostError(err)
	}
	if info, err := os.Stat(real); dir == "" || err != nil || !info.IsDir() {
		return "", fault.New(fault.Invalid, "%q is not a folder", dir)
	}
	return real, nil
}

// Name is what the daemon knows a resolved folder by. It must pass through JSON.
func Name(dir string) string { return strings.ToValidUTF8(dir, "?") }

func hostError(err error) error {
	if err == nil || fault.CodeOf(err) != fault.Internal {
		return err
	}
	return fault.New(fault.CodeOfFile(err, fault.Invalid), "%w", err)
}

// inTemp gives f an empty folder for its time.
func inTemp(f func(temp string) error) error {
	temp, err := os.MkdirTemp("", "kosa8-git-")
	if err == nil {
		defer os.RemoveAll(temp)
		if temp, err = filepath.Abs(temp); err == nil {
			err = f(temp)
		}
	}
	return err
}

const ignoreFile = ".kosa8ignore"

// CheckExclude refuses a pattern that could not be a line of an ignore file.
func CheckExclude(patterns []string) error {
	const maxBytes = 64 << 10 // they are kept in each fork's record
	for _, pattern := range patterns {
		if strings.TrimSpace(pattern) == "" || pattern[0] == '#' || strings.ContainsAny(pattern, "\r\n\x00") {
			return fault.New(
				fault.Invalid,
				`cannot exclude %.200q: give one pattern, and write a leading # as \#`,
				pattern,
			)
		}
		if strings.HasPrefix(pattern, "./") || strings.HasPrefix(pattern, "../") {
			return fault.New(fault.Invalid, "cannot exclude %.200q: in git's syntax that matches nothing; "+
				"write /NAME for a path from the top of the folder", pattern)
		}
	}
	if len(strings.Join(patterns, "\n")) > maxBytes {
		return fault.New(fault.Invalid, "the patterns to exclude are over 64 KiB: put them in %s", ignoreFile)
	}
	return nil
}

// exclusions joins a folder's ignore file and the patterns given, which have the last word.
func exclusions(dir string, patterns []string) (lines []string, _ error) {
	file, err := os.Open(filepath.Join(dir, ignoreFile))
	if err == nil {
		defer file.Close()
		lines, err = textfile.ReadLines(file.Name(), file)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, hostError(err)
	}
	return append(append(lines, patterns...), workspace.StagingPrefix+"*"), nil
}

// within returns the exclusions of a repository that lies at a path in the folder.
func within(e workspace.Exclusions, at string) hostgit.Excluded {
	return func(name string, isFolder bool) bool { return e.Covers(join(at, name), isFolder) }
}

func join(folder, name string) string {
	if folder == "" {
		return name
	}
	return folder + "/" + name
}

func otherFolder(origin types.Origin, dir string) []string {
	if origin.Dir == "" || origin.Dir == Name(dir) {
		return []string{}
	}
	first, _ := os.Stat(origin.Dir)
	if second, _ := os.Stat(dir); os.SameFile(first, second) { // another spelling
		return []string{}
	}
	return []string{termtext.Name(dir) + " is not where the copy came from, which is " + termtext.Name(origin.Dir)}
}

// Listed gives changes their public form.
func Listed(changes []workspace.Change) []types.Change {
	list := make([]types.Change, len(changes))
	for i, c := range changes {
		list[i] = types.Change{Path: c.Path, Change: string(c.Kind)}
	}
	return list
}

// guestRepository is a work tree in a sandbox.
type guestRepository struct {
	box Sandbox
	dir string
}

func (g guestRepository) Read(ctx context.Context, name string) ([]byte, error) {
	data := hostgit.NewBuffer()
	if err := g.box.ReadFile(ctx, path.Join(g.dir, ".git", name), data); err != nil {
		if fault.CodeOf(err) == fault.NotFound {
			return nil, nil
		}
		return nil, err
	}
	return data.Bytes(), nil
}

func (g guestRepository) Git(ctx context.Context, in io.Reader, out io.Writer, args ...string) error {
	const maxErrorText = 500
	stderr := termtext.NewTail(maxErrorText)
	exit, err := g.box.Exec(ctx, types.Command{
		Args: append([]string{"git"}, args...), Dir: g.dir, Stdin: in, Stdout: out, Stderr: stderr,
	})
	if err == nil && exit.Code != 0 {
		return fault.New(
			fault.GuestFailed,
			"to hand over its commits, the sandbox's main container needs a working git, "+
				"and git %s ended with %d: %s",
			args[0],
			exit.Code,
			termtext.Line(stderr.String()),
		)
	}
	return err
}
