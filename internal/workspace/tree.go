package workspace

import (
	"errors"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// tree reaches the folders under a root without following any link. os.Root
// alone would follow one that stays inside, such as a link to .git. Asking the
// file system at each step, rather than remembering names, also holds where
// several spellings name one file.
type tree struct {
	guardGit bool
	open     []*folder // the root, then the way to the folder last asked for
}

type folder struct {
	*os.Root
	name   string
	path   string      // as the process names it
	git    fs.FileInfo // the repository that this folder's .git stands for, if guarded
	handle *os.File    // opened on demand, for the calls that os.Root lacks
}

// blockedError reports that something other than a folder lies on the way.
type blockedError struct{ path string }

func (e *blockedError) Error() string {
	return e.path + " is a file or a link, so a folder cannot be copied over it"
}

func openTree(dir string, guardGit bool) (*tree, error) {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return nil, err
	}
	t := &tree{guardGit: guardGit}
	t.push(root, "", dir)
	return t, nil
}

func (t *tree) root() *folder { return t.open[0] }

func (t *tree) push(root *os.Root, name, path string) {
	f := &folder{Root: root, name: name, path: path}
	if t.guardGit {
		if git := gitFolder(path); git != "" {
			f.git, _ = os.Stat(git)
		}
	}
	t.open = append(t.open, f)
}

// closeFrom closes the open folders at that depth and below; the root's is 0.
func (t *tree) closeFrom(depth int) {
	for _, f := range t.open[depth:] {
		f.Close()
		if f.handle != nil {
			f.handle.Close()
		}
	}
	t.open = t.open[:depth]
}

// folder opens path ("" for the root), valid until the next call. If create is
// not nil, it is called to make each folder that is missing.
func (t *tree) folder(path string, create func(parent *folder, path string) error) (*folder, error) {
	if path == "" {
		return t.root(), nil
	}
	depth, end := 0, -1
	for name := range strings.SplitSeq(path, "/") {
		depth, end = depth+1, end+1+len(name)
		if depth < len(t.open) && t.open[depth].name == name {
			continue
		}
		t.closeFrom(depth)
		parent := t.open[depth-1]
		info, err := parent.Lstat(name)
		if errors.Is(err, fs.ErrNotExist) && create != nil {
			if err = create(parent, path[:end]); err == nil {
				info, err = parent.Lstat(name)
			}
		}
		if err != nil {
			return nil, err
		}
		if !info.IsDir() {
			return nil, fault.New(fault.Invalid, "%w", &blockedError{path[:end]})
		}
		for _, above := range t.open {
			if above.git != nil && os.SameFile(above.git, info) {
				return nil, fault.New(fault.Forbidden,
					"%s holds a git repository's own files, which a sandbox may not write", path[:end])
			}
		}
		child, err := parent.OpenRoot(name)
		if err != nil {
			return nil, err
		}
		t.push(child, name, filepath.Join(parent.path, name))
	}
	return t.open[depth], nil
}

func (f *folder) descriptor() (_ int, err error) {
	if f.handle == nil {
		if f.handle, err = f.Open("."); err != nil {
			return 0, err
		}
	}
	return int(f.handle.Fd()), nil
}

// setTime sets the times of name itself, even if it is a link.
func (f *folder) setTime(name string, when time.Time) error {
	fd, err := f.descriptor()
	if err != nil {
		return err
	}
	stamp := unix.Timespec{Sec: when.Unix(), Nsec: int64(when.Nanosecond())}
	return os.NewSyscallError("set the time of "+name,
		unix.UtimesNanoAt(fd, name, []unix.Timespec{stamp, stamp}, unix.AT_SYMLINK_NOFOLLOW))
}

// openContents reads a file, or the target of a link.
func (f *folder) openContents(name string, mode fs.FileMode) (io.ReadCloser, error) {
	if mode.IsRegular() {
		return f.OpenFile(name, os.O_RDONLY|unix.O_NONBLOCK, 0)
	}
	target, err := f.Readlink(name)
	return io.NopCloser(strings.NewReader(target)), err
}

// find returns the folder that holds path, and nil if path is not there, or only by way of a link.
func (t *tree) find(path string) (parent *folder, name string, found fs.FileInfo, err error) {
	above, name := split(path)
	if parent, err = t.folder(above, nil); err == nil {
		found, err = parent.Lstat(name)
	}
	if isAbsent(err) {
		return nil, name, nil, nil
	}
	return parent, name, found, err
}

func isAbsent(err error) bool {
	_, blocked := errors.AsType[*blockedError](err)
	return blocked || isMissing(err)
}

func temporaryName() string { return ".kosa8-" + strconv.FormatUint(rand.Uint64(), 36) }
