// Package textfile reads the small text files that users name on the command
// line, in the forms that their editors save. It holds no locks.
package textfile

import (
	"fmt"
	"io"
	"os"
	"strings"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/termtext"
)

// Limits, in MiB.
const (
	maxSize     = 1
	maxVariants = 8 // a cluster takes thousands
)

// ParseVariants returns the commands in a file, one a line, without blank lines
// and comment lines. All else in a line is the shell's to read.
func ParseVariants(name string, r io.Reader) ([]string, error) {
	lines, err := readLines(name, r, maxVariants)
	if err != nil {
		return nil, err
	}
	var commands []string
	for i, line := range lines {
		command := strings.TrimSpace(line)
		if command == "" || command[0] == '#' {
			continue
		}
		// Running the halves of a continued command as two variants would mislead.
		if backslashes := len(command) - len(strings.TrimRight(command, `\`)); backslashes%2 == 1 {
			return nil, lineError(name, i, "the line ends in a backslash: put each command on one line")
		}
		commands = append(commands, command)
	}
	if commands == nil {
		return nil, fault.New(fault.Invalid, "%s has no commands: put one on each line", termtext.Name(name))
	}
	return commands, nil
}

func lineError(name string, index int, format string, args ...any) error {
	return fault.New(fault.Invalid, "%s:%d: %s", termtext.Name(name), index+1, fmt.Sprintf(format, args...))
}

// Read returns the text of the file at path, with plain line ends.
func Read(path string) (string, error) {
	file, err := os.Open(path)
	if err != nil {
		return "", fault.New(fault.CodeOfFile(err, fault.Invalid), "%w", err)
	}
	defer file.Close()
	lines, err := ReadLines(path, file)
	return strings.Join(lines, "\n"), err
}

// ReadLines returns a file's lines, without their ends.
func ReadLines(name string, r io.Reader) ([]string, error) { return readLines(name, r, maxSize) }

func readLines(name string, r io.Reader, maxMiB int64) ([]string, error) {
	data, err := io.ReadAll(io.LimitReader(r, maxMiB<<20+1))
	if err != nil {
		return nil, fault.New(fault.Invalid, "read %s: %w", termtext.Name(name), err)
	}
	if int64(len(data)) > maxMiB<<20 {
		return nil, fault.New(fault.Invalid, "%s is larger than %d MiB: check that it is the right file",
			termtext.Name(name), maxMiB)
	}
	decoded, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	if err != nil {
		return nil, fault.New(fault.Invalid, "read %s: %w", termtext.Name(name), err)
	}
	valid := utf8.Valid(data)                           // only then is a U+FFFD the user's own, and no sign of damage
	text := strings.TrimSuffix(string(decoded), "\x1a") // the end mark of DOS tools
	lines := strings.Split(strings.NewReplacer("\r\r\n", "\n", "\r\n", "\n", "\r", "\n").Replace(text), "\n")
	for i, line := range lines {
		// Files that were joined have a byte order mark on later lines too.
		lines[i] = strings.TrimLeft(line, "\ufeff")
		isComment := strings.HasPrefix(strings.TrimSpace(lines[i]), "#") // where a stray Latin-1 letter does no harm
		if strings.ContainsRune(line, 0) || !isComment && !valid && strings.ContainsRune(line, utf8.RuneError) {
			return nil, lineError(name, i, "this is not UTF-8 text: save the file as UTF-8")
		}
	}
	return lines, nil
}
