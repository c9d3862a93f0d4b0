package hostgit

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"os"
	"strings"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/workspace"
)

// A Guest is a repository in a sandbox. Nothing from it is trusted.
type Guest interface {
	// Read returns a file of its .git, or nil if there is none.
	Read(ctx context.Context, name string) ([]byte, error)
	// Git runs the sandbox's git there.
	Git(ctx context.Context, in io.Reader, out io.Writer, args ...string) error
}

// A visit reads each file of a Guest once, and remembers it and the first error.
type visit struct {
	Guest
	read map[string][]byte
	err  error
}

func newVisit(g Guest) *visit { return &visit{Guest: g, read: map[string][]byte{}} }

func (v *visit) file(ctx context.Context, name string) []byte {
	if _, known := v.read[name]; !known && v.err == nil {
		v.read[name], v.err = v.Read(ctx, name)
	}
	return v.read[name]
}

// note is zero if the .git was not made by Copy.
func (v *visit) note(ctx context.Context) (n note) {
	if json.Unmarshal(v.file(ctx, noteFile), &n) != nil {
		return note{}
	}
	if n.Version > noteVersion && v.err == nil {
		v.err = fault.New(fault.Incompatible, "the sandbox's .git was made by a newer kosa8: upgrade kosa8")
	}
	return n
}

// head returns the branch that HEAD is on, and its commit. Either may be empty.
func (v *visit) head(ctx context.Context) (ref, commit string) {
	text := strings.TrimSpace(string(v.file(ctx, "HEAD")))
	if ref, onBranch := strings.CutPrefix(text, "ref: "); onBranch {
		return ref, v.resolve(ctx, ref)
	}
	return "", text
}

func (v *visit) resolve(ctx context.Context, ref string) string {
	if (!strings.HasPrefix(ref, "refs/") || !workspace.IsWork(ref)) && v.err == nil {
		v.err = fault.New(fault.Corrupt, "the sandbox's HEAD is on %.200q, which is no branch: mend it there", ref)
	}
	if loose := v.file(ctx, ref); loose != nil {
		return strings.TrimSpace(string(loose))
	}
	for line := range strings.Lines(string(v.file(ctx, "packed-refs"))) {
		if commit, name, _ := strings.Cut(strings.TrimSpace(line), " "); name == ref {
			return commit
		}
	}
	return ""
}

// bases maps the commits that the sandbox has from the host to the host's own. It leaves out any that is gone.
func (s *scratch) bases(ctx context.Context, n note) (map[string]string, error) {
	bases := map[string]string{}
	for _, commit := range []string{n.Base, n.Seen} {
		if s.has(ctx, commit) {
			theirs, err := s.inSandbox(ctx, commit)
			if err != nil {
				return nil, err
			}
			bases[theirs] = commit
		}
	}
	return bases, nil
}

// fetch takes a sandbox's commit into the scratch repository, where git checks each object.
// The sandbox leaves out what the known commits lead to.
func (s *scratch) fetch(ctx context.Context, g Guest, commit string, known []string) error {
	if s.has(ctx, commit) {
		return nil
	}
	if !s.isObjectName(commit) {
		return fault.New(fault.Corrupt, "the sandbox's HEAD is %.200q, which is no commit: mend it there", commit)
	}
	pack, err := os.CreateTemp(s.out, "")
	if err != nil {
		return err
	}
	defer os.Remove(pack.Name())
	defer pack.Close()
	objects := NewBuffer()
	err = g.Git(
		ctx,
		strings.NewReader(walk(commit, known)),
		objects,
		"rev-list",
		"--objects",
		"--ignore-missing",
		"--stdin",
	)
	if err == nil {
		err = g.Git(
			ctx,
			bytes.NewReader(objects.Bytes()),
			&limitedWriter{pack, maxPack},
			"pack-objects",
			"-q",
			"--stdout",
		)
	}
	if err != nil {
		return err
	}
	check := "--strict"
	if s.isPartialClone() {
		check = "--fsck-objects" // links to the files that it lacks are in order
	}
	err = s.stream(ctx, io.NewSectionReader(pack, 0, maxPack), nil, "index-pack", "--stdin", check)
	if err == nil && !s.has(ctx, commit) {
		err = fault.New(fault.Corrupt, "its newest is missing")
	}
	if err != nil && ctx.Err() == nil {
		return fault.New(fault.Corrupt, "the sandbox's commits were refused, and nothing was written; "+
			"mend them there, or bring only the files with kosa8 apply: %w", err)
	}
	return err
}

// walk asks git for a commit and its history, less that of others.
func walk(commit string, except []string) string {
	return ended([]string{strings.Join(append([]string{commit}, except...), "\n^")}, "\n")
}

const (
	maxPack    = 8 << 30
	maxGitFile = 256 << 20
)

type limitedWriter struct {
	io.Writer
	room int64
}

func (w *limitedWriter) Write(p []byte) (int, error) {
	if w.room -= int64(len(p)); w.room < 0 {
		return 0, fault.New(
			fault.Exhausted,
			"the sandbox's repository has over %d GiB of new commits, or a list of over %d MiB",
			maxPack>>30,
			maxGitFile>>20,
		)
	}
	return w.Writer.Write(p)
}

// A Buffer holds one file or answer from a Guest, up to a limit.
type Buffer struct {
	io.Writer
	Bytes func() []byte
}

// NewBuffer returns an empty Buffer, whose Bytes is not nil.
func NewBuffer() Buffer {
	data := bytes.NewBuffer([]byte{})
	return Buffer{&limitedWriter{data, maxGitFile}, data.Bytes}
}
