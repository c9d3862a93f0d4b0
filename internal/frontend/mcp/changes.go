package mcp

import (
	"context"
	"slices"
	"strings"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/workspace/hostgit"
)

type changesOutput struct {
	Changes   []client.Change `json:"changes" jsonschema:"each is added, modified or deleted"`
	Total     int             `json:"total"`
	Truncated bool            `json:"truncated" jsonschema:"changes has only the first of the total"`
}

func listChanges(all []client.Change) changesOutput {
	shown, cut := fitChanges(all, maxChanges)
	return changesOutput{shown, len(all), cut}
}

type selection struct {
	All   bool     `json:"include_ignored,omitempty" jsonschema:"include what .gitignore ignores"`
	Paths []string `json:"paths,omitempty" jsonschema:"only these, as after git's --"`
}

type diffInput struct {
	target
	selection
	From     string `json:"from,omitempty" jsonschema:"another sandbox, whose files are the old side"`
	Patch    bool   `json:"patch,omitempty" jsonschema:"also return a patch that git apply takes"`
	MaxBytes int    `json:"max_bytes,omitempty" jsonschema:"of the patch; default 16384, at most 262144"`
}

type diffOutput struct {
	changesOutput
	LinesAdded     int    `json:"lines_added"`
	LinesRemoved   int    `json:"lines_removed"`
	Digest         string `json:"digest" jsonschema:"of these changes, for sandbox_apply's expect"`
	Patch          string `json:"patch,omitempty"`
	PatchTruncated bool   `json:"patch_truncated,omitempty" jsonschema:"the end of the patch was cut"`
}

// lenient lets a call go on after its window is full.
type lenient struct{ *window }

func (l lenient) Write(p []byte) (int, error) {
	if !l.full {
		_, _ = l.window.Write(p) // it fails only to say that it is full
	}
	return len(p), nil
}

func (s *server) diff(ctx context.Context, _ *reporter, in diffInput) (diffOutput, error) {
	limit, err := outputLimit(in.MaxBytes)
	if err != nil {
		return diffOutput{}, err
	}
	patch, options := &window{limit: limit}, client.CompareOptions{All: in.All, Paths: in.Paths, From: in.From}
	if in.Patch {
		options.Patch = lenient{patch}
	}
	found, err := s.client.Sandbox(in.Name).Compare(ctx, options)
	return diffOutput{
		listChanges(found.Changes()), found.LinesAdded, found.LinesRemoved, found.Digest,
		string(wholeCharacters(patch.data)), patch.full,
	}, err
}

type applyInput struct {
	target
	Dir string `json:"dir" jsonschema:"the host folder, usually the one that was copied in"`
	selection
	DryRun  bool   `json:"dry_run,omitempty" jsonschema:"check and list, but write nothing"`
	Expect  string `json:"expect,omitempty" jsonschema:"sandbox_diff's digest; other changes are refused"`
	Merge   bool   `json:"merge,omitempty" jsonschema:"merge text files that both sides changed, unless lines clash"`
	Markers bool   `json:"markers,omitempty" jsonschema:"merge, and write clashing lines between conflict markers"`
	Branch  string `json:"branch,omitempty" jsonschema:"write no file; put the commits and the rest on this new branch"`
	Message string `json:"message,omitempty" jsonschema:"with branch, for the commit of what is uncommitted"`
}

type applyOutput struct {
	changesOutput
	Clashed  []string `json:"clashed,omitempty" jsonschema:"the first files that now hold conflict markers"`
	Commit   string   `json:"commit,omitempty" jsonschema:"the new branch's newest"`
	Warnings []string `json:"warnings,omitempty"`
}

// inFolder runs use with a granted folder, which no other call can swap for a link meanwhile.
func inFolder[T any](ctx context.Context, s *server, path string, use func(dir string) (T, error)) (zero T, _ error) {
	if err := s.pathLock.Acquire(ctx, 1); err != nil {
		return zero, err
	}
	defer s.pathLock.Release(1)
	dir, err := s.hostPath(path)
	if err != nil {
		return zero, err
	}
	if slices.Contains(strings.Split(strings.ToLower(dir), "/"), ".git") {
		return zero, fault.New(fault.Forbidden, "%q is part of a .git folder, whose hooks the host would run", path)
	}
	return use(dir)
}

func (s *server) apply(ctx context.Context, _ *reporter, in applyInput) (applyOutput, error) {
	result, err := inFolder(ctx, s, in.Dir, func(dir string) (client.ApplyResult, error) {
		if top := hostgit.Top(dir); in.Branch != "" && top != "" {
			if _, err := s.hostPath(top); err != nil {
				const refusal = "a branch belongs to the whole repository, and this server may use only part of it; " +
					"its user can allow it with kosa8 mcp serve --allow-dir DIR"
				return client.ApplyResult{}, fault.New(fault.Forbidden, refusal)
			}
		}
		return s.client.Sandbox(in.Name).ApplyWith(ctx, dir, client.ApplyRequest{
			All: in.All, Paths: in.Paths, DryRun: in.DryRun, Expect: in.Expect, Merge: in.Merge, Markers: in.Markers,
			Branch: in.Branch, Message: in.Message,
		})
	})
	const maxClashed = 20
	clashed := result.Clashed[:min(len(result.Clashed), maxClashed)]
	return applyOutput{listChanges(result.Changes), clashed, result.Commit, fitWarnings(result.Warnings)}, err
}

type syncInput struct {
	target
	Dir     string   `json:"dir,omitempty" jsonschema:"the host folder; by default the one that was copied in"`
	Exclude []string `json:"exclude,omitempty" jsonschema:"patterns as in .gitignore, for this and later syncs"`
}

type syncOutput struct {
	changesOutput
	Commit   string   `json:"commit,omitempty" jsonschema:"the host's commit, if the sandbox's HEAD moved to it"`
	Warnings []string `json:"warnings,omitempty"`
}

func (s *server) sync(ctx context.Context, _ *reporter, in syncInput) (syncOutput, error) {
	box := s.client.Sandbox(in.Name)
	if in.Dir == "" {
		details, err := box.Inspect(ctx)
		if in.Dir = details.CopiedFrom; err == nil && in.Dir == "" {
			err = fault.New(fault.Invalid, "sandbox %s does not know which folder it came from: give dir", in.Name)
		}
		if err != nil {
			return syncOutput{}, err
		}
	}
	result, err := inFolder(ctx, s, in.Dir, func(dir string) (client.SyncResult, error) {
		return box.Sync(ctx, dir, client.SyncOptions{Exclude: in.Exclude})
	})
	return syncOutput{listChanges(result.Changes), result.Commit, fitWarnings(result.Warnings)}, err
}
