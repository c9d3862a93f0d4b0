// Package top is the live picture of a daemon's sandboxes and branches. All text from a guest passes through termtext
// before it reaches the screen. It holds no locks.
package top

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	tea "charm.land/bubbletea/v2"
	"github.com/charmbracelet/x/ansi"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/termtext"
)

const (
	interval = time.Second
	// frameLines are the title, the headings and the last line.
	frameLines = 3

	tableKeys = "↑↓ select  l log  d diff  c cancel  k keep  q quit"
	pagerKeys = "↑↓ ←→ PgUp PgDn Home End scroll  q back"
)

// Run shows a first sample, and then one a second, until its user quits or ctx ends.
func Run(ctx context.Context, c *client.Client, first Sample, in io.Reader, out io.Writer) error {
	calls, cancel := context.WithCancel(ctx)
	defer cancel()
	m := &model{ctx: calls, client: c}
	m.take(first)
	_, err := tea.NewProgram(m, tea.WithContext(ctx), tea.WithInput(in), tea.WithOutput(out),
		tea.WithoutSignalHandler()).Run()
	return fault.Explain(ctx, err)
}

type model struct {
	ctx    context.Context
	client *client.Client

	width, height int
	sample        Sample
	rows          []row
	cursor, first int
	pager         *pager // nil while the table shows
	confirming    *row   // what y would cancel
	notice        string // until the next key
	trouble       error  // of the last sample
}

// The messages of calls on the daemon.
type (
	sampled struct {
		Sample
		err error
	}
	notice string
)

func (m *model) Init() tea.Cmd { return m.sampleLater() }

func (m *model) sampleLater() tea.Cmd {
	return tea.Tick(interval, func(time.Time) tea.Msg {
		sample, err := Take(m.ctx, m.client)
		return sampled{sample, err}
	})
}

// take keeps the cursor on its sandbox.
func (m *model) take(sample Sample) {
	selected := m.selected()
	m.rows, m.sample = sample.rows(m.sample), sample
	if at := slices.IndexFunc(m.rows, func(r row) bool { return r.id == selected.id }); at >= 0 {
		m.cursor = at
	}
}

func (m *model) selected() row {
	if m.cursor < len(m.rows) {
		return m.rows[m.cursor]
	}
	return row{}
}

func (m *model) Update(message tea.Msg) (_ tea.Model, next tea.Cmd) {
	switch message := message.(type) {
	case tea.WindowSizeMsg:
		m.width, m.height = message.Width, message.Height
	case sampled:
		if m.trouble = message.err; message.err == nil {
			m.take(message.Sample)
		}
		next = tea.Batch(m.sampleLater(), m.pager.refresh())
	case loaded:
		message.show()
	case notice:
		m.notice = string(message)
	case tea.KeyPressMsg:
		next = m.press(message.String())
	}
	m.cursor = max(min(m.cursor, len(m.rows)-1), 0)
	m.first = max(min(m.first, m.cursor, len(m.rows)-m.room()), m.cursor-m.room()+1, 0)
	return m, next
}

// room is how many rows fit.
func (m *model) room() int { return max(m.height-frameLines, 1) }

// moves says how far a key goes in a list.
func moves(key string, page int) int {
	const far = 1 << 30
	return map[string]int{
		"up": -1, "down": 1, "pgup": -page, "pgdown": page, "space": page, "home": -far, "end": far,
	}[key]
}

func (m *model) press(key string) tea.Cmd {
	r, doomed := m.selected(), m.confirming
	m.notice, m.confirming = "", nil
	switch {
	case key == "ctrl+c", key == "q" && m.pager == nil && doomed == nil:
		return tea.Quit
	case doomed != nil && key == "y":
		return m.act("canceled", *doomed, m.client.CancelJob)
	case doomed != nil:
	case m.pager != nil && (key == "q" || key == "esc"):
		m.pager = nil
	case m.pager != nil:
		m.pager.press(key, m.room()+1)
	case r.id == "":
	case key == "d":
		m.pager = diffPager(m.ctx, m.client, r)
		return m.pager.load()
	case r.job == "" && slices.Contains([]string{"l", "enter", "c", "k"}, key):
		m.notice = r.name + " is no branch, and has run no detached command"
	case key == "l", key == "enter":
		m.pager = logPager(m.ctx, m.client, r)
		return m.pager.load()
	case key == "c":
		m.confirming = &r
	case key == "k":
		return m.act("keeping", r, m.client.KeepBranch)
	default:
		m.cursor += moves(key, m.room())
	}
	return nil
}

func (m *model) act(done string, r row, call func(context.Context, string, string) (client.Job, error)) tea.Cmd {
	return func() tea.Msg {
		if _, err := call(m.ctx, r.job, r.branch); err != nil {
			return notice(err.Error())
		}
		return notice(done + " " + r.subject())
	}
}

func (r row) subject() string { return cmp.Or(r.branch, "job "+r.job) }

// The terminal's codes for styles.
const bold, faint, reverse, red, green, yellow, cyan = "1", "2", "7", "31", "32", "33", "36"

func styled(code, text string) string {
	if code == "" {
		return text
	}
	return "\x1b[" + code + "m" + text + "\x1b[m"
}

var stateColours = map[string]string{
	"ok": green, "failed": red, "timeout": red, "lost": red, "scoring": cyan, "canceled": yellow,
	"waiting": faint, "paused": faint, "stopped": faint,
}

func (m *model) View() tea.View {
	var lines []string
	keys := tableKeys
	if m.pager != nil {
		lines, keys = m.pager.view(m.width, m.room()+1), pagerKeys
	} else {
		lines = m.table()
	}
	last := styled(faint, keys)
	switch {
	case m.confirming != nil:
		last = styled(yellow, "cancel "+termtext.Line(m.confirming.subject())+"? y/n")
	case m.notice != "":
		last = styled(yellow, termtext.Line(m.notice))
	case m.trouble != nil && !errors.Is(m.trouble, context.Canceled):
		last = styled(red, termtext.Line(m.trouble.Error()))
	}
	lines = append(append(lines, make([]string, max(m.height-1-len(lines), 0))...), last)
	for i, line := range lines {
		lines[i] = ansi.Truncate(line, m.width, "")
	}
	view := tea.NewView(strings.Join(lines, "\n"))
	view.AltScreen = true
	return view
}

func (m *model) table() []string {
	running := slices.DeleteFunc(slices.Clone(m.sample.Jobs), func(j client.Job) bool { return !j.Finished.IsZero() })
	laid := layOut(m.rows, m.width)
	lines := []string{
		styled(bold, "kosa8") + fmt.Sprintf("  sandboxes: %d  running jobs: %d", len(m.rows), len(running)),
		styled(bold, laid[0]),
	}
	for i := m.first; i < min(len(m.rows), m.first+m.room()); i++ {
		state, _, _ := strings.Cut(m.rows[i].cells[stateColumn], " ")
		line, style := laid[i+1], stateColours[state]
		if i == m.cursor {
			line, style = line+strings.Repeat(" ", max(m.width-ansi.StringWidth(line), 0)), reverse
		}
		lines = append(lines, styled(style, line))
	}
	return lines
}
