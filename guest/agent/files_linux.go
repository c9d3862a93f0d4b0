package agent

import (
	"cmp"
	"errors"
	"io"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/guest/agentproto"
)

// resolve makes a path absolute. It does not clean it, since a final "/" or "/." has a meaning in a copy.
func resolve(path string) string {
	switch {
	case path == "":
		return agentproto.Workspace
	case strings.HasPrefix(path, "/"):
		return path
	}
	return agentproto.Workspace + "/" + path
}

// at runs f inside the target's container.
func (a *agent) at(target agentproto.Target, f func(path string, user account) error) error {
	in, err := a.registry.running(target.Container)
	if err != nil {
		return err
	}
	return in.inside(func() error { return f(resolve(target.Path), in.account.Load().account) })
}

// openRegular refuses what might block or never end, such as a FIFO or a device.
func openRegular(path string) (*os.File, error) {
	file, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK|unix.O_NOCTTY, 0)
	if err != nil {
		return nil, err
	}
	info, err := file.Stat()
	if err == nil {
		err = checkRegular(path, info)
	}
	if err != nil {
		file.Close()
		return nil, err
	}
	return file, nil
}

func checkRegular(path string, info fs.FileInfo) error {
	switch {
	case info.IsDir():
		return fault.New(fault.Invalid, "%s is a folder", path)
	case !info.Mode().IsRegular():
		return fault.New(fault.Invalid, "%s is not a regular file", path)
	}
	return nil
}

// makeFolders is os.MkdirAll, with what it makes belonging to user.
func makeFolders(dir string, user account) error {
	info, err := os.Stat(dir)
	if err == nil && !info.IsDir() {
		return fault.New(fault.Invalid, "%s is not a folder", dir)
	}
	if !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	dir = filepath.Clean(dir)
	if err := makeFolders(filepath.Dir(dir), user); err != nil {
		return err
	}
	if err := os.Mkdir(dir, 0o755); errors.Is(err, fs.ErrExist) {
		return nil // another request was quicker
	} else if err != nil {
		return err
	}
	return os.Chown(dir, int(user.uid), int(user.gid))
}

func (a *agent) stat(c *call, target *agentproto.Target) error {
	return a.at(*target, func(path string, _ account) error {
		info, err := os.Stat(path)
		if err == nil {
			modified := agentproto.Clock{UnixNano: info.ModTime().UnixNano()}
			c.answer(&agentproto.FileInfo{Mode: info.Mode(), Size: info.Size(), Modified: modified}, nil)
		}
		return err
	})
}

func (a *agent) readFile(c *call, target *agentproto.Target) error {
	return a.at(*target, func(path string, _ account) error {
		file, err := openRegular(path)
		if err != nil {
			return err
		}
		defer file.Close()
		return relay(c.Writer(agentproto.Data), file)
	})
}

func (a *agent) writeFile(c *call, request *agentproto.WriteFile) error {
	return a.at(request.Target, func(path string, user account) error {
		return replaceFile(path, request.Mode, user, c.Reader())
	})
}

// replaceFile writes beside the file and renames, so a fork in the middle leaves the copy with the old file.
func replaceFile(path string, mode fs.FileMode, user account, content io.Reader) error {
	if strings.HasSuffix(path, "/") {
		return fault.New(fault.Invalid, "%s names a folder; give the file's name", path)
	}
	if target, err := filepath.EvalSymlinks(path); err == nil {
		path = target
	}
	uid, gid := user.uid, user.gid
	old, err := os.Stat(path)
	if err == nil {
		stat := old.Sys().(*syscall.Stat_t)
		uid, gid, mode = stat.Uid, stat.Gid, cmp.Or(mode, old.Mode())
		err = checkRegular(path, old)
	} else if errors.Is(err, fs.ErrNotExist) {
		err = makeFolders(filepath.Dir(path), user)
	}
	if err != nil {
		return err
	}
	temp, err := os.CreateTemp(filepath.Dir(path), ".kosa8-*")
	if err != nil {
		return aboutFile(path, err)
	}
	defer temp.Close()
	if err = relay(temp, content); err == nil {
		err = errors.Join(temp.Chown(int(uid), int(gid)), temp.Chmod(cmp.Or(mode, 0o644)))
	}
	if err == nil {
		if err = os.Rename(temp.Name(), path); err == nil {
			return nil
		}
	}
	_ = os.Remove(temp.Name())
	if errors.Is(err, unix.EBUSY) {
		err = overwrite(path, temp) // a mount point, such as /etc/hosts
	}
	return aboutFile(path, err)
}

func overwrite(path string, content io.ReaderAt) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_TRUNC, 0)
	if err != nil {
		return err
	}
	return errors.Join(relay(file, io.NewSectionReader(content, 0, math.MaxInt64)), file.Close())
}

// aboutFile names the file that the user asked for in place of the temporary one.
func aboutFile(path string, err error) error {
	if errno, ok := errors.AsType[unix.Errno](err); ok {
		return &fs.PathError{Op: "write", Path: path, Err: errno}
	}
	return err
}
