package doctor

import (
	"os"
	"runtime"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/kosa8-vmm/kosa8/internal/base/version"
)

// A Report tells someone who was not there how a host did.
type Report struct {
	Version  int       `json:"version"` // of this format
	Made     time.Time `json:"made"`
	Kosa8    string    `json:"kosa8"`
	Platform string    `json:"platform"`
	Kernel   string    `json:"kernel"`
	CPU      []string  `json:"cpu,omitempty"` // as Linux describes the first
	Cores    int       `json:"cores"`
	Memory   []string  `json:"memory,omitempty"`
	PageSize int       `json:"page_size"`
	Emulated bool      `json:"emulated"` // the sandboxes ran in the lab
	OK       bool      `json:"ok"`
	Checks   []Check   `json:"checks"`
}

// NewReport describes this machine.
func NewReport(checks []Check, emulated bool) Report {
	var system unix.Utsname
	_ = unix.Uname(&system) // it fails only for a bad pointer
	return Report{
		Version: 1, Made: time.Now().UTC(), Kosa8: version.String(), Platform: runtime.GOOS + "/" + runtime.GOARCH,
		Kernel: unix.ByteSliceToString(system.Release[:]) + " " + unix.ByteSliceToString(system.Version[:]),
		CPU:    linesOf("/proc/cpuinfo", "model name", "flags", "bugs", "CPU implementer", "CPU part", "Features"),
		Cores:  runtime.NumCPU(), Memory: linesOf("/proc/meminfo", "MemTotal", "MemAvailable", "Hugepagesize"),
		PageSize: os.Getpagesize(), Emulated: emulated, Checks: checks,
		OK: !slices.ContainsFunc(checks, func(c Check) bool { return c.Status == Failed }),
	}
}

// linesOf returns the first line of a file for each key that it has.
func linesOf(path string, keys ...string) (lines []string) {
	text, _ := os.ReadFile(path)
	for _, key := range keys {
		if _, rest, found := strings.Cut("\n"+string(text), "\n"+key); found {
			value, _, _ := strings.Cut(rest, "\n")
			lines = append(lines, key+": "+strings.TrimLeft(value, " \t:"))
		}
	}
	return lines
}
