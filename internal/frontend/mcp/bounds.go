package mcp

import (
	"bytes"
	"errors"
	"maps"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/internal/api/wire"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/termtext"
)

// Limits on what goes into a model's context, in bytes unless they say otherwise.
const (
	defaultOutput = 16 << 10
	maxOutput     = 256 << 10
	maxMessage    = 2 << 10
	maxChanges    = 16 << 10 // for one list of files, or all of an explore's lists
	maxTails      = 32 << 10 // for all of an explore's output
	maxListed     = 300      // sandboxes, or snapshots
	changeCost    = 32       // of a change's JSON, besides its path
)

func outputLimit(asked int) (int, error) {
	switch {
	case asked == 0:
		return defaultOutput, nil
	case asked < utf8.UTFMax || asked > maxOutput:
		return 0, fault.New(fault.Invalid, "max_bytes is %d; it goes from %d to %d", asked, utf8.UTFMax, maxOutput)
	}
	return asked, nil
}

// wholeCharacters drops a character that the end of data cuts through.
func wholeCharacters(data []byte) []byte {
	_, whole, _ := unicode.UTF8.NewDecoder().Transform(make([]byte, utf8.UTFMax*len(data)), data, false)
	return data[:whole]
}

func shorten(text string, limit int) string {
	if len(text) <= limit {
		return text
	}
	return string(wholeCharacters([]byte(text[:limit]))) + " [cut]"
}

func tail(text string, limit int) (_ string, cut bool) {
	end := termtext.NewTail(limit)
	_, _ = end.Write([]byte(text)) // it never fails
	return end.String(), end.Truncated()
}

var errWindowFull = errors.New("the window is full")

// A window keeps a part of what is written to it, and then fails so that the transfer ends.
type window struct {
	skip      int64
	skipLines int
	limit     int
	maxLines  int // 0 is no limit

	skippedForLines int64
	lines           int
	data            []byte
	full            bool // there was more
}

func (w *window) Write(p []byte) (int, error) {
	skipped := min(w.skip, int64(len(p)))
	w.skip -= skipped
	rest := p[skipped:]
	for w.skipLines > 0 && len(rest) > 0 {
		_, after, ended := bytes.Cut(rest, []byte("\n"))
		if w.skippedForLines, rest = w.skippedForLines+int64(len(rest)-len(after)), after; ended {
			w.skipLines--
		}
	}
	room := w.limit - len(w.data)
	if w.maxLines > 0 {
		wanted := 0
		for line := range bytes.Lines(rest) {
			if w.lines < w.maxLines {
				wanted, w.lines = wanted+len(line), w.lines+bytes.Count(line, []byte("\n"))
			}
		}
		room = min(room, wanted)
	}
	w.data = append(w.data, rest[:min(room, len(rest))]...)
	if len(rest) > room {
		w.full = true
		return 0, errWindowFull
	}
	return len(p), nil
}

// fitChanges returns as many of the first changes as fit in budget bytes.
func fitChanges(changes []client.Change, budget int) (_ []client.Change, cut bool) {
	for i, c := range changes {
		if budget -= len(c.Path) + changeCost; budget < 0 {
			return changes[:i], true
		}
	}
	return append([]client.Change{}, changes...), false
}

// seconds never rounds to 0, which means no limit. The daemon refuses a negative duration.
func seconds(s float64) time.Duration { return wire.Millis(s * 1000).Duration() }

func environment(env map[string]string) (list []string, _ error) {
	for _, key := range slices.Sorted(maps.Keys(env)) {
		if strings.Contains(key, "=") {
			return nil, fault.New(fault.Invalid, "the name of the variable %q has an =", key)
		}
		list = append(list, key+"="+env[key])
	}
	return list, nil
}
