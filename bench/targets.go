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
	rule    string
	bound   float64
}

const atMost, atLeast = "at most", "at least"

func bareFigure(suite string, c bareCase, measure string) figure {
	return figure{suite, c.String(), measure}
}

func targets() []target {
	fresh := bareCase{dirty: 1 << 30, children: 1, depth: 1}
	aged, hundred := fresh, fresh
	aged.aged, hundred.children = true, 100
	runs := func(suite string, c bareCase) figure { return bareFigure(suite, c, measureRuns) }
	pause := func(c bareCase) figure { return bareFigure(suiteBare, c, measurePause) }
	output := func(name string) figure { return figure{suiteLinux, name, measureOutput} }
	warm := figure{suiteLinux, caseWarm, measureWarm}
	qemuOutput := figure{suiteQEMU, caseDirty, measureOutput}
	list := []target{
		{"bare, 1 GiB dirty: child runs / the limit", runs(suiteBare, fresh), runs(suiteLimit, fresh), atMost, 1.5},
		{"bare, aged: child runs / the limit", runs(suiteBare, aged), runs(suiteLimit, aged), atMost, 1.5},
		{"bare: pause for 100 children / for one", pause(hundred), pause(fresh), atMost, 1.5},
		{"bare: 100 children run / one runs", runs(suiteBare, hundred), runs(suiteBare, fresh), atMost, 60},
		{"first output, 1 GiB dirty: QEMU / kosa8", qemuOutput, output(caseDirty), atLeast, 100},
		{"first output: 1 GiB dirty / idle", output(caseDirty), output(caseIdle), atMost, 1.5},
		{"first output: depth 50 / first fork", output(caseDeep), output(caseIdle), atMost, 1.5},
		{"first output: 500th fork / first fork", output(caseOld), output(caseIdle), atMost, 1.5},
		{"first output: fork / warm command", output(caseIdle), warm, atMost, 4},
		{"first output: create / warm command", output(caseCreate), warm, atMost, 4},
		{"first output: rewind / warm command", output(caseRewind), warm, atMost, 4},
		{"MiB per idle child", figure{suiteLinux, caseCrowd, measureMemory}, figure{}, atMost, 8},
		{"% of a core per idle child", figure{suiteLinux, caseCrowd, measureCPU}, figure{}, atMost, 1},
	}
	for _, name := range []string{caseIO, caseDeepIO} {
		for _, t := range throughputs {
			ours, theirs := figure{suiteLinux, name, t.measure}, figure{suiteQEMU, name, t.measure}
			list = append(list, target{name + ", " + t.measure + ": kosa8 / QEMU", ours, theirs, atLeast, 1})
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
		verdict := "MISSED"
		if t.rule == atMost && of/per <= t.bound || t.rule == atLeast && of/per >= t.bound {
			verdict = "met"
		}
		fmt.Fprintf(table, "%s\t%.2f\t%s %g\t%s\n", t.title, of/per, t.rule, t.bound, verdict)
	}
	return table.Flush()
}
