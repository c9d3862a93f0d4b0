package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"text/tabwriter"
)

func writeTable(w io.Writer, r *Results) error {
	fmt.Fprintf(w, "\n%s\n\n", r.Host)
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "CASE\tMEASURE\tP50\tP99\tUNIT\tSAMPLES")
	last := ""
	for _, s := range r.Series {
		name := s.Suite + "/" + s.Case
		if name == last {
			name = ""
		} else {
			last = name
		}
		fmt.Fprintf(table, "%s\t%s\t%.2f\t%.2f\t%s\t%d\n", name, s.Measure, s.P50, s.P99, s.Unit, len(s.Samples))
	}
	fmt.Fprintln(table)
	return errors.Join(table.Flush(), writeTargets(w, r))
}

// benchstat writes one line for each sample, in Go's benchmark format.
func benchstat(runs []*Results) []byte {
	var text bytes.Buffer
	word := strings.NewReplacer(" ", "-", ":", "", "'", "")
	for _, r := range runs {
		fmt.Fprintf(&text, "cpu: %s\nemulated: %v\n", r.Host.CPU, r.Host.Emulated)
		for _, s := range r.Series {
			for _, value := range s.Samples {
				unit := s.Unit
				if unit == "ms" {
					value, unit = value*1e6, "ns/op"
				}
				fmt.Fprintf(&text, "BenchmarkKosa8/%s/%s/%s 1 %.3f %s\n",
					s.Suite, s.Case, word.Replace(s.Measure), value, unit)
			}
		}
	}
	return text.Bytes()
}

func report(w io.Writer, dir string, runs []*Results) error {
	encoded, err := json.MarshalIndent(runs, "", " ")
	files := map[string][]byte{"results.json": encoded, "benchstat.txt": benchstat(runs)}
	for _, r := range runs {
		err = errors.Join(err, writeTable(w, r))
		for name, p := range plots() {
			if drawn := p.draw(r); drawn != nil {
				files[name] = drawn
			}
		}
	}
	err = errors.Join(err, os.MkdirAll(dir, 0o755))
	for name, data := range files {
		err = errors.Join(err, os.WriteFile(filepath.Join(dir, name), data, 0o644))
	}
	fmt.Fprintf(w, "\nJSON, benchstat input and plots are in %s\n", dir)
	return err
}
