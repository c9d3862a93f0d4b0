// Package workspace copies files between the host and a guest, and carries the
// changes to a copied folder both ways. The guest agent uses Pack, Unpack,
// WriteChanges, WriteSurvey, Update and Ignored. The host uses Pack, Receive,
// ReadChanges and ReadSurvey, of which the last three distrust their input.
//
// It starts no goroutines, so a caller may run it on a thread that has entered
// a container's root. Its only lock is a file lock on the folder that Apply writes.
package workspace

import (
	"cmp"
	"errors"
	"io"
	"io/fs"
	"math"
	"slices"
	"strings"
	"syscall"

	"github.com/kosa8-vmm/kosa8/internal/base/diskroom"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/termtext"
)

const (
	defaultEntries = 2_000_000
	defaultBytes   = 64 << 30
	maxPathLength  = 4096
	maxDepth       = 256
	maxNameBytes   = 256 << 20 // all paths of a stream together, as they are held in memory
	bufferSize     = 128 << 10
)

// Limits bounds what the host takes from a guest. A zero field means the default.
type Limits struct {
	Entries int   // files, folders and links; 2 million by default
	Bytes   int64 // their contents together; 64 GiB by default
	// Spool is where ReadChanges keeps contents; the system's temporary folder by default.
	Spool *diskroom.Guard
}

// unlimited is for what the user sends.
var unlimited = Limits{Entries: math.MaxInt, Bytes: math.MaxInt64}

// budget counts a stream against its limits.
type budget struct {
	limits         Limits
	entries, names int
	bytes          int64
}

func newBudget(l Limits) *budget {
	return &budget{limits: Limits{Entries: cmp.Or(l.Entries, defaultEntries), Bytes: cmp.Or(l.Bytes, defaultBytes)}}
}

func (b *budget) charge(path string, sizes ...int64) error {
	b.entries++
	b.names += len(path)
	if b.entries > b.limits.Entries {
		return fault.New(fault.Exhausted, "more than %d files: take a smaller folder", b.limits.Entries)
	}
	if b.names > maxNameBytes {
		return fault.New(fault.Exhausted, "more than %d bytes of file names: take a smaller folder", maxNameBytes)
	}
	for _, size := range sizes {
		if size < 0 || size > b.limits.Bytes-b.bytes {
			return fault.New(fault.Exhausted,
				"%s brings the files to more than %d bytes: take a smaller folder", termtext.Name(path), b.limits.Bytes)
		}
		b.bytes += size
	}
	return nil
}

// checkPath accepts only a clean relative path within the limits.
func checkPath(path string) error {
	if len(path) > maxPathLength || strings.Count(path, "/") >= maxDepth {
		return fault.New(fault.Exhausted,
			"the path %.80q is longer than %d bytes or deeper than %d folders", path, maxPathLength, maxDepth)
	}
	for name := range strings.SplitSeq(path, "/") {
		if name == "" || name == "." || name == ".." || strings.ContainsRune(name, 0) {
			return fault.New(fault.Forbidden, "the path %q is not a plain path inside the folder", path)
		}
	}
	return nil
}

// isGitName reports whether some file system would take name for ".git". HFS+
// skips zero-width characters. NTFS and FAT drop final dots and spaces, and
// have streams, short names and backslashes.
func isGitName(name string) bool {
	for part := range strings.SplitSeq(name, `\`) {
		part, _, _ = strings.Cut(part, ":")
		part = strings.TrimRight(strings.Map(dropZeroWidth, part), ". ")
		if strings.EqualFold(part, ".git") || strings.EqualFold(part, "git~1") {
			return true
		}
	}
	return false
}

// isOwnName reports whether a name is git's or ours, and so no part of the user's work.
func isOwnName(name string) bool { return isGitName(name) || strings.HasPrefix(name, StagingPrefix) }

// IsWork reports whether a path is one that diff, apply and sync deal with.
func IsWork(path string) bool {
	return checkPath(path) == nil && !slices.ContainsFunc(strings.Split(path, "/"), isOwnName)
}

func dropZeroWidth(r rune) rune {
	if r >= 0x200c && r <= 0x200f || r >= 0x202a && r <= 0x202e || r >= 0x206a && r <= 0x206f || r == 0xfeff {
		return -1
	}
	return r
}

// gitPrefix returns path up to its first .git, or "" if it has none.
func gitPrefix(path string) string {
	end := 0
	for name := range strings.SplitSeq(path, "/") {
		end += len(name) + 1
		if isGitName(name) {
			return path[:end-1]
		}
	}
	return ""
}

func join(folder, name string) string {
	if folder == "" {
		return name
	}
	return folder + "/" + name
}

// split is the reverse of join.
func split(path string) (folder, name string) {
	i := strings.LastIndexByte(path, '/')
	return path[:max(i, 0)], path[i+1:]
}

func isMissing(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR)
}

// printableError is an error whose text, which may hold a guest's file names, is safe to print.
type printableError struct{ error }

func (e printableError) Error() string { return termtext.Line(e.error.Error()) }
func (e printableError) Unwrap() error { return e.error }

// userError gives an error that leaves the package a code and a safe text.
func userError(err error) error {
	if err == nil {
		return nil
	}
	code := fault.CodeOfFile(err, fault.Internal)
	switch {
	case code != fault.Internal:
	case errors.Is(err, syscall.EROFS):
		code = fault.Forbidden
	case errors.Is(err, syscall.ENOTDIR), errors.Is(err, syscall.ENAMETOOLONG), errors.Is(err, syscall.ELOOP):
		code = fault.Invalid
	case errors.Is(err, io.ErrUnexpectedEOF):
		return fault.New(fault.Corrupt, "the stream of files ended early: %w", printableError{err})
	}
	return fault.New(code, "%w", printableError{err})
}
