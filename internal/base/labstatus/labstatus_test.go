package labstatus

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
)

func up(t *testing.T) (home string, end func(error) error) {
	home = t.TempDir()
	if err := errors.Join(Check(t.Context(), home), os.Mkdir(filepath.Join(home, "lab"), 0o700)); err != nil {
		t.Fatal(err)
	}
	end, err := Up(home)
	if err != nil {
		t.Fatal(err)
	}
	return home, end
}

func TestCheckWaitsForAnEndingLabsCause(t *testing.T) {
	for want, cause := range map[string]error{"": nil, "died: no memory (": errors.New("no memory\nconsole")} {
		synctest.Test(t, func(t *testing.T) {
			home, end := up(t)
			checked := make(chan error)
			go func() { checked <- Check(t.Context(), home) }()
			synctest.Wait()
			if err := end(cause); err != nil {
				t.Fatal(err)
			}
			if err := <-checked; (err == nil) != (cause == nil) || err != nil && !strings.Contains(err.Error(), want) {
				t.Errorf("after an end by %v: %v", cause, err)
			}
			if err := errors.Join(Clear(home), Check(t.Context(), home)); err != nil {
				t.Error(err)
			}
		})
	}
}

func TestCheckGivesUpOnALabThatHangs(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		home, end := up(t)
		defer func() { _ = end(nil) }()
		if err := Check(t.Context(), home); err == nil || !strings.Contains(err.Error(), "down --force") {
			t.Errorf("got %v", err)
		}
		ctx, cancel := context.WithCancel(t.Context())
		cancel()
		if err := Check(ctx, home); !errors.Is(err, context.Canceled) {
			t.Errorf("got %v", err)
		}
	})
}
