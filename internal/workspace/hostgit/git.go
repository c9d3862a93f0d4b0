// Package hostgit runs the host's git for a copied folder: it asks what is tracked and ignored, makes the .git that a
// sandbox gets, keeps that up to date, and brings commits and merges home. It holds no locks.
//
// Nothing from a sandbox may make git run a program. So in the user's repository only plumbing runs that reads no
// file's contents, with hooks, the file system monitor and all transports off. Whatever does read contents runs in a
// scratch repository, which borrows the user's objects and has none of the user's configuration.
package hostgit

import (
	"bytes"
	"context"
	"errors"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/termtext"
)

const maxErrorText = 1 << 10

// A runner runs git in one place.
type runner struct {
	dir string
	env []string
}

// userEnv keeps the variables that choose the user's configuration and name. It drops those that choose a repository,
// which are set when kosa8 runs from a hook.
func userEnv() []string {
	return slices.DeleteFunc(os.Environ(), func(entry string) bool {
		name, isGit := strings.CutPrefix(entry, "GIT_")
		kept := []string{"CONFIG_", "AUTHOR_", "COMMITTER_", "EXEC_PATH=", "ATTR_NOSYSTEM="}
		return isGit && !slices.ContainsFunc(kept, func(start string) bool { return strings.HasPrefix(name, start) })
	})
}

// isolated runs git in dir with no configuration but a repository's own.
func isolated(dir string) runner {
	return runner{dir, []string{
		"PATH=" + os.Getenv("PATH"), "HOME=" + dir, "GIT_CONFIG_NOSYSTEM=1", "GIT_ATTR_NOSYSTEM=1",
		"GIT_DIR=" + dir + "/.git",
	}}
}

func (g runner) with(env ...string) runner { return runner{g.dir, slices.Concat(g.env, env)} }

// stream returns an *exec.ExitError, wrapped, if git ran and failed.
func (g runner) stream(ctx context.Context, in io.Reader, out io.Writer, args ...string) error {
	guards := []string{
		"-c",
		"core.fsmonitor=",
		"-c",
		"core.hooksPath=" + os.DevNull,
		"-c",
		"safe.bareRepository=explicit",
	}
	cmd := exec.CommandContext(ctx, "git", append(guards, args...)...)
	stderr := termtext.NewTail(maxErrorText)
	cmd.Dir, cmd.Stdin, cmd.Stdout, cmd.Stderr = g.dir, in, out, stderr
	cmd.Env = slices.Concat(g.env, []string{
		"GIT_ALLOW_PROTOCOL=", "GIT_NO_LAZY_FETCH=1", "GIT_OPTIONAL_LOCKS=0", "GIT_NO_REPLACE_OBJECTS=1",
	})
	switch err := cmd.Run(); {
	case err == nil:
		return nil
	case ctx.Err() != nil:
		return fault.Cause(ctx)
	case errors.Is(err, exec.ErrNotFound):
		return fault.New(fault.Unavailable, "this needs git, which is not on PATH: install it")
	default:
		said := strings.Join(strings.Fields(stderr.String()), " ")
		return fault.New(fault.Invalid, "git %s: %s (%w)", args[0], termtext.Line(said), err)
	}
}

func (g runner) output(ctx context.Context, in string, args ...string) (string, error) {
	var out bytes.Buffer
	err := g.stream(ctx, strings.NewReader(in), &out, args...)
	return out.String(), err
}

// line returns the one line that git prints.
func (g runner) line(ctx context.Context, in string, args ...string) (string, error) {
	out, err := g.output(ctx, in, args...)
	return strings.TrimSuffix(out, "\n"), err
}

// ask is line for a command whose status 1 means no.
func (g runner) ask(ctx context.Context, args ...string) (out string, yes bool, err error) {
	if out, err = g.line(ctx, "", args...); statusOf(err) == 1 {
		return "", false, nil
	}
	return out, err == nil, err
}

func statusOf(err error) int {
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		return exit.ExitCode()
	}
	return 0
}

// records splits what git prints under -z.
func records(out string) []string {
	if out == "" {
		return nil
	}
	return strings.Split(strings.TrimSuffix(out, "\x00"), "\x00")
}

// ended gives each item an end.
func ended(items []string, end string) string {
	if len(items) == 0 {
		return ""
	}
	return strings.Join(items, end) + end
}

// Merger returns a function for workspace.ApplyOptions, which works in the empty folder temp.
func Merger(ctx context.Context, temp string) func(base, ours, theirs []byte) ([]byte, bool, error) {
	return func(base, ours, theirs []byte) ([]byte, bool, error) {
		const mostClashes = 127 // git merge-file's status counts them
		if err := writeFiles(temp, map[string][]byte{"host": ours, "base": base, "sandbox": theirs}); err != nil {
			return nil, false, err
		}
		merged, err := isolated(temp).output(ctx, "", "merge-file", "--stdout", "host", "base", "sandbox")
		if clashes := statusOf(err); clashes > 0 && clashes <= mostClashes {
			return []byte(merged), true, nil
		}
		return []byte(merged), false, err
	}
}
