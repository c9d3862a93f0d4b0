package workspace

import (
	"archive/tar"
	"bufio"
	"bytes"
	"cmp"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

const maxSkipped = 100

// Owner is a user and a group.
type Owner struct{ UID, GID int }

// UnpackOptions adjusts Unpack.
type UnpackOptions struct {
	Owner    *Owner   // of all that is made; nil leaves it to the caller
	Parents  bool     // create the destination's missing parents
	Baseline *os.Root // an empty folder in which to record dst for WriteChanges
	Image    bool     // the files are an image's, so a sync does not miss them on the host
}

func (o UnpackOptions) tokenOf(header *tar.Header) Token {
	if o.Image {
		return notFromHost
	}
	token, _ := strconv.ParseUint(header.PAXRecords[tokenRecord], 36, 64) // another program's archive has none
	return max(Token(token), Unsure)
}

// Unpack writes a user's tar stream to dst, by the rules of docker cp.
func Unpack(r io.Reader, dst string, o UnpackOptions) error {
	u := unpacker{options: o, budget: newBudget(unlimited)}
	return userError(u.run(r, dst))
}

// Receive writes what a guest packed from src to dst on the host, by the rules
// of docker cp. Whatever the stream holds, nothing else is written, no link is
// followed, and no set-id bit is set. It leaves out every .git and special
// file, and returns the first hundred of those.
func Receive(r io.Reader, src, dst string, l Limits) (skipped []string, err error) {
	u := unpacker{fromGuest: true, top: topName(src), budget: newBudget(l)}
	if isGitName(u.top) {
		return nil, userError(fault.New(fault.Forbidden,
			"%s is not copied out of a sandbox, as git would run its hooks: use kosa8 apply --branch", src))
	}
	err = u.run(r, dst)
	return u.skipped, userError(err)
}

type unpacker struct {
	options   UnpackOptions
	fromGuest bool
	budget    *budget
	top       string // if set, the name under which every entry must lie
	renamed   string // if set, what top is called at the destination

	tree     *tree
	baseline *baselineWriter
	files    map[string]bool  // made by this stream, so a hard link may name them
	placed   map[inode]string // the paths of a guest's files and links
	folders  []madeFolder
	skipped  []string
	buffer   []byte
}

func (u *unpacker) run(r io.Reader, dst string) error {
	if dst == "" {
		return fault.New(fault.Invalid, "the destination is empty: name a file or a folder")
	}
	in := &tarStream{source: bufio.NewReaderSize(r, bufferSize)}
	entries := tar.NewReader(in)
	header, err := in.next(entries)
	if header == nil {
		return err
	}
	if err := u.openDestination(dst, header); err != nil {
		return err
	}
	defer u.tree.closeFrom(0)
	if u.options.Baseline != nil {
		if u.baseline, err = u.startBaseline(); err != nil {
			return err
		}
		defer u.baseline.close()
	}
	u.files, u.placed, u.buffer = map[string]bool{}, map[inode]string{}, make([]byte, bufferSize)
	for header != nil && err == nil {
		if err = u.extract(header, entries); err == nil {
			header, err = in.next(entries)
		}
	}
	if err == nil && u.baseline != nil {
		err = u.baseline.finish()
	}
	return cmp.Or(err, u.finishFolders())
}

// openDestination decides from the first entry where the stream goes.
func (u *unpacker) openDestination(dst string, first *tar.Header) (err error) {
	name := entryName(first.Name)
	isFolder := first.Typeflag == tar.TypeDir
	if u.fromGuest && name != u.top || name == "." && !isFolder {
		return fault.New(fault.Forbidden, "the stream starts with %.200q, which is not what was asked for", first.Name)
	}
	info, err := os.Stat(dst)
	switch {
	case err == nil && info.IsDir():
		u.tree, err = openTree(dst, u.fromGuest)
		return err
	case err == nil && isFolder:
		return fault.New(fault.Invalid, "%s is a file, so a folder cannot be copied over it", dst)
	case err == nil && !info.Mode().IsRegular():
		return fault.New(fault.Invalid, "%s is a device, pipe or socket: name a file or a folder", dst)
	case err == nil:
		if dst, err = filepath.EvalSymlinks(dst); err != nil {
			return err
		}
	case !errors.Is(err, fs.ErrNotExist):
		return err
	case !isFolder && (strings.HasSuffix(dst, "/") || strings.HasSuffix(dst, "/.")):
		return fault.New(fault.NotFound, "the folder %s does not exist: create it first", dst)
	}
	parent, base := filepath.Split(strings.TrimRight(strings.TrimSuffix(dst, "/."), "/"))
	if u.fromGuest && isGitName(base) {
		return fault.New(fault.Forbidden, "a sandbox may not write %s: choose another name", dst)
	}
	if u.options.Parents && parent != "" {
		if err := os.MkdirAll(parent, 0o755); err != nil {
			return err
		}
	}
	u.top, u.renamed = name, base
	if u.tree, err = openTree(parent+".", u.fromGuest); errors.Is(err, fs.ErrNotExist) {
		return fault.New(fault.NotFound, "the folder %s does not exist: create it first", parent)
	}
	return err
}

func (u *unpacker) startBaseline() (*baselineWriter, error) {
	dir := u.tree.root().path + "/" + u.renamed
	present, err := os.ReadDir(dir)
	if owner := u.options.Owner; err == nil && len(present) == 0 && owner != nil {
		// An empty mount point stands for the copied folder, and its user must be able to add files.
		if err := os.Chown(dir, owner.UID, owner.GID); err != nil {
			return nil, err
		}
	}
	return newBaselineWriter(u.options.Baseline, dir, u.renamed, len(present) > 0)
}

func entryName(name string) string {
	if name == "./" {
		return "."
	}
	return strings.TrimSuffix(strings.TrimPrefix(name, "./"), "/")
}

// locate turns a name in the stream into a path in the tree, "" for its root.
func (u *unpacker) locate(name string) (string, error) {
	name = entryName(name)
	if name == "." && (u.top == "" || u.top == ".") {
		return u.renamed, nil
	}
	if err := checkPath(name); err != nil {
		return "", err
	}
	if u.top == "" || u.top == "." {
		return join(u.renamed, name), nil
	}
	if name != u.top && !strings.HasPrefix(name, u.top+"/") {
		return "", fault.New(fault.Forbidden, "the stream holds %q, which is outside %q", name, u.top)
	}
	return cmp.Or(u.renamed, u.top) + name[len(u.top):], nil
}

func (u *unpacker) skip(path string) {
	if len(u.skipped) < maxSkipped && !slices.Contains(u.skipped, path) {
		u.skipped = append(u.skipped, strings.Clone(path))
	}
}

// tarStream tells a whole archive from one cut between two entries, which archive/tar does not.
type tarStream struct {
	source io.Reader
	zeros  int  // how many the stream has ended with since the last entry
	failed bool // the source returned an error of its own
}

func (s *tarStream) Read(p []byte) (int, error) {
	n, err := s.source.Read(p)
	if data := len(bytes.TrimRight(p[:n], "\x00")); data > 0 {
		s.zeros = n - data
	} else {
		s.zeros += n
	}
	s.failed = err != nil && !errors.Is(err, io.EOF)
	return n, err
}

// next returns nil and no error at the end mark.
func (s *tarStream) next(entries *tar.Reader) (*tar.Header, error) {
	const endMark = 1024
	if _, err := io.Copy(io.Discard, entries); err != nil {
		return nil, err
	}
	s.zeros = 0
	header, err := entries.Next()
	switch {
	case err == nil:
		return header, nil
	case s.failed:
		return nil, err
	case !errors.Is(err, io.EOF):
		return nil, fault.New(fault.Corrupt, "the stream of files is damaged: %w", err)
	case s.zeros < endMark:
		return nil, io.ErrUnexpectedEOF
	}
	return nil, nil
}
