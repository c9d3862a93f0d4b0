package sandbox

import (
	"slices"
	"testing"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// get unwraps a call that must succeed: get(m.Get(name))(t).
func get[T any](value T, err error) func(testing.TB) T {
	return func(t testing.TB) T {
		t.Helper()
		must(t, err)
		return value
	}
}

// errorOf drops a call's result.
func errorOf[T any](_ T, err error) error { return err }

func wantCode(t testing.TB, err error, want fault.Code) {
	t.Helper()
	if ErrorCode(err) != string(want) {
		t.Fatalf("got the error %v, with code %q; want code %q", err, ErrorCode(err), want)
	}
}

// wantNames checks which sandboxes exist, oldest first.
func wantNames(t testing.TB, m *Manager, want ...string) {
	t.Helper()
	var got []string
	for _, info := range m.List() {
		got = append(got, info.Name)
	}
	if !slices.Equal(got, want) {
		t.Fatalf("the sandboxes are %q, want %q", got, want)
	}
}
