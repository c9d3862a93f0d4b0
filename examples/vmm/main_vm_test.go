//go:build vm

package main

import (
	"strings"
	"testing"

	"github.com/kosa8-vmm/kosa8/internal/dev/vmtest"
)

func TestVMEachCopyKeepsItsOwnTotal(t *testing.T) {
	t.Setenv("KOSA8_BUNDLE", vmtest.Bundle(t).Dir)
	var out strings.Builder
	if err := run(t.Context(), t.TempDir(), &out); err != nil {
		t.Fatal(err)
	}
	if want := "total: 100\ntotal: 101\ntotal: 102\ntotal: 103\n"; out.String() != want {
		t.Fatalf("got:\n%swant:\n%s", &out, want)
	}
}
