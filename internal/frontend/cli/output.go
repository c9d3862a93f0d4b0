package cli

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"
	"unicode/utf16"

	"golang.org/x/term"

	"github.com/kosa8-vmm/kosa8/internal/base/termtext"
	"github.com/kosa8-vmm/kosa8/internal/base/units"
)

// print writes a command's result: value with --json, and otherwise text, whose parts the caller has made safe.
func (a *app) print(value any, text string) error {
	if a.json {
		return a.printJSON(value)
	}
	_, err := io.WriteString(a.Stdout, text)
	return err
}

func (a *app) printJSON(value any) error {
	var encoded bytes.Buffer
	encoder := json.NewEncoder(&encoded)
	encoder.SetEscapeHTML(false)
	encoder.SetIndent("", "  ")
	if err := encoder.Encode(value); err != nil {
		return err
	}
	// JSON may hold C1 controls and direction marks as they are, and a terminal would obey them.
	var safe bytes.Buffer
	for _, r := range encoded.String() {
		if r < unicode.MaxASCII || !unicode.In(r, unicode.Cc, unicode.Cf) {
			safe.WriteRune(r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			fmt.Fprintf(&safe, `\u%04x`, unit)
		}
	}
	_, err := safe.WriteTo(a.Stdout)
	return err
}

// line formats one line of text that is safe on a terminal, whatever the arguments hold.
func line(format string, args ...any) string {
	return termtext.Line(fmt.Sprintf(format, args...)) + "\n"
}

// lines formats one line for each item.
func lines(format string, items []string) string {
	return strings.Join(mapped(items, func(item string) string { return line(format, item) }), "")
}

func (a *app) notice(format string, args ...any) { fmt.Fprint(a.Stderr, line(format, args...)) }

// warn shows each warning that is not empty.
func (a *app) warn(warnings ...string) {
	for _, warning := range warnings {
		if warning != "" {
			a.notice("warning: %s", warning)
		}
	}
}

// A table is rows of cells, which String makes safe and aligns.
type table [][]string

func (t *table) add(cells ...string) { *t = append(*t, cells) }

func (t table) String() string {
	var aligned, text strings.Builder
	w := tabwriter.NewWriter(&aligned, 0, 0, 3, ' ', 0)
	for _, row := range t {
		fmt.Fprintln(w, strings.Join(mapped(row, termtext.Line), "\t"))
	}
	w.Flush()
	for row := range strings.Lines(aligned.String()) {
		text.WriteString(strings.TrimRight(row, " \n") + "\n")
	}
	return text.String()
}

// indent makes many lines of a guest's text safe, and sets them off from our own.
func indent(text string) string {
	var out strings.Builder
	for row := range strings.Lines(termtext.Block(text)) {
		out.WriteString("    " + strings.TrimSuffix(row, "\n") + "\n")
	}
	return out.String()
}

func lastLines(text string, count int) string {
	all := strings.Split(strings.TrimRight(text, "\r\n"), "\n")
	return strings.Join(all[max(0, len(all)-count):], "\n")
}

// list keeps an empty result from being JSON's null.
func list[T any](items []T) []T {
	if items == nil {
		return []T{}
	}
	return items
}

func countSandboxes(count int) string {
	if count == 1 {
		return "1 sandbox"
	}
	return fmt.Sprintf("%d sandboxes", count)
}

func counted(count int, noun string) string {
	if count == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", count, noun)
}

// A colour is a terminal's code for one. The empty one leaves text as it is.
type colour string

const bold, red, green, yellow, cyan colour = "1", "31", "32", "33", "36"

// painter returns a function that colours safe text, if standard output is a terminal that wants that.
func (a *app) painter() func(colour, string) string {
	_, isTerminal := terminalOf(a.Stdout)
	wanted := isTerminal && os.Getenv("NO_COLOR") == "" && os.Getenv("TERM") != "dumb"
	return func(c colour, text string) string {
		if !wanted || c == "" {
			return text
		}
		return "\x1b[" + string(c) + "m" + text + "\x1b[m"
	}
}

func age(since time.Time) string { return roughly(time.Since(since)) + " ago" }

func roughly(d time.Duration) string {
	switch {
	case d < 2*time.Minute:
		return fmt.Sprintf("%ds", max(0, d/time.Second))
	case d < 2*time.Hour:
		return fmt.Sprintf("%dm", d/time.Minute)
	case d < 48*time.Hour:
		return fmt.Sprintf("%dh", d/time.Hour)
	}
	return fmt.Sprintf("%dd", d/(24*time.Hour))
}

// terminalOf returns a stream's descriptor if it is a terminal.
func terminalOf(stream any) (fd int, ok bool) {
	file, ok := stream.(*os.File)
	if !ok {
		return 0, false
	}
	fd = int(file.Fd())
	return fd, term.IsTerminal(fd)
}

// animated says whether progress may be redrawn in place.
func (a *app) animated() bool {
	_, isTerminal := terminalOf(a.Stderr)
	return isTerminal && os.Getenv("TERM") != "dumb"
}

func size(bytes int64) string { return units.FormatSize(bytes) }

// elapsed is the time since start in milliseconds, the unit of all timings that are shown.
func elapsed(start time.Time) float64 { return float64(time.Since(start)) / float64(time.Millisecond) }
