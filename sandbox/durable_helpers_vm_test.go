//go:build vm && linux

package sandbox

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

// again prepares to run the present test in a process of its own, with more variables.
func again(t *testing.T, env ...string) *exec.Cmd {
	name, _, _ := strings.Cut(t.Name(), "/")
	command := exec.CommandContext(t.Context(), get(os.Executable())(t), "-test.v", "-test.run=^"+name+"$")
	command.Env = append(os.Environ(), env...)
	command.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	return command
}

// storeWithTemplate returns a chunk store's folder whose copy spares a home the boot.
func storeWithTemplate(t *testing.T) string {
	m := manager(t)
	exportTemplate(t)
	settle(t, m)
	must(t, m.chunks.Collect(t.Context()))
	return m.path(chunksDir)
}

// copyTree copies a folder that nothing is changing. It links the bulky files, which never change once named.
func copyTree(t *testing.T, from, to string) {
	t.Helper()
	must(t, filepath.WalkDir(from, func(path string, entry fs.DirEntry, err error) error {
		target := filepath.Join(to, strings.TrimPrefix(path, from))
		switch {
		case err != nil:
			return err
		case entry.IsDir():
			return os.MkdirAll(target, 0o700)
		case (filepath.Ext(path) == ".pack" || filepath.Ext(path) == ".erofs") && os.Link(path, target) == nil:
			return nil
		}
		return copySparse(path, target)
	}))
}

func copySparse(from, to string) error {
	source, err := os.Open(from)
	if err != nil {
		return err
	}
	defer source.Close()
	target, err := os.Create(to)
	if err != nil {
		return err
	}
	defer target.Close()
	for end := int64(0); ; {
		start, err := source.Seek(end, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) {
			if end, err = source.Seek(0, io.SeekEnd); err == nil {
				err = target.Truncate(end)
			}
			return err
		}
		if err == nil {
			end, err = source.Seek(start, unix.SEEK_HOLE)
		}
		if err == nil {
			_, err = io.Copy(io.NewOffsetWriter(target, start), io.NewSectionReader(source, start, end-start))
		}
		if err != nil {
			return err
		}
	}
}

// wantEverythingBack returns a check that removes every sandbox, and finds the host as it is now.
func wantEverythingBack(t *testing.T) (check func()) {
	m := manager(t)
	must(t, create(t, "warm", Config{}).Remove(t.Context()))
	before := measureHoldings(t, m)
	return func() {
		t.Helper()
		removeAll(m)
		wantNothing(t, m)
		wantHoldings(t, m, "after removing everything", before, nil)
	}
}
