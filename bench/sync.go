package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/kosa8-vmm/kosa8/vmm"
)

const (
	suiteSync = "sync"

	caseStatus    = "git-status"
	caseUnchanged = "unchanged"
	caseOneEdit   = "one-edit"

	measureElapsed = "elapsed"

	syncFolders, filesPerFolder = 2000, 10
)

// runSync times the commands on this host, with the daemon in the lab if need be. Their CPU time includes that of the
// git that they run, and leaves out the daemon's and the guest's.
func runSync(ctx context.Context, o options, results *Results) (err error) {
	if !o.wants(suiteSync, caseUnchanged) {
		return nil
	}
	repo := filepath.Join(o.dir, "repository")
	file := func(n int) string {
		return fmt.Sprintf("%s/package%d/module%d/file%d.txt", repo, n/500, n/filesPerFolder, n)
	}
	for n := range syncFolders * filesPerFolder {
		if err := errors.Join(os.MkdirAll(filepath.Dir(file(n)), 0o755),
			os.WriteFile(file(n), fmt.Appendln(nil, n), 0o644)); err != nil {
			return err
		}
	}
	env := append(os.Environ(), "KOSA8_HOME="+filepath.Join(o.dir, suiteSync), "KOSA8_HOST=")
	start, stop := []string{"kosa8", "daemon", "start"}, []string{"kosa8", "daemon", "stop"}
	if vmm.Check() != nil {
		start, stop = []string{"kosa8-lab", "up"}, []string{"kosa8-lab", "down", "--force"}
	}
	defer func() {
		_, stopErr := cpuTime(context.WithoutCancel(ctx), env, stop...)
		err = errors.Join(err, stopErr)
	}()
	git := func(args ...string) []string {
		settings := []string{
			"git",
			"-C",
			repo,
			"-c",
			"user.name=bench",
			"-c",
			"user.email=bench@example.com",
			"-c",
			"gc.auto=0",
		}
		return append(settings, args...)
	}
	sync := []string{"kosa8", "sync", "box"}
	for _, args := range [][]string{
		git("init"), git("add", "."), git("commit", "-m", "all"), git("gc"), start,
		{"kosa8", "sandbox", "create", "box", "--copy", repo}, sync, git("status"),
	} {
		if _, err := cpuTime(ctx, env, args...); err != nil {
			return err
		}
	}
	sample := func(name string, args []string) error {
		began := time.Now()
		spent, err := cpuTime(ctx, env, args...)
		recorder{results, suiteSync, name}.time(measureElapsed, time.Since(began))
		recorder{results, suiteSync, name}.time(measureSpent, spent)
		return err
	}
	for n := 0; n < minAlternating && err == nil; n++ {
		err = errors.Join(sample(caseStatus, git("status")), sample(caseUnchanged, sync))
	}
	for n := 0; n < programSamples && err == nil; n++ {
		err = errors.Join(os.WriteFile(file(n), []byte("edited\n"), 0o644), sample(caseOneEdit, sync))
	}
	return err
}
