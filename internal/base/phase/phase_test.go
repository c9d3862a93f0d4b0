package phase

import (
	"context"
	"slices"
	"testing"
)

func TestWorkThatOutlivesItsCallIsNotHeard(t *testing.T) {
	var heard []string
	call, stop := Listen(t.Context(), func(phase string) { heard = append(heard, phase) })
	work, unwatched := Carry(context.Background(), call), Carry(context.Background(), t.Context())
	Begin(work, "booting")
	Begin(unwatched, "elsewhere")
	stop()
	Begin(work, "late")
	if !slices.Equal(heard, []string{"booting"}) || !Watched(work) || Watched(unwatched) {
		t.Errorf("heard %q", heard)
	}
}
