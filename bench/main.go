// Command bench measures kosa8, beside the limit that the host kernel sets and beside QEMU.
// `make bench` builds and runs it, and docs/performance.md gives the method. It holds no locks.
package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"

	"github.com/kosa8-vmm/kosa8/vmm"
)

const (
	onX86 = runtime.GOOS == "linux" && runtime.GOARCH == "amd64"

	// minAlternating samples steady the ratios that have the least margin.
	minAlternating = 21
)

type options struct {
	only, skip *regexp.Regexp
	samples    int
	tools      string // the folder of this program, and of those that it runs
	dir        string // for temporary files
}

func (o options) matchesAny(suite string, names ...string) bool {
	return slices.ContainsFunc(names, func(name string) bool {
		return o.only.MatchString(suite+"/"+name) && !o.skip.MatchString(suite+"/"+name)
	})
}

// wants reports whether a case is to be run, and announces it if so.
func (o options) wants(suite, name string) bool {
	wanted := o.matchesAny(suite, name)
	if wanted {
		fmt.Fprintf(os.Stderr, "bench: %s/%s\n", suite, name)
	}
	return wanted
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := run(ctx)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context) error {
	o := options{only: regexp.MustCompile(""), skip: regexp.MustCompile("^$")}
	flag.TextVar(o.only, "only", o.only, "run only the cases whose SUITE/CASE matches this `expression`")
	flag.TextVar(o.skip, "skip", o.skip, "leave out the cases that match this `expression`")
	flag.IntVar(&o.samples, "samples", 0, "samples of each case (default 101, or 7 in the lab)")
	guests := flag.String("guest", "all", "which guests to run: bare, linux or all")
	out := flag.String("out", "build/bench", "the `folder` for JSON, benchstat input and plots")
	raw := flag.Bool("raw", false, "print this host's results as JSON, and nothing else")
	flag.Parse()
	if !slices.Contains([]string{"bare", "linux", "all"}, *guests) || o.samples < 0 || flag.NArg() > 0 {
		flag.Usage()
		return errors.New("wrong usage")
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	if o.dir, err = os.MkdirTemp("", "kosa8-bench"); err != nil {
		return err
	}
	defer os.RemoveAll(o.dir)
	here := &Results{Host: thisHost()}
	o.tools = filepath.Dir(self)
	o.samples = cmp.Or(o.samples, map[bool]int{false: 101, true: 7}[here.Host.Emulated])

	var inLab []string
	// Only the lab's run is raw, and start-up is measured on this host.
	if *guests != "linux" && !*raw {
		err = runStartup(ctx, o, here)
	}
	if *guests != "linux" && onX86 && err == nil {
		if device, openErr := os.OpenFile("/dev/kvm", os.O_RDWR, 0); openErr != nil {
			inLab = append(inLab, "bare")
		} else {
			err = errors.Join(device.Close(), runBare(ctx, o, here))
		}
	}
	if *guests != "bare" && err == nil {
		if unusable := vmm.Check(); unusable != nil {
			fmt.Fprintf(os.Stderr, "bench: %v\nbench: so Linux guests run in the lab\n", unusable)
			inLab = append(inLab, "linux")
		} else if err = runLinux(ctx, o, here); ctx.Err() == nil {
			err = errors.Join(err, runQEMUClones(ctx, o, here))
		}
	}
	if *guests != "bare" && !*raw && err == nil {
		err = runSync(ctx, o, here)
	}
	if *raw {
		return errors.Join(err, json.NewEncoder(os.Stdout).Encode(here))
	}
	runs := []*Results{here}
	for i := 0; i < len(inLab) && err == nil; i++ {
		runs = append(runs, new(Results))
		err = runInLab(ctx, self, inLab[i], runs[len(runs)-1])
	}
	// What was measured before a failure still counts.
	runs = slices.DeleteFunc(runs, func(r *Results) bool { return r.Series == nil })
	return errors.Join(err, report(os.Stdout, *out, runs))
}

func runInLab(ctx context.Context, self, guest string, results *Results) error {
	args := append([]string{"run", "--memory", "10G", "--", self}, os.Args[1:]...)
	lab := exec.CommandContext(ctx, "kosa8-lab", append(args, "-raw", "-guest", guest)...)
	lab.Stderr = os.Stderr
	output, err := lab.Output()
	if decodeErr := json.Unmarshal(output, results); err == nil {
		return decodeErr
	}
	return fmt.Errorf("in the lab: %w", err)
}
