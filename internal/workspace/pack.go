package workspace

import (
	"archive/tar"
	"bufio"
	"cmp"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// Contents names what a folder holds, as opposed to the folder itself.
func Contents(dir string) string {
	if dir == "" {
		return ""
	}
	return strings.TrimRight(dir, "/") + "/."
}

// topName is the name of the first entry that Pack writes for src.
func topName(src string) string {
	if name := filepath.Base(src); name != ".." && name != "/" {
		return name
	}
	return "."
}

// Pack writes a file, link or folder as a tar stream. Links are not followed,
// unless src itself ends in "/" or "/.". Sockets, pipes and devices are left
// out. After an error the stream has no end mark, so no reader takes it as whole.
func Pack(w io.Writer, src string) error {
	info, err := os.Lstat(src)
	if err != nil {
		return userError(err)
	}
	if !info.IsDir() && !isFileOrLink(info.Mode()) {
		return userError(fault.New(fault.Invalid,
			"%s is a device, pipe or socket: only files, folders and links can be copied", src))
	}
	p := NewPacker(w)
	if err := p.addAll(src, topName(src), info); err != nil {
		return userError(err)
	}
	return p.Close()
}

func isFileOrLink(mode fs.FileMode) bool { return mode.IsRegular() || mode.Type() == fs.ModeSymlink }

type inode struct{ device, number uint64 }

func inodeOf(info fs.FileInfo) (id inode, shared bool) {
	stat := info.Sys().(*syscall.Stat_t)
	return inode{widen(stat.Dev), stat.Ino}, stat.Nlink > 1
}

// widen hides that the types of stat's fields differ between systems.
func widen[T int32 | uint16 | uint32 | uint64](n T) uint64 { return uint64(n) }

// A Packer writes a tar stream, one entry at a time.
type Packer struct {
	out    *tar.Writer
	flush  func() error
	linked map[inode]string // the first name of each file that has several
	buffer []byte
}

// NewPacker starts a stream.
func NewPacker(w io.Writer) *Packer {
	out := bufio.NewWriterSize(w, bufferSize)
	return &Packer{tar.NewWriter(out), out.Flush, map[inode]string{}, make([]byte, bufferSize)}
}

// Close writes the end mark.
func (p *Packer) Close() error { return userError(cmp.Or(p.out.Close(), p.flush())) }

// Add writes a file, a link or an empty folder under a name, with its Token. It passes over one that has gone. If
// the same file is added again with link set both times, that is a hard link.
func (p *Packer) Add(path, name string, link bool) error {
	token := tokenAt(path) // first, so that a write from here on leaves the file with another
	info, err := os.Lstat(path)
	if err == nil {
		err = p.add(path, name, info, link, map[string]string{tokenRecord: strconv.FormatUint(uint64(token), 36)})
	}
	if isMissing(err) {
		return nil
	}
	return userError(err)
}

func (p *Packer) add(path, name string, info fs.FileInfo, link bool, records map[string]string) (err error) {
	header := &tar.Header{
		Name: name, ModTime: info.ModTime(), PAXRecords: records,
		Mode:   int64(info.Sys().(*syscall.Stat_t).Mode & 0o7777),
		Format: tar.FormatPAX, // keeps fractions of a second, which build tools compare
	}
	switch info.Mode().Type() {
	case fs.ModeDir:
		header.Typeflag, header.Name = tar.TypeDir, name+"/"
		return p.out.WriteHeader(header)
	case fs.ModeSymlink:
		header.Typeflag = tar.TypeSymlink
		if header.Linkname, err = os.Readlink(path); err != nil {
			return err
		}
		return p.out.WriteHeader(header)
	case 0:
		return p.addFile(path, header, info, link)
	}
	return nil
}

func (p *Packer) addAll(path, name string, info fs.FileInfo) error {
	if err := p.add(path, name, info, false, nil); err != nil || !info.IsDir() {
		return err
	}
	children, err := os.ReadDir(path)
	if err != nil {
		return err
	}
	for _, child := range children {
		info, err := child.Info()
		if isMissing(err) {
			continue
		}
		if err != nil {
			return err
		}
		if err := p.addAll(path+"/"+child.Name(), name+"/"+child.Name(), info); err != nil {
			return err
		}
	}
	return nil
}

func (p *Packer) addFile(path string, header *tar.Header, info fs.FileInfo, link bool) error {
	id, shared := inodeOf(info)
	if first, seen := p.linked[id]; seen && (shared || link) {
		header.Typeflag, header.Linkname = tar.TypeLink, first
		return p.out.WriteHeader(header)
	}
	file, err := openFile(path)
	if err != nil {
		return err
	}
	defer file.Close()
	if shared || link {
		p.linked[id] = header.Name
	}
	header.Typeflag, header.Size = tar.TypeReg, info.Size()
	if err := p.out.WriteHeader(header); err != nil {
		return err
	}
	return copyExactly(p.out, file, header.Size, path, p.buffer)
}

// openFile neither follows a link nor waits on a pipe that has taken a file's place.
func openFile(path string) (*os.File, error) {
	return os.OpenFile(path, os.O_RDONLY|syscall.O_NOFOLLOW|syscall.O_NONBLOCK, 0)
}

func copyExactly(w io.Writer, r io.Reader, size int64, path string, buffer []byte) error {
	n, err := io.CopyBuffer(struct{ io.Writer }{w}, io.LimitReader(r, size), buffer)
	if n < size && (err == nil || errors.Is(err, io.EOF)) {
		return fault.New(fault.Conflict, "%s shrank while it was being read: try again once nothing writes to it", path)
	}
	return err
}
