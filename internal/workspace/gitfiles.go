package workspace

import (
	"bytes"
	"encoding/binary"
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
func trackedPaths(git, folder string) []string {
	const sha1Size, sha256Size = 20, 32
	index := readSmallFile(git + "/index")
	paths := parseGitIndex(index, sha1Size)
	if paths == nil {
		paths = parseGitIndex(index, sha256Size)
	}
	for i, path := range paths {
		paths[i] = join(folder, path)
	}
	slices.Sort(paths)
	return paths
}

// parseGitIndex reads versions 2 to 4 of gitformat-index(5), and returns nil for anything else.
func parseGitIndex(data []byte, hashSize int) (paths []string) {
	const headerSize, statSize, extendedFlag, lengthMask = 12, 40, 0x4000, 0xfff
	if len(data) < headerSize || string(data[:7]) != "DIRC\x00\x00\x00" || data[7] < 2 || data[7] > 4 {
		return nil
	}
	compressed, count := data[7] == 4, binary.BigEndian.Uint32(data[8:])
	data = data[headerSize:]
	previous := ""
	for range count {
		at := statSize + hashSize + 2
		if len(data) < at+4 {
			return nil
		}
		flags := binary.BigEndian.Uint16(data[at-2:])
		if flags&extendedFlag != 0 {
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
			return nil
		}
		previous = previous[:kept] + string(data[at:at+length])
		paths = append(paths, previous)
		if at += length + 1; !compressed {
			at = (at + 7) &^ 7
		}
		data = data[min(at, len(data)):]
	}
	return paths
}
