package main

import (
	"bytes"
	"fmt"
	"html"
	"math"
)

type bar struct {
	label string
	figure
}

// plot is a chart of medians in milliseconds, on a logarithmic scale.
type plot struct {
	title string
	bars  []bar
}

func plots() map[string]plot {
	bare := plot{title: "Bare guest: request until the child runs"}
	for _, c := range bareCases {
		if c.children == 1 && c.depth == 1 {
			label := fmt.Sprintf("%d MiB dirty%s", c.dirty>>20, map[bool]string{true: ", aged"}[c.aged])
			bare.bars = append(bare.bars, bar{label, bareFigure(suiteBare, c, measureRuns)},
				bar{"kernel's limit", bareFigure(suiteLimit, c, measureRuns)})
		}
	}
	output := func(label, suite, name string) bar { return bar{label, figure{suite, name, measureOutput}} }
	linux := plot{"Linux guest: request until the first command's output", []bar{
		{"no fork, warm", figure{suiteLinux, caseWarm, measureWarm}},
		output("idle", suiteLinux, caseIdle), output("1 GiB dirty", suiteLinux, caseDirty),
		output("1 GiB dirty, aged", suiteLinux, caseAged), output("depth 50", suiteLinux, caseDeep),
		output("QEMU, 1 GiB dirty", suiteQEMU, caseDirty),
	}}
	return map[string]plot{"bare.svg": bare, "linux.svg": linux}
}

// draw returns nil if the results have none of the figures.
func (p plot) draw(r *Results) []byte {
	const width, left, span, top, row = 720, 170, 460, 56, 22
	var values []float64
	var bars []bar
	low, high := math.Inf(1), math.Inf(-1)
	for _, b := range p.bars {
		if value, ok := r.median(b.figure); ok && value > 0 {
			bars, values = append(bars, b), append(values, value)
			low, high = min(low, math.Floor(math.Log10(value/2))), max(high, math.Ceil(math.Log10(value)))
		}
	}
	if bars == nil {
		return nil
	}
	x := func(power float64) float64 { return left + span*(power-low)/(high-low) }
	bottom := top + row*len(bars)
	var svg bytes.Buffer
	fmt.Fprintf(&svg, `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 %d %d" width="%[1]d" `+
		`font-family="sans-serif" font-size="13">`+"\n", width, bottom+28)
	fmt.Fprintf(&svg, `<rect width="100%%" height="100%%" fill="#fff"/>`+
		`<text x="10" y="20" font-weight="bold">%s, median</text>`+"\n", html.EscapeString(p.title))
	fmt.Fprintf(&svg, `<text x="10" y="38" font-size="10" fill="#555">%s</text>`+"\n",
		html.EscapeString(r.Host.String()))
	for power := low; power <= high; power++ {
		fmt.Fprintf(&svg, `<path d="M%.0f %dV%d" stroke="#ddd"/>`+
			`<text x="%[1]v" y="%[4]d" text-anchor="middle" fill="#555">%g ms</text>`+"\n",
			math.Round(x(power)), top-4, bottom, bottom+16, math.Pow(10, power))
	}
	for i, b := range bars {
		colour, y, end := "#aaa", top+row*i, x(math.Log10(values[i]))
		if b.suite == suiteBare || b.suite == suiteLinux {
			colour = "#1c64c8"
		}
		fmt.Fprintf(&svg, `<text x="%d" y="%d" text-anchor="end">%s</text>`+
			`<rect x="%d" y="%d" width="%.0f" height="16" fill="%s"/><text x="%.0f" y="%[2]d">%.1[9]f</text>`+"\n",
			left-8, y+13, html.EscapeString(b.label), left, y, end-left, colour, end+6, values[i])
	}
	return append(svg.Bytes(), "</svg>\n"...)
}
