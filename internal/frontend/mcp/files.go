package mcp

import (
	"bytes"
	"context"
	"encoding/base64"
	"slices"
	"strings"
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

type changesOutput struct {
	Changes   []client.Change `json:"changes" jsonschema:"each is added, modified or deleted"`
	Total     int             `json:"total"`
	Truncated bool            `json:"truncated" jsonschema:"changes has only the first of the total"`
}

func listChanges(all []client.Change) changesOutput {
	shown, cut := fitChanges(all, maxChanges)
	return changesOutput{shown, len(all), cut}
}

type diffInput struct {
	target
	All      bool `json:"include_ignored,omitempty" jsonschema:"include what .gitignore ignores"`
	Patch    bool `json:"patch,omitempty" jsonschema:"also return a patch that git apply takes"`
	MaxBytes int  `json:"max_bytes,omitempty" jsonschema:"of the patch; default 16384, at most 262144"`
}

type diffOutput struct {
	changesOutput
	Patch          string `json:"patch,omitempty"`
	PatchTruncated bool   `json:"patch_truncated,omitempty" jsonschema:"the end of the patch was cut"`
}

func (s *server) diff(ctx context.Context, _ *reporter, in diffInput) (diffOutput, error) {
	limit, err := outputLimit(in.MaxBytes)
	if err != nil {
		return diffOutput{}, err
	}
	box, options := s.client.Sandbox(in.Name), client.DiffOptions{All: in.All}
	changes, err := box.Diff(ctx, options)
	if err != nil || !in.Patch {
		return diffOutput{changesOutput: listChanges(changes)}, err
	}
	patch := &window{limit: limit}
	if err := box.Patch(ctx, options, patch); err != nil && !patch.full {
		return diffOutput{}, err
	}
	return diffOutput{listChanges(changes), string(wholeCharacters(patch.data)), patch.full}, nil
}

type applyInput struct {
	target
	Dir    string `json:"dir" jsonschema:"the host folder, usually the one that was copied in"`
	All    bool   `json:"include_ignored,omitempty" jsonschema:"include what .gitignore ignores"`
	DryRun bool   `json:"dry_run,omitempty" jsonschema:"check and list, but write nothing"`
}

func (s *server) apply(ctx context.Context, _ *reporter, in applyInput) (changesOutput, error) {
	if err := s.pathLock.Acquire(ctx, 1); err != nil {
		return changesOutput{}, err
	}
	defer s.pathLock.Release(1)
	dir, err := s.hostPath(in.Dir)
	if err != nil {
		return changesOutput{}, err
	}
	if slices.Contains(strings.Split(strings.ToLower(dir), "/"), ".git") {
		return changesOutput{}, fault.New(fault.Forbidden,
			"%q is part of a .git folder, whose hooks the host would run", in.Dir)
	}
	changes, err := s.client.Sandbox(in.Name).Apply(ctx, dir, client.ApplyOptions{All: in.All, DryRun: in.DryRun})
	return listChanges(changes), err
}
