package local

import (
	"context"
	"io"
	"strings"
	"testing"

	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

func TestEdit(t *testing.T) {
	for _, c := range []struct {
		file string
		edit types.Edit
		want string
	}{
		{"a b a", types.Edit{Old: "b", New: "$1"}, "a $1 a"},
		{"a b a", types.Edit{Old: "a", New: "aa", All: true}, "aa b aa"},
		{"\ufeffa\r\nb\r\n\xff", types.Edit{Old: "a\nb", New: "a\nc\nb"}, "\ufeffa\r\nc\r\nb\r\n\xff"},
		{"a\r\nb\n", types.Edit{Old: "b\n", New: "c\n"}, "a\r\nc\n"},
		{"a b a", types.Edit{Old: "a"}, string(fault.Conflict)},
		{"aaa", types.Edit{Old: "aa"}, string(fault.Conflict)},
		{"a", types.Edit{Old: "a "}, string(fault.Conflict)},
		{strings.Repeat("a", 1<<20), types.Edit{Old: "a", New: "far too long", All: true}, string(fault.Exhausted)},
		{strings.Repeat("a", maxEdited+1), types.Edit{Old: "a", All: true}, string(fault.Exhausted)},
	} {
		read := func(_ context.Context, _ string, w io.Writer) error {
			_, err := io.WriteString(w, c.file)
			return err
		}
		files, err := Edit(t.Context(), read, nil, []types.Edit{c.edit})
		got := string(fault.CodeOf(err))
		if err == nil {
			got = string(files[0].Data)
		}
		if got != c.want {
			t.Errorf("%+v in %.20q: got %.40q, want %q", c.edit, c.file, got, c.want)
		}
	}
	given := []types.File{{Path: "./f", Data: []byte("1")}}
	files, err := Edit(t.Context(), nil, given, []types.Edit{
		{Path: "f", Old: "1", New: "2"}, {Path: "/workspace/f", Old: "2", New: "3"},
	})
	if err != nil || len(files) != 1 || string(files[0].Data) != "3" || string(given[0].Data) != "1" {
		t.Errorf("got %q, %v", files, err)
	}
}
