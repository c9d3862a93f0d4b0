package mcp

import (
	"bytes"
	"cmp"
	"context"
	"encoding/base64"
	"unicode/utf8"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/internal/api/local"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

type readInput struct {
	target
	Path     string `json:"path" jsonschema:"absolute, or under /workspace"`
	Offset   int64  `json:"offset,omitempty" jsonschema:"the byte to start at"`
	MaxBytes int    `json:"max_bytes,omitempty" jsonschema:"default 16384, at most 262144"`

	StartLine int `json:"start_line,omitempty" jsonschema:"the line to start at, from 1, in place of an offset"`
	MaxLines  int `json:"max_lines,omitempty" jsonschema:"return at most this many lines"`
}

type readOutput struct {
	Content    string `json:"content"`
	Encoding   string `json:"encoding" jsonschema:"utf-8, or base64 if this part is not text"`
	Truncated  bool   `json:"truncated" jsonschema:"the file goes on after this part"`
	NextOffset int64  `json:"next_offset"`
	NextLine   int    `json:"next_line,omitempty" jsonschema:"the line of next_offset, unless an offset was given"`
}

func (s *server) readFile(ctx context.Context, _ *reporter, in readInput) (readOutput, error) {
	limit, err := outputLimit(in.MaxBytes)
	if err != nil {
		return readOutput{}, err
	}
	switch {
	case in.Offset < 0 || in.StartLine < 0 || in.MaxLines < 0:
		return readOutput{}, fault.New(fault.Invalid, "offset, start_line and max_lines cannot be negative")
	case in.Offset > 0 && in.StartLine > 0:
		return readOutput{}, fault.New(fault.Invalid, "give offset or start_line, not both")
	}
	part := &window{skip: in.Offset, skipLines: max(in.StartLine-1, 0), limit: limit, maxLines: in.MaxLines}
	if err := s.client.Sandbox(in.Name).ReadFile(ctx, in.Path, part); err != nil && !part.full {
		return readOutput{}, err
	}
	if part.skipLines > 0 {
		return readOutput{}, fault.New(fault.Invalid, "the file ends before line %d", in.StartLine)
	}
	out := present(part, in.Offset+part.skippedForLines)
	if in.Offset == 0 {
		out.NextLine = max(in.StartLine, 1) + bytes.Count(part.data, []byte("\n"))
	}
	return out, nil
}

func present(part *window, offset int64) readOutput {
	text := part.data
	if part.full {
		text = wholeCharacters(text)
	}
	if utf8.Valid(text) && bytes.IndexByte(text, 0) < 0 {
		return readOutput{string(text), "utf-8", part.full, offset + int64(len(text)), 0}
	}
	encoded := base64.StdEncoding.EncodeToString(part.data)
	return readOutput{encoded, "base64", part.full, offset + int64(len(part.data)), 0}
}

type fileInput struct {
	Path       string `json:"path" jsonschema:"absolute, or under /workspace"`
	Content    string `json:"content" jsonschema:"the whole file"`
	Encoding   string `json:"encoding,omitempty" jsonschema:"of content: utf-8, the default, or base64"`
	Executable bool   `json:"executable,omitempty" jsonschema:"give it mode 755; otherwise its mode stays, or is 644"`
}

func (f fileInput) decode() (client.File, error) {
	file := client.File{Path: f.Path, Data: []byte(f.Content)}
	if f.Executable {
		file.Mode = 0o755
	}
	switch f.Encoding {
	case "", "utf-8":
	case "base64":
		var err error
		if file.Data, err = base64.StdEncoding.DecodeString(f.Content); err != nil {
			return file, fault.New(fault.Invalid, "the content of %q: %w", f.Path, err)
		}
	default:
		return file, fault.New(fault.Invalid, "the encoding is %q; use utf-8 or base64", f.Encoding)
	}
	return file, nil
}

type writeInput struct {
	target
	fileInput
}

type writeOutput struct {
	Size int `json:"size_bytes"`
}

func (s *server) writeFile(ctx context.Context, _ *reporter, in writeInput) (writeOutput, error) {
	file, err := in.decode()
	if err != nil {
		return writeOutput{}, err
	}
	box := s.client.Sandbox(in.Name)
	return writeOutput{len(file.Data)}, box.WriteFile(ctx, file.Path, bytes.NewReader(file.Data), file.Mode)
}

type textEdit struct {
	Old string `json:"old_text" jsonschema:"must match exactly, white space too, and only once"`
	New string `json:"new_text"`
	All bool   `json:"replace_all,omitempty" jsonschema:"replace every match instead"`
}

func (e textEdit) edit(path string) client.Edit {
	return client.Edit{Path: path, Old: e.Old, New: e.New, All: e.All}
}

type fileEdit struct {
	Path string `json:"path" jsonschema:"absolute, or under /workspace"`
	textEdit
}

type editInput struct {
	target
	Path  string     `json:"path" jsonschema:"absolute, or under /workspace"`
	Edits []textEdit `json:"edits" jsonschema:"made in order"`
}

func (s *server) editFile(ctx context.Context, _ *reporter, in editInput) (writeOutput, error) {
	var edits []client.Edit
	for _, e := range in.Edits {
		edits = append(edits, e.edit(in.Path))
	}
	if err := local.CheckEdits(edits); err != nil || len(edits) == 0 {
		return writeOutput{}, cmp.Or(err, fault.New(fault.Invalid, "no edit was given"))
	}
	// Agents send several calls at once, and each would write over the others' edits.
	if err := s.editing.Acquire(ctx, 1); err != nil {
		return writeOutput{}, err
	}
	defer s.editing.Release(1)
	box := s.client.Sandbox(in.Name)
	files, err := local.Edit(ctx, box.ReadFile, nil, edits)
	if err != nil {
		return writeOutput{}, err
	}
	return writeOutput{len(files[0].Data)}, box.WriteFile(ctx, in.Path, bytes.NewReader(files[0].Data), 0)
}
