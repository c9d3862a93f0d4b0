// Package testterm is a real pseudo-terminal with an emulator on its other end, so that a test sees what a user would.
// Its one lock is a leaf.
package testterm

import (
	"fmt"
	"html"
	"io"
	"os"
	"regexp"
	"strings"
	"sync"
	"testing"
	"time"

	uv "github.com/charmbracelet/ultraviolet"
	"github.com/charmbracelet/x/ansi"
	"github.com/charmbracelet/x/vt"
	"github.com/creack/pty"
)

// A Terminal lasts as long as its test.
type Terminal struct {
	// Device is what a program reads and writes.
	Device *os.File

	t      testing.TB
	master *os.File

	mu     sync.Mutex
	screen *vt.Emulator
	raw    []byte
}

// Open makes a terminal of a size.
func Open(t testing.TB, columns, rows int) *Terminal {
	t.Helper()
	master, device, err := pty.Open()
	if err != nil {
		t.Fatal(err)
	}
	term := &Terminal{Device: device, t: t, master: master, screen: vt.NewEmulator(columns, rows)}
	term.Resize(columns, rows)
	go func() { _, _ = io.Copy(term, master) }()        // a terminal ends with EIO
	go func() { _, _ = io.Copy(master, term.screen) }() // its answers to queries
	t.Cleanup(func() { device.Close(); master.Close() })
	return term
}

// Write shows what the program wrote.
func (term *Terminal) Write(p []byte) (int, error) {
	term.mu.Lock()
	defer term.mu.Unlock()
	term.raw = append(term.raw, p...)
	return term.screen.Write(p)
}

// Resize tells only a program whose controlling terminal this is.
func (term *Terminal) Resize(columns, rows int) {
	term.mu.Lock()
	defer term.mu.Unlock()
	term.screen.Resize(columns, rows)
	if err := pty.Setsize(term.master, &pty.Winsize{Rows: uint16(rows), Cols: uint16(columns)}); err != nil {
		term.t.Fatal(err)
	}
}

// Type sends keys.
func (term *Terminal) Type(keys string) {
	if _, err := term.master.WriteString(keys); err != nil {
		term.t.Fatal(err)
	}
}

// Raw is all that the program has written.
func (term *Terminal) Raw() string {
	term.mu.Lock()
	defer term.mu.Unlock()
	return string(term.raw)
}

// Await returns the screen's text once it matches a pattern, in which ^ and $ are those of a line.
func (term *Terminal) Await(pattern string) string {
	term.t.Helper()
	wanted := regexp.MustCompile("(?m)" + pattern)
	for end := time.Now().Add(time.Minute); ; time.Sleep(10 * time.Millisecond) {
		term.mu.Lock()
		text := regexp.MustCompile(`(?m) +$`).ReplaceAllString(term.screen.String(), "")
		term.mu.Unlock()
		if wanted.MatchString(text) {
			return text
		} else if time.Now().After(end) {
			term.t.Fatalf("the screen never matched %s:\n%s", pattern, text)
		}
	}
}

var palette = map[ansi.BasicColor]string{
	ansi.Red: "#ff7b72", ansi.Green: "#7ee787", ansi.Yellow: "#e3b341", ansi.Cyan: "#79c0ff",
}

// SVG draws the screen, with an element for each line.
func (term *Terminal) SVG() string {
	term.mu.Lock()
	defer term.mu.Unlock()
	const cellWidth, cellHeight, margin, paper, ink = 8, 18, 12, "#0d1117", "#e6edf3"
	columns, rows := term.screen.Width(), term.screen.Height()
	var svg strings.Builder
	fmt.Fprintf(&svg, `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 %d %d" font-family="monospace" `+
		`font-size="13.3">`+"\n"+`<rect width="100%%" height="100%%" rx="8" fill="%s"/>`+"\n",
		columns*cellWidth+2*margin, rows*cellHeight+2*margin, paper)
	for y := range rows {
		var line strings.Builder
		for x := range columns {
			line.WriteString(term.screen.CellAt(x, y).Content)
		}
		style, fill, top := term.screen.CellAt(0, y).Style, ink, margin+y*cellHeight
		if colour, ok := style.Fg.(ansi.BasicColor); ok {
			fill = palette[colour]
		} else if style.Attrs&uv.AttrFaint != 0 {
			fill = "#8b949e"
		}
		if style.Attrs&uv.AttrReverse != 0 {
			fmt.Fprintf(&svg, `<rect x="%d" y="%d" width="%d" height="%d" fill="%s"/>`+"\n",
				margin, top, columns*cellWidth, cellHeight, fill)
			fill = paper
		}
		if text := strings.TrimRight(line.String(), " "); text != "" {
			fmt.Fprintf(&svg, `<text x="%d" y="%d" fill="%s" textLength="%d" xml:space="preserve">%s</text>`+"\n",
				margin, top+13, fill, ansi.StringWidth(text)*cellWidth, html.EscapeString(text))
		}
	}
	return svg.String() + "</svg>\n"
}
