package local

import (
	"bytes"
	"context"
	"io"
	"path"
	"slices"
	"strings"

	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/termtext"
	"github.com/kosa8-vmm/kosa8/internal/base/units"
)

// maxEdited bounds all the files of one call together, before and after.
const maxEdited = 8 << 20

var errEditedTooLarge = fault.New(fault.Exhausted,
	"the files to edit are over %s; use a command such as sed", units.FormatSize(maxEdited))

// CheckEdits refuses what no file could satisfy.
func CheckEdits(edits []types.Edit) error {
	for i, e := range edits {
		if e.Path == "" || e.Old == "" {
			return fault.New(fault.Invalid, "edit %d needs a path, and the text to replace", i+1)
		}
	}
	return nil
}

// Edit returns files with the edits made in order. It reads each file that is not among them yet, and writes nothing.
func Edit(ctx context.Context, read func(context.Context, string, io.Writer) error,
	files []types.File, edits []types.Edit) ([]types.File, error) {
	files = slices.Clone(files)
	room := maxEdited
	for i, e := range edits {
		at := len(files) - 1
		for at >= 0 && guestPath(files[at].Path) != guestPath(e.Path) {
			at--
		}
		if at < 0 {
			content := Bounded{Room: room}
			if err := read(ctx, e.Path, &content); err != nil {
				return nil, err
			}
			at, room, files = len(files), content.Room, append(files, types.File{Path: e.Path, Data: content.Data})
		}
		edited, err := replace(files[at].Data, e, room)
		if err != nil {
			return nil, fault.New(fault.CodeOf(err), "edit %d, of %s: %w", i+1, termtext.Name(e.Path), err)
		}
		room -= len(edited) - len(files[at].Data)
		files[at].Data = edited
	}
	return files, nil
}

func guestPath(name string) string {
	if path.IsAbs(name) {
		return path.Clean(name)
	}
	return path.Join("/workspace", name)
}

// replace lets the text grow by at most room.
func replace(text []byte, e types.Edit, room int) ([]byte, error) {
	// Models write LF whatever the file has.
	lines := bytes.Count(text, []byte("\n"))
	if lines > 0 && bytes.Count(text, []byte("\r\n")) == lines && !strings.Contains(e.Old+e.New, "\r") {
		e.Old, e.New = strings.ReplaceAll(e.Old, "\n", "\r\n"), strings.ReplaceAll(e.New, "\n", "\r\n")
	}
	old := []byte(e.Old)
	count, first := bytes.Count(text, old), bytes.Index(text, old)
	switch {
	case count == 0:
		return nil, fault.New(fault.Conflict, "the old text is not there; it must match exactly, white space too")
	case !e.All && bytes.Contains(text[first+1:], old):
		return nil, fault.New(fault.Conflict,
			"the old text is there %d times; give more of what is round it, or replace all", max(count, 2))
	case count*(len(e.New)-len(e.Old)) > room:
		return nil, errEditedTooLarge
	}
	return bytes.ReplaceAll(text, old, []byte(e.New)), nil
}

// Bounded collects a guest's file, and fails if that is too large.
type Bounded struct {
	Data []byte
	Room int
}

func (b *Bounded) Write(p []byte) (int, error) {
	if b.Room -= len(p); b.Room < 0 {
		return 0, errEditedTooLarge
	}
	b.Data = append(b.Data, p...)
	return len(p), nil
}
