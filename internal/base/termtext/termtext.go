// Package termtext makes text from a guest or a user safe to show on a
// terminal, and keeps the end of a long output. A Tail's lock is a leaf.
package termtext

import (
	"strconv"
	"strings"
	"sync"
	"unicode"
	"unicode/utf8"
)

// Line returns s as one safe line. Escape sequences are dropped. Other control
// characters, direction marks and invalid bytes are spelled out, as in \x07.
func Line(s string) string { return sanitize(s, "") }

// Block is like Line, but keeps tabs and line ends.
func Block(s string) string { return sanitize(strings.ReplaceAll(s, "\r\n", "\n"), "\n\t") }

// Cell returns s as a safe line of at most limit characters, with each run of
// white space folded into one space.
func Cell(s string, limit int) string {
	if limit <= 0 {
		return ""
	}
	s = strings.Join(strings.Fields(sanitize(s, "\n\r\t")), " ")
	if utf8.RuneCountInString(s) <= limit {
		return s
	}
	return string([]rune(s)[:limit-1]) + "…"
}

// Name returns a file name as it is when it is plain, and quoted otherwise.
// Unlike Line it drops nothing, so two names never print as the same text.
func Name(s string) string {
	if s == "" || s[0] == '"' || s != strings.TrimSpace(s) || !utf8.ValidString(s) ||
		strings.ContainsFunc(s, isUnsafe) {
		return strconv.Quote(s)
	}
	return s
}

func sanitize(s, keep string) string {
	var out strings.Builder
	for len(s) > 0 {
		if n := sequenceLength(s); n > 0 {
			s = s[n:]
			continue
		}
		r, n := utf8.DecodeRuneInString(s)
		if (r == utf8.RuneError && n == 1) || (isUnsafe(r) && !strings.ContainsRune(keep, r)) {
			quoted := strconv.Quote(s[:n])
			out.WriteString(quoted[1 : len(quoted)-1])
		} else {
			out.WriteString(s[:n])
		}
		s = s[n:]
	}
	return out.String()
}

func isUnsafe(r rune) bool {
	const nonJoiner, joiner = 0x200c, 0x200d // Persian and emoji need these
	return r != nonJoiner && r != joiner && unicode.In(r, unicode.Cc, unicode.Cf, unicode.Zl, unicode.Zp)
}

// sequenceLength measures the complete CSI or OSC sequence that starts s, if any.
func sequenceLength(s string) int {
	switch {
	case strings.HasPrefix(s, "\x1b["):
		i := 2
		for i < len(s) && s[i] >= ' ' && s[i] < '@' {
			i++
		}
		if i < len(s) && s[i] >= '@' && s[i] <= '~' {
			return i + 1
		}
	case strings.HasPrefix(s, "\x1b]"):
		end := 2 + strings.IndexAny(s[2:], "\a\x1b\n")
		if s[end] == '\a' {
			return end + 1
		}
		if strings.HasPrefix(s[end:], "\x1b\\") {
			return end + 2
		}
	}
	return 0
}

// Tail is a writer that keeps only the end of what it is given.
// It is safe for concurrent use.
type Tail struct {
	mu      sync.Mutex
	limit   int
	written int64
	kept    []byte // up to two windows, so that small writes seldom move it
}

// NewTail returns a Tail that keeps the last limit bytes.
func NewTail(limit int) *Tail { return &Tail{limit: max(limit, 0)} }

// window has room for the whole of a character that the limit cuts through.
func (t *Tail) window() int { return t.limit + utf8.UTFMax }

// Write never fails.
func (t *Tail) Write(p []byte) (int, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.written += int64(len(p))
	end := p[max(0, len(p)-t.window()):]
	if len(t.kept)+len(end) > 2*t.window() {
		t.kept = append(t.kept[:0], t.kept[len(t.kept)-t.window():]...)
	}
	t.kept = append(t.kept, end...)
	return len(p), nil
}

// String returns the kept text as valid UTF-8 within the limit. It starts on a
// character, and may still hold control characters.
func (t *Tail) String() string {
	t.mu.Lock()
	defer t.mu.Unlock()
	text := strings.ToValidUTF8(string(t.kept[max(0, len(t.kept)-t.window()):]), "\uFFFD")
	return strings.ToValidUTF8(text[max(0, len(text)-t.limit):], "")
}

// Truncated reports whether more than the limit was written.
func (t *Tail) Truncated() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.written > int64(t.limit)
}
