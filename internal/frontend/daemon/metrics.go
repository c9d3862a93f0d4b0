package daemon

import (
	"context"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/kosa8-vmm/kosa8/sandbox"
)

// scrapeTimeout is how long a scrape waits for sandboxes that are still being resumed.
const scrapeTimeout = 2 * time.Second

var (
	sandboxesDesc = prometheus.NewDesc("kosa8_sandboxes", "Sandboxes, by state.", []string{"state"}, nil)
	memoryDesc    = prometheus.NewDesc("kosa8_sandbox_memory_bytes",
		"Host memory that a sandbox takes: shared, private or page_tables.", []string{"sandbox", "kind"}, nil)
)

type metrics struct {
	operations, phases *prometheus.HistogramVec
	failures, requests *prometheus.CounterVec
}

func newMetrics() *metrics {
	histogram := func(name, help string, labels ...string) *prometheus.HistogramVec {
		// From half a millisecond to half a minute.
		buckets := prometheus.ExponentialBuckets(0.0005, 2, 17)
		return prometheus.NewHistogramVec(prometheus.HistogramOpts{Name: name, Help: help, Buckets: buckets}, labels)
	}
	counter := func(name, help string, labels ...string) *prometheus.CounterVec {
		return prometheus.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, labels)
	}
	m := &metrics{
		operations: histogram("kosa8_operation_duration_seconds",
			"Time that a fork, create, checkpoint, rewind or restore took.", "op"),
		phases: histogram("kosa8_operation_phase_duration_seconds",
			"Time that one step of an operation took.", "op", "phase"),
		failures: counter("kosa8_operation_failures_total", "Operations that failed, by error code.", "op", "code"),
		requests: counter("kosa8_requests_total",
			"API calls that have ended, by route and error code.", "route", "code"),
	}
	// A series that first appears with a count of 1 has no rate.
	m.operations.WithLabelValues("fork")
	return m
}

func (m *metrics) observe(t sandbox.Timing) {
	if t.Err != nil {
		m.failures.WithLabelValues(t.Op, sandbox.ErrorCode(t.Err)).Inc()
		return
	}
	m.operations.WithLabelValues(t.Op).Observe(t.Total.Seconds())
	for _, phase := range t.Phases {
		m.phases.WithLabelValues(t.Op, phase.Name).Observe(phase.Duration.Seconds())
	}
}

func (m *metrics) handler(manager *sandbox.Manager) http.Handler {
	registry := prometheus.NewRegistry()
	registry.MustRegister(m.operations, m.phases, m.failures, m.requests, sandboxCollector{manager},
		collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	return promhttp.HandlerFor(registry, promhttp.HandlerOpts{ErrorHandling: promhttp.ContinueOnError})
}

// A sandboxCollector reads the sandboxes at each scrape, so that an unwatched daemon spends nothing on it.
type sandboxCollector struct{ manager *sandbox.Manager }

func (sandboxCollector) Describe(out chan<- *prometheus.Desc) {
	out <- sandboxesDesc
	out <- memoryDesc
}

func (c sandboxCollector) Collect(out chan<- prometheus.Metric) {
	ctx, cancel := context.WithTimeout(context.Background(), scrapeTimeout)
	defer cancel()
	counts := map[sandbox.State]int{sandbox.Running: 0, sandbox.Paused: 0, sandbox.Stopped: 0, sandbox.Failed: 0}
	for _, info := range c.manager.List() {
		counts[info.State]++
		box, err := c.manager.Get(info.Name)
		if err != nil {
			continue
		}
		details, err := box.Inspect(ctx)
		if err != nil {
			continue
		}
		usage := details.Usage
		sizes := map[string]int64{"shared": usage.Shared, "private": usage.Private, "page_tables": usage.PageTables}
		for kind, size := range sizes {
			out <- prometheus.MustNewConstMetric(memoryDesc, prometheus.GaugeValue, float64(size), info.Name, kind)
		}
	}
	for state, count := range counts {
		out <- prometheus.MustNewConstMetric(sandboxesDesc, prometheus.GaugeValue, float64(count), string(state))
	}
}
