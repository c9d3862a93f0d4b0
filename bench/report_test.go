package main

import (
	"encoding/xml"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

func TestReportJudgesTargetsAndWritesEveryForm(t *testing.T) {
	results := &Results{Host: Host{CPU: "A & B", Emulated: true}}
	for value := 1.0; value <= 100; value++ {
		recorder{results, suiteLinux, caseWarm}.add(measureWarm, "ms", 10)
		recorder{results, suiteLinux, caseIdle}.add(measureOutput, "ms", value)
		recorder{results, suiteLinux, caseCreate}.add(measureOutput, "ms", 25)
	}
	var printed strings.Builder
	dir := t.TempDir()
	if err := report(&printed, dir, []*Results{results}); err != nil {
		t.Fatal(err)
	}
	for _, want := range []string{
		"EMULATED", `first output +50.00 +99.00 +ms +100`, `fork / warm command +5.00 +at most 2.5 +MISSED`,
		`create / warm command +2.50 +at most 2.5 +met`,
	} {
		if !regexp.MustCompile(want).MatchString(printed.String()) {
			t.Errorf("%q is not in:\n%s", want, &printed)
		}
	}
	if strings.Contains(printed.String(), "rewind") {
		t.Errorf("a target without figures was judged:\n%s", &printed)
	}
	read := func(name string) string {
		data, _ := os.ReadFile(filepath.Join(dir, name))
		return string(data)
	}
	want := "BenchmarkKosa8/linux/create/first-output 1 25000000.000 ns/op\n"
	if !strings.Contains(read("benchstat.txt"), want) {
		t.Errorf("benchstat's input lacks %q", want)
	}
	svg := read("linux.svg")
	if xml.Unmarshal([]byte(svg), new(struct{})) != nil || strings.Contains(svg, "%!") ||
		!strings.Contains(svg, ">50.0<") || read("bare.svg") != "" {
		t.Errorf("the plot is wrong, or there is one without figures:\n%s", svg)
	}
}
