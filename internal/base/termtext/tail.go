package termtext

import (
	"bytes"
	"sync"
	"unicode/utf8"
)

// Tail is a writer that keeps only the end of what it is given.
// It is safe for concurrent use.
type Tail struct {
	mu      sync.Mutex
	limit   int
	written int64
	kept    []byte // up to twice the limit, so that small writes seldom move it
}

// NewTail returns a Tail that keeps the last limit bytes.
func NewTail(limit int) *Tail { return &Tail{limit: max(limit, 0)} }

// Write never fails.
func (t *Tail) Write(p []byte) (int, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.written += int64(len(p))
	end := p[max(0, len(p)-t.limit):]
	if len(t.kept)+len(end) > 2*t.limit {
		t.kept = append(t.kept[:0], t.kept[len(t.kept)-t.limit:]...)
	}
	t.kept = append(t.kept, end...)
	return len(p), nil
}

// String returns the kept text as valid UTF-8 within the limit. It starts on a
// character, and may still hold control characters.
func (t *Tail) String() string {
	t.mu.Lock()
	defer t.mu.Unlock()
	// Replacement characters can make the text longer, hence the second cut.
	return string(lastCharacters(bytes.ToValidUTF8(lastCharacters(t.kept, t.limit, t.truncated()), []byte("\uFFFD")), t.limit, true))
}

// Truncated reports whether more than the limit was written.
func (t *Tail) Truncated() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.truncated()
}

func (t *Tail) truncated() bool { return t.written > int64(t.limit) }

func lastCharacters(b []byte, limit int, cut bool) []byte {
	b = b[max(0, len(b)-limit):]
	for i := 1; cut && i < utf8.UTFMax && len(b) > 0 && !utf8.RuneStart(b[0]); i++ {
		b = b[1:]
	}
	return b
}
