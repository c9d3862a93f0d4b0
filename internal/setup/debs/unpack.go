package debs

import (
	"archive/tar"
	"bufio"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"strconv"
	"strings"

	"github.com/kosa8-vmm/kosa8/internal/base/decompress"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

const (
	// SourcesFile, at the top of an unpacked folder, has a line for each package that says where its source code is.
	SourcesFile = "SOURCES"

	maxUnpacked = 4 << 30
	maxFiles    = 100_000
	maxControl  = 1 << 20
)

// UnpackFile is Unpack for a file.
func UnpackFile(name, dir string) error {
	f, err := os.Open(name)
	if err != nil {
		return err
	}
	defer f.Close()
	if err := Unpack(f, dir); err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	return nil
}

// Unpack writes the regular files of a package into dir, and adds a line to SourcesFile.
// Links, owners and modes are dropped, and nothing in the package is run.
func Unpack(deb io.Reader, dir string) error {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()

	in := bufio.NewReader(deb)
	if magic, _ := in.Peek(8); string(magic) != "!<arch>\n" {
		return fault.New(fault.Invalid, "not a Debian package (.deb)")
	}
	_, _ = in.Discard(8) // just peeked
	for done := false; !done; {
		done, err = unpackMember(in, root)
		if _, local := errors.AsType[*fs.PathError](err); local {
			return err
		} else if err != nil {
			return fault.New(fault.Corrupt, "the package is truncated or damaged: %w", err)
		}
	}
	return nil
}

// unpackMember reports whether the member was the one with the package's files, which is the last that matters.
func unpackMember(in *bufio.Reader, root *os.Root) (last bool, err error) {
	name, member, err := nextMember(in)
	if err != nil {
		return false, err
	}
	if last = strings.HasPrefix(name, "data.tar"); last {
		err = eachFile(member, func(name string, r io.Reader) error { return write(root, name, r, os.O_TRUNC) })
	} else if strings.HasPrefix(name, "control.tar") {
		err = eachFile(member, func(name string, r io.Reader) error { return recordSource(root, name, r) })
	}
	if err == nil {
		// An archive that was cut between two files looks complete, so the member's size is checked too.
		_, err = io.CopyN(io.Discard, member, member.N)
	}
	return last, err
}

// nextMember reads a header of ar(5): a name of 16 bytes, and a decimal size at byte 48.
func nextMember(in *bufio.Reader) (string, *io.LimitedReader, error) {
	if padding, _ := in.Peek(1); string(padding) == "\n" {
		_, _ = in.Discard(1) // just peeked
	}
	var header [60]byte
	if _, err := io.ReadFull(in, header[:]); err != nil {
		return "", nil, err
	}
	size, err := strconv.ParseUint(strings.TrimSpace(string(header[48:58])), 10, 63)
	if err != nil {
		return "", nil, err
	}
	return string(header[:16]), &io.LimitedReader{R: in, N: int64(size)}, nil
}

func eachFile(member io.Reader, visit func(name string, contents io.Reader) error) error {
	plain, err := decompress.NewReader(member)
	if err != nil {
		return err
	}
	defer plain.Close()
	archive := tar.NewReader(plain)
	room := int64(maxUnpacked)
	for range maxFiles {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			// The checksum comes after the archive's end.
			_, err := io.Copy(io.Discard, io.LimitReader(plain, room))
			return err
		} else if err != nil {
			return err
		}
		if header.Typeflag != tar.TypeReg {
			continue
		}
		if room -= header.Size; room < 0 {
			return errors.New("it unpacks to more than 4 GiB")
		}
		if err := visit(path.Clean("/" + header.Name)[1:], archive); err != nil {
			return err
		}
	}
	return fmt.Errorf("it has more than %d files", maxFiles)
}

func recordSource(root *os.Root, name string, contents io.Reader) error {
	if name != "control" {
		return nil
	}
	data, err := io.ReadAll(io.LimitReader(contents, maxControl))
	if err != nil {
		return err
	}
	control := string(data)
	pkg, version := field(control, "Package"), field(control, "Version")
	source, sourceVersion := pkg, version
	if words := strings.Fields(field(control, "Source")); len(words) > 1 {
		source, sourceVersion = words[0], strings.Trim(words[1], "()")
	} else if len(words) == 1 {
		source = words[0]
	}
	line := fmt.Sprintf("%s %s: apt-get source %s=%s", pkg, version, source, sourceVersion)
	if others := field(control, "Built-Using"); others != "" {
		line += " (built using " + others + ")"
	}
	return write(root, SourcesFile, strings.NewReader(line+"\n"), os.O_APPEND)
}

func write(root *os.Root, name string, contents io.Reader, flag int) error {
	if err := root.MkdirAll(path.Dir(name), 0o700); err != nil {
		return err
	}
	f, err := root.OpenFile(name, os.O_WRONLY|os.O_CREATE|flag, 0o600)
	if err != nil {
		return err
	}
	// ReadFrom would report the package's errors as the file's.
	_, err = io.Copy(struct{ io.Writer }{f}, contents)
	return errors.Join(err, f.Close())
}
