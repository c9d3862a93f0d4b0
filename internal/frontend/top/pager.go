package top

import (
	"context"
	"strings"

	tea "charm.land/bubbletea/v2"
	"github.com/charmbracelet/x/ansi"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/internal/api/local"
	"github.com/kosa8-vmm/kosa8/internal/base/termtext"
)

const (
	// maxShown is how much of the end of a log, or of the start of a diff, is shown.
	maxShown = 512 << 10
	sideStep = 16
)

// A pager shows a log or a diff.
type pager struct {
	title string
	fetch func() (string, error)
	isLog bool // it is read again with each sample, and starts at its end

	loading   bool
	lines     []string
	top, left int
	atEnd     bool // new lines keep it there
}

type loaded struct {
	pager *pager
	lines []string
}

func logPager(ctx context.Context, c *client.Client, r row) *pager {
	return &pager{title: "log of " + r.subject(), isLog: true, atEnd: true, fetch: func() (string, error) {
		tail := termtext.NewTail(maxShown)
		err := c.JobLogs(ctx, r.job, client.JobLogOptions{Branch: r.branch, Stdout: tail, Stderr: tail})
		return tail.String(), err
	}}
}

func diffPager(ctx context.Context, c *client.Client, r row) *pager {
	return &pager{title: "diff of " + r.name, fetch: func() (string, error) {
		patch := local.Bounded{Room: maxShown}
		err := c.Sandbox(r.name).Patch(ctx, client.DiffOptions{}, &patch)
		if patch.Room < 0 {
			return string(patch.Data) + "\n(kosa8 diff --patch has the rest)", nil
		}
		return string(patch.Data), err
	}}
}

// refresh accepts nil.
func (p *pager) refresh() tea.Cmd {
	if p == nil || !p.isLog || p.loading {
		return nil
	}
	return p.load()
}

func (p *pager) load() tea.Cmd {
	p.loading = true
	return func() tea.Msg {
		text, err := p.fetch()
		if err != nil {
			text += "\n" + err.Error()
		} else if text == "" {
			text = "(empty)"
		}
		var lines []string
		for line := range strings.Lines(text) {
			line = strings.TrimRight(line, "\r\n")
			if p.isLog { // where a progress bar draws over itself
				line = line[strings.LastIndexByte(line, '\r')+1:]
			}
			lines = append(lines, termtext.Line(strings.ReplaceAll(line, "\t", "    ")))
		}
		return loaded{p, lines}
	}
}

func (l loaded) show() { l.pager.lines, l.pager.loading = l.lines, false }

// first is the first line in a window of so many.
func (p *pager) first(height int) int {
	last := max(len(p.lines)-height, 0)
	if p.atEnd {
		return last
	}
	return max(min(p.top, last), 0)
}

func (p *pager) press(key string, height int) {
	p.left = max(p.left+map[string]int{"left": -sideStep, "right": sideStep}[key], 0)
	p.top = p.first(height) + moves(key, height)
	p.atEnd = p.isLog && p.top >= len(p.lines)-height
}

func (p *pager) view(width, height int) []string {
	lines := []string{styled(bold, termtext.Line(p.title))}
	for _, line := range p.lines[p.first(height):min(p.first(height)+height, len(p.lines))] {
		var style string
		if !p.isLog && line != "" {
			style = map[byte]string{'+': green, '-': red, '@': cyan}[line[0]]
		}
		lines = append(lines, styled(style, ansi.Cut(line, p.left, p.left+width)))
	}
	return lines
}
