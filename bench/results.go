package main

import (
	"math"
	"slices"
	"time"
)

// Series is every sample of one measure in one case.
type Series struct {
	Suite   string    `json:"suite"`
	Case    string    `json:"case"`
	Measure string    `json:"measure"`
	Unit    string    `json:"unit"`
	P50     float64   `json:"p50"`
	P99     float64   `json:"p99"`
	Samples []float64 `json:"samples"`
}

// Results are the series taken on one host, in the order of their first samples.
type Results struct {
	Host   Host      `json:"host"`
	Series []*Series `json:"series"`
}

func (r *Results) find(suite, name, measure string) *Series {
	for _, s := range r.Series {
		if s.Suite == suite && s.Case == name && s.Measure == measure {
			return s
		}
	}
	return nil
}

// recorder adds samples to one case.
type recorder struct {
	results     *Results
	suite, name string
}

func (r recorder) add(measure, unit string, value float64) {
	s := r.results.find(r.suite, r.name, measure)
	if s == nil {
		s = &Series{Suite: r.suite, Case: r.name, Measure: measure, Unit: unit}
		r.results.Series = append(r.results.Series, s)
	}
	s.Samples = append(s.Samples, value)
	sorted := slices.Sorted(slices.Values(s.Samples))
	s.P50, s.P99 = percentile(sorted, 50), percentile(sorted, 99)
}

func (r recorder) time(measure string, d time.Duration) { r.add(measure, "ms", d.Seconds()*1e3) }

// percentile is by nearest rank, so with under 100 samples p99 is the largest.
func percentile(sorted []float64, p float64) float64 {
	return sorted[int(math.Ceil(p/100*float64(len(sorted))))-1]
}
