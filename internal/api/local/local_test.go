package local

import (
	"context"
	"errors"
	"io"
	"testing"
)

func TestPipeReportsWhicheverEndFailedFirst(t *testing.T) {
	broken := errors.New("broken")
	fail := func(context.Context, io.Writer) error { return broken }
	echo := func(r io.Reader) (any, error) {
		_, err := io.ReadAll(r)
		return nil, errors.New("an echo of " + err.Error())
	}
	if _, err := Pipe(t.Context(), fail, echo); !errors.Is(err, broken) {
		t.Errorf("a failed producer gave %v", err)
	}
	stall := func(ctx context.Context, _ io.Writer) error { <-ctx.Done(); return ctx.Err() }
	if _, err := Pipe(
		t.Context(),
		stall,
		func(io.Reader) (any, error) { return nil, broken },
	); !errors.Is(
		err,
		broken,
	) {
		t.Errorf("a failed consumer gave %v", err)
	}
}
