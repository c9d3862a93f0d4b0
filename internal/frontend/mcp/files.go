package mcp

import (
	"bytes"
	"context"
	"encoding/base64"
	"unicode/utf8"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

type readInput struct {
	target
	Path     string `json:"path" jsonschema:"absolute, or under /workspace"`
	Offset   int64  `json:"offset,omitempty" jsonschema:"the byte to start at"`
	MaxBytes int    `json:"max_bytes,omitempty" jsonschema:"default 16384, at most 262144"`
}

type readOutput struct {
	Content    string `json:"content"`
	Encoding   string `json:"encoding" jsonschema:"utf-8, or base64 if this part is not text"`
	Truncated  bool   `json:"truncated" jsonschema:"the file goes on after this part"`
	NextOffset int64  `json:"next_offset"`
}

func (s *server) readFile(ctx context.Context, _ *reporter, in readInput) (readOutput, error) {
	limit, err := outputLimit(in.MaxBytes)
	if err != nil {
		return readOutput{}, err
	}
	if in.Offset < 0 {
		return readOutput{}, fault.New(fault.Invalid, "the offset is %d; it cannot be negative", in.Offset)
	}
	part := &window{skip: in.Offset, limit: limit}
	if err := s.client.Sandbox(in.Name).ReadFile(ctx, in.Path, part); err != nil && !part.full {
		return readOutput{}, err
	}
	return present(part, in.Offset), nil
}

func present(part *window, offset int64) readOutput {
	text := part.data
	if part.full {
		text = wholeCharacters(text)
	}
	if utf8.Valid(text) && bytes.IndexByte(text, 0) < 0 {
		return readOutput{string(text), "utf-8", part.full, offset + int64(len(text))}
	}
	return readOutput{base64.StdEncoding.EncodeToString(part.data), "base64", part.full, offset + int64(len(part.data))}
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
