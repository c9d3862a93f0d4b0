// Package patch describes a change set: as a patch that git apply takes, as counts
// of lines, and as a digest. It is apart from workspace to keep hashing and
// compression out of the guest agent. It holds no locks.
package patch

import (
	"bufio"
	"compress/zlib"
	"crypto/sha1"
	"encoding/binary"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/aymanbagabas/go-udiff/lcs"

	"github.com/kosa8-vmm/kosa8/internal/base/termtext"
	"github.com/kosa8-vmm/kosa8/internal/workspace"
)

// Write prints every change that git can express, which leaves out permissions
// other than the owner's right to run a file.
func Write(w io.Writer, s *workspace.ChangeSet) error {
	if err := s.CheckContents(); err != nil {
		return err
	}
	p := printer{bufio.NewWriter(w)}
	for _, c := range s.Changes {
		if c.Kind == "" {
			continue
		}
		versions := [][2]*workspace.File{{c.Old, c.New}}
		if c.Kind == workspace.Modified && c.Old.Mode.Type() != c.New.Mode.Type() {
			versions = [][2]*workspace.File{{c.Old, nil}, {nil, c.New}}
		}
		for _, v := range versions {
			if err := p.file(c.Path, v[0], v[1]); err != nil {
				return fmt.Errorf("print the patch for %s: %w", termtext.Name(c.Path), err)
			}
		}
	}
	return p.out.Flush()
}

// printer leaves errors to Flush, as a bufio.Writer keeps its first.
type printer struct{ out *bufio.Writer }

func (p printer) printf(format string, args ...any) { fmt.Fprintf(p.out, format, args...) }

// version is one side of a file's change.
type version struct {
	id     string // of git's blob
	text   string
	binary bool
}

func (p printer) load(f *workspace.File) (version, error) {
	if f == nil {
		return version{id: strings.Repeat("0", 2*sha1.Size)}, nil
	}
	hash := sha1.New()
	fmt.Fprintf(hash, "blob %d\x00", f.Size)
	var text strings.Builder
	contents := io.Reader(f.Open())
	if f.Size <= workspace.MaxTextSize {
		contents = io.TeeReader(contents, &text)
	}
	_, err := io.Copy(hash, contents)
	isBinary := f.Size > workspace.MaxTextSize || strings.Contains(text.String(), "\x00")
	return version{fmt.Sprintf("%x", hash.Sum(nil)), text.String(), isBinary}, err
}

func (p printer) file(path string, oldFile, newFile *workspace.File) error {
	before, err := p.load(oldFile)
	if err != nil {
		return err
	}
	after, err := p.load(newFile)
	if err != nil {
		return err
	}
	oldName, newName := quote("a/"+path), quote("b/"+path)
	header, sameMode := fmt.Sprintf("diff --git %s %s\n", oldName, newName), ""
	switch {
	case oldFile == nil:
		p.printf("%snew file mode %o\n", header, newFile.GitMode())
		oldName = "/dev/null"
	case newFile == nil:
		p.printf("%sdeleted file mode %o\n", header, oldFile.GitMode())
		newName = "/dev/null"
	case oldFile.GitMode() != newFile.GitMode():
		p.printf("%sold mode %o\nnew mode %o\n", header, oldFile.GitMode(), newFile.GitMode())
	case before.id != after.id:
		p.printf("%s", header)
		sameMode = fmt.Sprintf(" %o", newFile.GitMode())
	}
	if before.id == after.id {
		return nil
	}
	p.printf("index %s..%s%s\n", before.id, after.id, sameMode)
	if before.binary || after.binary {
		p.printf("GIT binary patch\n")
		if err := p.literal(newFile.Open()); err != nil {
			return err
		}
		return p.literal(oldFile.Open()) // for git apply --reverse
	}
	if before.text != after.text {
		p.printf("--- %s\n+++ %s\n", endName(oldName), endName(newName))
		p.hunks(before.text, after.text)
	}
	return nil
}

// endName marks where a name with spaces ends, lest the rest be taken for a date.
func endName(name string) string {
	if strings.Contains(name, " ") {
		return name + "\t"
	}
	return name
}

// quote spells a name as git does by default, in ASCII.
func quote(name string) string {
	var quoted strings.Builder
	for _, c := range []byte(name) {
		switch {
		case c == '"' || c == '\\':
			quoted.Write([]byte{'\\', c})
		case c < ' ' || c > '~':
			fmt.Fprintf(&quoted, `\%03o`, c)
		default:
			quoted.WriteByte(c)
		}
	}
	// Unquoted, a folder name that ends in a space defeats git's search for the second name.
	if quoted.Len() == len(name) && !strings.Contains(name, " /") {
		return name
	}
	return `"` + quoted.String() + `"`
}

const (
	contextLines = 3
	bytesPerLine = 52
	base85Digits = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~"
	lengthDigits = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
)

func linesOf(text string) []string { return slices.Collect(strings.Lines(text)) }

func (p printer) hunks(oldText, newText string) {
	before, after := linesOf(oldText), linesOf(newText)
	for edits := lcs.DiffLines(before, after); len(edits) > 0; {
		n := 1
		for n < len(edits) && edits[n].Start-edits[n-1].End <= 2*contextLines {
			n++
		}
		p.hunk(before, after, edits[:n])
		edits = edits[n:]
	}
}

func (p printer) hunk(before, after []string, edits []lcs.Diff) {
	first, last := edits[0], edits[len(edits)-1]
	leading, trailing := min(contextLines, first.Start), min(contextLines, len(before)-last.End)
	p.printf("@@ -%s +%s @@\n", lineRange(first.Start-leading, last.End+trailing),
		lineRange(first.ReplStart-leading, last.ReplEnd+trailing))
	at := first.Start - leading
	for _, edit := range edits {
		p.lines(' ', before[at:edit.Start])
		p.lines('-', before[edit.Start:edit.End])
		p.lines('+', after[edit.ReplStart:edit.ReplEnd])
		at = edit.End
	}
	p.lines(' ', before[at:at+trailing])
}

func lineRange(start, end int) string {
	return fmt.Sprintf("%d,%d", min(start+1, end), end-start)
}

func (p printer) lines(mark rune, lines []string) {
	for _, line := range lines {
		p.printf("%c%s", mark, line)
		if !strings.HasSuffix(line, "\n") {
			p.printf("\n\\ No newline at end of file\n")
		}
	}
}

// literal prints whole contents in git's binary form: zlib, in lines of base 85.
func (p printer) literal(contents *io.SectionReader) error {
	p.printf("literal %d\n", contents.Size())
	lines := &base85Writer{out: p.out}
	compressed := zlib.NewWriter(lines)
	if _, err := io.Copy(compressed, contents); err != nil {
		return err
	}
	if err := compressed.Close(); err != nil {
		return err
	}
	err := lines.writeLine()
	p.printf("\n")
	return err
}

type base85Writer struct {
	out    *bufio.Writer
	line   [bytesPerLine]byte
	filled int
}

func (w *base85Writer) Write(p []byte) (written int, err error) {
	for written < len(p) && err == nil {
		if w.filled == bytesPerLine {
			err = w.writeLine()
		}
		n := copy(w.line[w.filled:], p[written:])
		w.filled, written = w.filled+n, written+n
	}
	return written, err
}

func (w *base85Writer) writeLine() error {
	clear(w.line[w.filled:])
	text := append(w.out.AvailableBuffer(), lengthDigits[w.filled-1])
	for i := 0; i < w.filled; i += 4 {
		group := binary.BigEndian.Uint32(w.line[i:])
		for weight := uint32(85 * 85 * 85 * 85); weight > 0; weight /= 85 {
			text = append(text, base85Digits[group/weight%85])
		}
	}
	w.filled = 0
	_, err := w.out.Write(append(text, '\n'))
	return err
}
