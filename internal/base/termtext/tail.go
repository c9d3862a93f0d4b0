package termtext

import (
	"strings"
	"sync"
	"unicode/utf8"
)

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
