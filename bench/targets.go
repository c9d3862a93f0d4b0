package main

import (
	"fmt"
	"io"
	"text/tabwriter"
)

type figure struct{ suite, name, measure string }

// target bounds a median, or its ratio to another from the same run.
type target struct {
	title   string
	of, per figure
	bound   float64
	atLeast bool
}

func bareFigure(suite string, c bareCase, measure string) figure {
	return figure{suite, c.String(), measure}
}

func targets() []target {
	fresh, aged, hundred := bareCase{dirty: 1 << 30, children: 1, depth: 1}, bareCase{dirty: 1 << 30, children: 1, depth: 1, aged: true}, bareCase{dirty: 1 << 30, children: 100, depth: 1}
	output := func(name string) figure { return figure{suiteLinux, name, measureOutput} }
	warm := figure{suiteLinux, caseWarm, measureWarm}
	list := []target{
		{title: "bare, 1 GiB dirty: child runs / the limit", of: bareFigure(suiteBare, fresh, measureRuns), per: bareFigure(suiteLimit, fresh, measureRuns), bound: 1.5},
		{title: "bare, aged: child runs / the limit", of: bareFigure(suiteBare, aged, measureRuns), per: bareFigure(suiteLimit, aged, measureRuns), bound: 1.5},
		{title: "bare: pause for 100 children / for one", of: bareFigure(suiteBare, hundred, measurePause), per: bareFigure(suiteBare, fresh, measurePause), bound: 1.5},
		{title: "bare: 100 children run / one runs", of: bareFigure(suiteBare, hundred, measureRuns), per: bareFigure(suiteBare, fresh, measureRuns), bound: 60},
		{title: "first output, 1 GiB dirty: QEMU / kosa8", of: figure{suiteQEMU, caseDirty, measureOutput}, per: output(caseDirty), bound: 100, atLeast: true},
		{title: "first output: 1 GiB dirty / idle", of: output(caseDirty), per: output(caseIdle), bound: 1.5},
		{title: "first output: depth 50 / first fork", of: output(caseDeep), per: output(caseIdle), bound: 1.5},
		{title: "first output: 500th fork / first fork", of: output(caseOld), per: output(caseIdle), bound: 1.5},
		{title: "first output: fork / warm command", of: output(caseIdle), per: warm, bound: 4},
		{title: "first output: create / warm command", of: output(caseCreate), per: warm, bound: 4},
		{title: "first output: rewind / warm command", of: output(caseRewind), per: warm, bound: 4},
		{title: "MiB per idle child", of: figure{suiteLinux, caseCrowd, measureMemory}, bound: 8},
		{title: "% of a core per idle child", of: figure{suiteLinux, caseCrowd, measureCPU}, bound: 1},
	}
	for _, name := range []string{caseIO, caseDeepIO} {
		for _, t := range throughputs {
			list = append(list, target{name + ", " + t.measure + ": kosa8 / QEMU", figure{suiteLinux, name, t.measure}, figure{suiteQEMU, name, t.measure}, 1, true})
		}
	}
	return list
}

func (r *Results) median(f figure) (float64, bool) {
	if f == (figure{}) {
		return 1, true
	}
	if s := r.find(f.suite, f.name, f.measure); s != nil {
		return s.P50, true
	}
	return 0, false
}

// writeTargets leaves out the targets whose figures this run did not take.
func writeTargets(w io.Writer, r *Results) error {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	for _, t := range targets() {
		of, haveOf := r.median(t.of)
		per, havePer := r.median(t.per)
		if !haveOf || !havePer {
			continue
		}
		rule, met := "at most", of/per <= t.bound
		if t.atLeast {
			rule, met = "at least", of/per >= t.bound
		}
		fmt.Fprintf(table, "%s\t%.2f\t%s %g\t%s\n", t.title, of/per, rule, t.bound, map[bool]string{true: "met", false: "MISSED"}[met])
	}
	return table.Flush()
}
