package patch

import (
	"bufio"
	"compress/zlib"
	"encoding/binary"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/aymanbagabas/go-udiff/lcs"
)

const (
	contextLines = 3
	bytesPerLine = 52
	base85Digits = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~"
	lengthDigits = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
)

// output leaves errors to Flush, as a bufio.Writer keeps its first.
type output struct{ *bufio.Writer }

func newOutput(w io.Writer) output { return output{bufio.NewWriter(w)} }

func (o output) printf(format string, args ...any) { fmt.Fprintf(o, format, args...) }

func (o output) hunks(oldText, newText string) {
	before, after := slices.Collect(strings.Lines(oldText)), slices.Collect(strings.Lines(newText))
	for edits := lcs.DiffLines(before, after); len(edits) > 0; {
		n := 1
		for n < len(edits) && edits[n].Start-edits[n-1].End <= 2*contextLines {
			n++
		}
		o.hunk(before, after, edits[:n])
		edits = edits[n:]
	}
}

func (o output) hunk(before, after []string, edits []lcs.Diff) {
	first, last := edits[0], edits[len(edits)-1]
	leading, trailing := min(contextLines, first.Start), min(contextLines, len(before)-last.End)
	o.printf("@@ -%s +%s @@\n", lineRange(first.Start-leading, last.End+trailing), lineRange(first.ReplStart-leading, last.ReplEnd+trailing))
	at := first.Start - leading
	for _, edit := range edits {
		o.lines(' ', before[at:edit.Start])
		o.lines('-', before[edit.Start:edit.End])
		o.lines('+', after[edit.ReplStart:edit.ReplEnd])
		at = edit.End
	}
	o.lines(' ', before[at:at+trailing])
}

func lineRange(start, end int) string {
	return fmt.Sprintf("%d,%d", min(start+1, end), end-start)
}

func (o output) lines(mark rune, lines []string) {
	for _, line := range lines {
		o.printf("%c%s", mark, line)
		if !strings.HasSuffix(line, "\n") {
			o.printf("\n\\ No newline at end of file\n")
		}
	}
}

// literal prints whole contents in git's binary form: zlib, in lines of base 85.
func (o output) literal(contents *io.SectionReader) error {
	o.printf("literal %d\n", contents.Size())
	lines := &base85Writer{out: o}
	compressed := zlib.NewWriter(lines)
	if _, err := io.Copy(compressed, contents); err != nil {
		return err
	}
	if err := compressed.Close(); err != nil {
		return err
	}
	err := lines.writeLine()
	o.printf("\n")
	return err
}

type base85Writer struct {
	out    output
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
