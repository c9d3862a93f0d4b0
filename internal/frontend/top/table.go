package top

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/charmbracelet/x/ansi"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/termtext"
	"github.com/kosa8-vmm/kosa8/internal/base/units"
	"github.com/kosa8-vmm/kosa8/internal/frontend/tree"
)

// A Sample is the daemon's state at one moment.
type Sample struct {
	Time      time.Time         `json:"time"`
	Sandboxes []client.Activity `json:"sandboxes"`
	Jobs      []client.Job      `json:"jobs"`
}

// Take asks the daemon for a sample.
func Take(ctx context.Context, c *client.Client) (s Sample, err error) {
	if s.Sandboxes, err = c.Activity(ctx); err == nil {
		s.Time = time.Now()
		s.Jobs, err = c.Jobs(ctx)
	}
	return s, err
}

// String is the whole table, without colour.
func (s Sample) String() string {
	const wide = 200
	return strings.Join(layOut(s.rows(Sample{}), wide), "\n") + "\n"
}

// The columns.
const (
	nameColumn = iota
	labelColumn
	stateColumn
	timeColumn
	cpuColumn
	privateColumn
	sharedColumn
	outputColumn
	columns
)

var headings = [columns]string{"NAME", "LABEL", "STATE", "TIME", "CPU", "PRIVATE", "SHARED", "OUTPUT"}

// A row is a sandbox, and the job or branch that is its business.
type row struct {
	id, name    string
	job, branch string // branch is empty for a command
	cells       [columns]string
}

func (s Sample) rows(before Sample) (rows []row) {
	var infos []client.Info
	now, then := map[string]client.Activity{}, map[string]client.Activity{}
	for _, a := range s.Sandboxes {
		infos, now[a.ID] = append(infos, a.Info), a
	}
	for _, a := range before.Sandboxes {
		then[a.ID] = a
	}
	tree.Walk(infos, func(prefix string, info client.Info) {
		a, r := now[info.ID], row{id: info.ID, name: info.Name}
		r.cells = [columns]string{prefix + a.Name, a.Label, string(a.State), span(s.Time.Sub(a.Created)), "-", "-", "-"}
		if a.State == types.Running || a.State == types.Paused {
			r.cells[privateColumn], r.cells[sharedColumn] = units.FormatSize(
				a.Usage.Private,
			), units.FormatSize(
				a.Usage.Shared,
			)
		}
		if old, ok := then[a.ID]; ok && a.CPUMS > 0 && a.CPUMS >= old.CPUMS {
			r.cells[cpuColumn] = fmt.Sprintf(
				"%.0f%%",
				100*(a.CPUMS-old.CPUMS)/types.Milliseconds(s.Time.Sub(before.Time)),
			)
		}
		s.addJob(&r, info)
		for i, cell := range r.cells {
			r.cells[i] = termtext.Line(strings.ReplaceAll(cell, "\t", " "))
		}
		rows = append(rows, r)
	})
	return rows
}

// addJob shows the explore that a sandbox is still a branch of, or else its newest job.
func (s Sample) addJob(r *row, info client.Info) {
	for _, job := range slices.Backward(s.Jobs) {
		running := job.State == types.JobRunning
		if b, err := job.Branch(info.Name); job.ID == info.Job && err == nil && (running || r.job == "") {
			r.job, r.branch, r.cells[outputColumn] = job.ID, b.Name, b.LastLine
			if running {
				r.showBranch(b, s.Time)
			}
		} else if job.Kind == types.CommandJob && job.Sandbox == info.Name &&
			job.Created.After(info.Created) && r.job == "" {
			r.job, r.cells[outputColumn] = job.ID, job.LastLine
		}
	}
}

func (r *row) showBranch(b client.JobBranch, now time.Time) {
	r.cells[stateColumn], r.cells[timeColumn] = cmp.Or(b.Verdict, b.State), "-"
	if b.Keep {
		r.cells[stateColumn] += " kept"
	}
	if !b.Started.IsZero() {
		r.cells[timeColumn] = span(cmp.Or(b.Finished, now).Sub(b.Started))
	}
}

func span(d time.Duration) string {
	seconds := int(max(d, 0) / time.Second)
	switch {
	case d < time.Hour:
		return fmt.Sprintf("%d:%02d", seconds/60, seconds%60)
	case d < 48*time.Hour:
		return fmt.Sprintf("%dh%02d", seconds/3600, seconds/60%60)
	}
	return fmt.Sprintf("%dd", seconds/86400)
}

const (
	gap = "  "
	// A column is cut to this before any other is left out.
	maxLabelWidth, leastOutputWidth, leastNameWidth = 20, 12, 8
)

// layOut returns the headings and a line for each row, none wider than width.
func layOut(rows []row, width int) (lines []string) {
	rows = append([]row{{cells: headings}}, rows...)
	var widths [columns]int
	for _, r := range rows {
		for i, cell := range r.cells[:outputColumn] {
			widths[i] = max(widths[i], ansi.StringWidth(cell))
		}
	}
	widths[labelColumn] = min(widths[labelColumn], maxLabelWidth)
	spare := func() int {
		left := width + len(gap)
		for _, w := range widths {
			left -= w + len(gap)*min(w, 1)
		}
		return left
	}
	widths[outputColumn] = leastOutputWidth
	for _, needless := range []int{sharedColumn, privateColumn, cpuColumn, outputColumn, timeColumn} {
		if spare() < 0 {
			widths[needless] = 0
		}
	}
	widths[nameColumn] = max(widths[nameColumn]+min(spare(), 0), min(leastNameWidth, widths[nameColumn]))
	if widths[outputColumn] > 0 {
		widths[outputColumn] += max(spare(), 0)
	}
	for _, r := range rows {
		var cells []string
		for i, w := range widths {
			if w > 0 {
				cells = append(cells, fit(r.cells[i], w, i))
			}
		}
		lines = append(lines, strings.TrimRight(ansi.Truncate(strings.Join(cells, gap), width, ""), " "))
	}
	return lines
}

func fit(cell string, width, column int) string {
	if over := ansi.StringWidth(cell) - width; over > 0 && column == nameColumn {
		cell = ansi.TruncateLeft(cell, over+1, "…") // siblings differ at the end
	}
	cell = ansi.Truncate(cell, width, "…")
	padding := strings.Repeat(" ", max(width-ansi.StringWidth(cell), 0))
	if column >= timeColumn && column <= sharedColumn {
		return padding + cell
	}
	return cell + padding
}
