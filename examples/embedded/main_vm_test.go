//go:build vm

package main

import (
	"strings"
	"testing"

	"github.com/kosa8-vmm/kosa8/internal/dev/vmtest"
)

func TestVMBestOfThree(t *testing.T) {
	t.Setenv("KOSA8_BUNDLE", vmtest.Bundle(t).Dir)
	var out strings.Builder
	if err := run(t.Context(), t.TempDir(), &out); err != nil {
		t.Fatalf("%v\n%s", err, &out)
	}
	got := out.String()
	if !strings.HasPrefix(got, "before: exit 1\n") || strings.Count(got, " failed ") != 2 ||
		!strings.HasSuffix(got, "winner: multiply changed price.sh\n"+source("*")) {
		t.Fatalf("unexpected output:\n%s", got)
	}
}
