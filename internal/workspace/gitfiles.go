package workspace

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

const maxGitFile = 128 << 20

// readSmallFile returns nil for all that is not a readable file of a sane size, as git passes over those too.
func readSmallFile(path string) []byte {
	file, err := openFile(path)
	if err != nil {
		return nil
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil || !info.Mode().IsRegular() || info.Size() > maxGitFile {
		return nil
	}
	data := make([]byte, info.Size())
	n, _ := io.ReadFull(file, data)
	return data[:n]
}

// gitFolder returns the folder that dir's .git is or points to, or "".
func gitFolder(dir string) string {
	info, err := os.Stat(dir + "/.git")
	if err != nil {
		return ""
	}
	if info.IsDir() {
		return dir + "/.git"
	}
	if target, ok := strings.CutPrefix(string(readSmallFile(dir+"/.git")), "gitdir: "); ok {
		return pathFrom(dir, target)
	}
	return ""
}

func pathFrom(dir, line string) string {
	if line = strings.TrimRight(line, "\r\n"); filepath.IsAbs(line) {
		return line
	}
	return dir + "/" + line
}

// trackedPaths lists, sorted and joined to folder, the paths in a repository's index.
func trackedPaths(git, folder string) (paths []string) {
	indexes := []string{"index"}
	children, _ := os.ReadDir(git)
	for _, child := range children {
		// A split index keeps most names there. One that has since left it is merely never ignored.
		if strings.HasPrefix(child.Name(), "sharedindex.") {
			indexes = append(indexes, child.Name())
		}
	}
	for _, name := range indexes {
		entries, _ := ParseGitIndex(readSmallFile(git + "/" + name))
		for _, entry := range entries {
			paths = append(paths, join(folder, entry.Path))
		}
	}
	slices.Sort(paths)
	return paths
}

// IndexEntry is a line of a git index.
type IndexEntry struct {
	Path, Object                  string
	Mode                          uint32
	Stage                         int
	SkipWorktree, AssumeUnchanged bool
}

// ParseGitIndex returns nil for what is not an index. The entries are not whole in a split or sparse one.
func ParseGitIndex(data []byte) (entries []IndexEntry, whole bool) {
	const sha1Size, sha256Size, extensionHeader = 20, 32, 8
	for _, hashSize := range []int{sha1Size, sha256Size} {
		entries, rest, ok := parseGitIndex(data, hashSize)
		if !ok {
			continue
		}
		// An extension that does not start with a capital is one that a reader must understand.
		for len(rest) >= extensionHeader+hashSize && rest[0] >= 'A' && rest[0] <= 'Z' {
			rest = rest[min(extensionHeader+int(binary.BigEndian.Uint32(rest[4:])), len(rest)):]
		}
		return entries, len(rest) <= sha256Size
	}
	return nil, false
}

// parseGitIndex reads versions 2 to 4 of gitformat-index(5), up to the extensions.
func parseGitIndex(data []byte, hashSize int) (entries []IndexEntry, rest []byte, ok bool) {
	const headerSize, modeOffset, statSize = 12, 24, 40
	const assumeFlag, extendedFlag, skipFlag, stageShift, lengthMask = 0x8000, 0x4000, 0x4000, 12, 0xfff
	if len(data) < headerSize || string(data[:7]) != "DIRC\x00\x00\x00" || data[7] < 2 || data[7] > 4 {
		return nil, nil, false
	}
	compressed, count := data[7] == 4, binary.BigEndian.Uint32(data[8:])
	data = data[headerSize:]
	previous := ""
	for range count {
		at := statSize + hashSize + 2
		if len(data) < at+4 {
			return nil, nil, false
		}
		flags := binary.BigEndian.Uint16(data[at-2:])
		entry := IndexEntry{
			Object: hex.EncodeToString(data[statSize:][:hashSize]), Mode: binary.BigEndian.Uint32(data[modeOffset:]),
			Stage: int(flags >> stageShift & 3), AssumeUnchanged: flags&assumeFlag != 0,
		}
		if flags&extendedFlag != 0 {
			entry.SkipWorktree = binary.BigEndian.Uint16(data[at:])&skipFlag != 0
			at += 2
		}
		kept := 0
		if compressed {
			dropped := int(data[at])
			if at++; dropped >= 0x80 { // two bytes cover any path within the limit
				dropped = (dropped-0x80+1)<<7 | int(data[at])
				at++
			}
			kept = len(previous) - dropped
		}
		length := bytes.IndexByte(data[at:], 0)
		whole := kept + length
		if length < 0 || kept < 0 || whole > maxPathLength || min(whole, lengthMask) != int(flags&lengthMask) {
			return nil, nil, false
		}
		previous = previous[:kept] + string(data[at:at+length])
		entry.Path = previous
		entries = append(entries, entry)
		if at += length + 1; !compressed {
			at = (at + 7) &^ 7
		}
		data = data[min(at, len(data)):]
	}
	return entries, data, true
}
