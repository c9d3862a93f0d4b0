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
	rule    string // empty for a ratio that is only reported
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
	startup := func(name string) figure { return figure{suiteStartup, name, measureSpent} }
	linux := func(name, measure string) figure { return figure{suiteLinux, name, measure} }
	branch := func(name string, bound float64) target {
		return target{name + " / steady state", linux(name, measureBranch), linux(name, measureSteady), atMost, bound}
	}
	rival := func(measure string, bound float64) target {
		theirs, ours := figure{suiteRival, caseCommands, measure}, figure{suiteCommand, caseCommands, measure}
		return target{measure + ": microsandbox / kosa8", theirs, ours, atLeast, bound}
	}
	sync := func(measure, rule string) target {
		ours, theirs := figure{suiteSync, caseUnchanged, measure}, figure{suiteSync, caseStatus, measure}
		return target{measure + ": sync with nothing changed / git status", ours, theirs, rule, 3}
	}
	list := []target{
		{"bare, 1 GiB dirty: child runs / the limit", runs(suiteBare, fresh), runs(suiteLimit, fresh), atMost, 1.5},
		{"bare, aged: child runs / the limit", runs(suiteBare, aged), runs(suiteLimit, aged), atMost, 1.5},
		{"bare: pause for 100 children / for one", pause(hundred), pause(fresh), atMost, 1.5},
		{"bare: 100 children run / one runs", runs(suiteBare, hundred), runs(suiteBare, fresh), atMost, 60},
		{
			"first output, 1 GiB dirty: QEMU / kosa8",
			figure{suiteQEMU, caseDirty, measureOutput},
			output(caseDirty),
			"",
			0,
		},
		{"first output: 1 GiB dirty / idle", output(caseDirty), output(caseIdle), atMost, 1.5},
		{"first output: depth 50 / first fork", output(caseDeep), output(caseIdle), atMost, 1.5},
		{"first output: 500th fork / first fork", output(caseOld), output(caseIdle), atMost, 1.5},
		{"first output: fork / warm command", output(caseIdle), warm, atMost, 2.5},
		{"first output: create / warm command", output(caseCreate), warm, atMost, 2.5},
		{"first output: rewind / warm command", output(caseRewind), warm, atMost, 2.5},
		{"MiB per idle child", figure{suiteLinux, caseCrowd, measureMemory}, figure{}, atMost, 8},
		{"% of a core per idle child", figure{suiteLinux, caseCrowd, measureCPU}, figure{}, atMost, 1},
		{"first output: 100 children / one", output(wideCase(100)), output(wideCase(1)), atMost, 100},
		branch(casePytest, 1.15),
		branch(caseNode, 1.15),
		branch(caseNewProcess, 1.5),
		branch(caseRewrite, 8),
		{"% of freed memory returned", linux(caseFreed, measureReturned), figure{}, atLeast, 90},
		{"rounds 18 to 20 / round 1", linux(caseRounds, measureLate), linux(caseRounds, measureFirst), atMost, 1.3},
		{"Compose stack: up / fork", linux(caseStack, measureStackUp), linux(caseStack, measureStackFork), "", 0},
		rival(measureCreateExec, 20),
		rival(measureExec, 2.5),
		{"CPU time: kosa8 version / an empty program", startup(caseVersion), startup(caseEmpty), atMost, 2.5},
		{"CPU time: kosa8 sandbox ls / an empty program", startup(caseList), startup(caseEmpty), atMost, 2.5},
		sync(measureSpent, atMost),
		sync(measureElapsed, ""),
	}
	for _, dirty := range idleSizes {
		name := idleCase(dirty)
		idle, fresh := figure{suiteBare, name, measureRuns}, figure{suiteBare, name, measureFresh}
		list = append(list, target{"bare, " + name + ": child runs / fresh", idle, fresh, atMost, 1.5})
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
		if t.rule == "" {
			fmt.Fprintf(table, "%s\t%.2f\t\t\n", t.title, of/per)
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
