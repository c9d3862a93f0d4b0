package folder_test

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/workspace"
	"github.com/kosa8-vmm/kosa8/internal/workspace/folder"
	"github.com/kosa8-vmm/kosa8/internal/workspace/ledger"
	"github.com/kosa8-vmm/kosa8/internal/workspace/patch"
)

var ctx = context.Background()

func TestMain(m *testing.M) {
	syscall.Umask(0o022)
	home, err := os.MkdirTemp("", "kosa8-home-")
	// Defaults only: the command line is parsed after this.
	for name, value := range map[string]string{"rapid.seed": "1", "rapid.checks": "2", "rapid.nofailfile": "true"} {
		err = errors.Join(err, flag.Set(name, value))
	}
	const config = "[user]\nname = Ada\nemail = ada@example.com\n[init]\ndefaultBranch = main\n" +
		"[protocol \"file\"]\nallow = always\n[core]\nexcludesFile = ~/ignore\n"
	err = errors.Join(err, os.WriteFile(home+"/.gitconfig", []byte(config), 0o600),
		os.WriteFile(home+"/ignore", []byte("*.swp\n"), 0o600),
		os.Setenv("HOME", home), os.Setenv("GIT_CONFIG_NOSYSTEM", "1"), os.Unsetenv("XDG_CONFIG_HOME"))
	if err != nil {
		panic(err)
	}
	status := m.Run()
	os.RemoveAll(home)
	os.Exit(status)
}

type failer interface {
	Helper()
	Fatalf(format string, args ...any)
}

func must(t failer, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%v", err)
	}
}

func want[T comparable](t failer, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s:\n got %#v\nwant %#v", what, got, want)
	}
}

func wantError(t failer, err error, code fault.Code, words ...string) {
	t.Helper()
	if fault.CodeOf(err) != code ||
		slices.ContainsFunc(words, func(w string) bool { return !strings.Contains(err.Error(), w) }) {
		t.Fatalf("got %v (%s), want %s with %q", err, fault.CodeOf(err), code, words)
	}
}

func shell(t failer, dir string, env []string, script string) string {
	t.Helper()
	cmd := exec.Command("sh", "-euc", script)
	var stderr bytes.Buffer
	cmd.Dir, cmd.Env, cmd.Stderr = dir, env, &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s: %v\n%s%s", script, err, out, &stderr)
	}
	return strings.TrimSuffix(string(out), "\n")
}

// A host is a folder of the user's.
type host string

func (h host) sh(t failer, script string) string {
	t.Helper()
	return shell(t, string(h), nil, script)
}

func newHost(t *testing.T, script string) host {
	t.Helper()
	dir, err := filepath.EvalSymlinks(t.TempDir())
	must(t, errors.Join(err, os.Mkdir(dir+"/host", 0o755)))
	host(dir+"/host").sh(t, script)
	return host(dir + "/host")
}

// A box is a sandbox without the machine: the agent's and the daemon's code, on folders of this one.
type box struct {
	dir      string
	store    *os.Root
	origin   types.Origin
	ledgers  *ledger.Store
	lineage  ledger.Lineage
	warnings []string
	sent     int64 // by the last sync
}

func newBox(t *testing.T, from host, exclude ...string) *box {
	t.Helper()
	return newBoxIn(t, t.TempDir(), from, exclude...)
}

func newBoxIn(t failer, scratch string, from host, exclude ...string) *box {
	t.Helper()
	b := &box{dir: scratch + "/guest", ledgers: &ledger.Store{Dir: scratch + "/applied"}}
	b.origin = types.Origin{Dir: string(from), Exclude: exclude}
	var archive bytes.Buffer
	config := types.Config{Exclude: exclude, CopyWarning: func(w string) { b.warnings = append(b.warnings, w) }}
	must(t, errors.Join(folder.Pack(ctx, &archive, string(from), config), os.Mkdir(scratch+"/store", 0o700)))
	var err error
	b.store, err = os.OpenRoot(scratch + "/store")
	must(t, err)
	must(t, workspace.Unpack(&archive, b.dir, workspace.UnpackOptions{Baseline: b.store}))
	return b
}

// sibling returns another child of the box's parent.
func (b *box) sibling(t *testing.T) *box {
	other := newBox(t, host(b.origin.Dir))
	b.lineage = ledger.Lineage{}.Fork("parent", time.Now().Add(-time.Minute))
	other.ledgers, other.lineage = b.ledgers, b.lineage
	return other
}

// env has nothing of the user's.
func (b *box) env() []string {
	return []string{
		"PATH=" + os.Getenv("PATH"),
		"GIT_CONFIG_NOSYSTEM=1",
		"GIT_CEILING_DIRECTORIES=" + filepath.Dir(b.dir),
	}
}

func (b *box) sh(t failer, script string) string {
	t.Helper()
	return shell(t, b.dir, b.env(), script)
}

func (b *box) Name() string { return "box" }

func (b *box) Exec(ctx context.Context, c types.Command) (types.Exit, error) {
	cmd := exec.CommandContext(ctx, c.Args[0], c.Args[1:]...)
	cmd.Dir, cmd.Env, cmd.Stdin, cmd.Stdout, cmd.Stderr = c.Dir, b.env(), c.Stdin, c.Stdout, c.Stderr
	if err := cmd.Run(); cmd.ProcessState == nil {
		return types.Exit{}, err
	}
	return types.Exit{Code: cmd.ProcessState.ExitCode()}, nil
}

func (b *box) ReadFile(_ context.Context, path string, w io.Writer) error {
	data, err := os.ReadFile(path)
	if err != nil {
		return fault.New(fault.CodeOfFile(err, fault.Invalid), "%w", err)
	}
	_, err = w.Write(data)
	return err
}

func (b *box) Origin(ctx context.Context, dir string) (types.Origin, error) {
	if dir == "" {
		dir = b.origin.Dir
	}
	l, err := b.ledgers.Open(ctx, b.lineage, filepath.Base(filepath.Dir(b.dir)), dir)
	if err == nil {
		defer l.Close()
		b.origin.Applies = l.Count
	}
	return b.origin, err
}

func (b *box) Survey(_ context.Context, fingerprint string, w io.Writer) error {
	return workspace.WriteSurvey(w, b.dir, b.store, fingerprint)
}

func (b *box) Update(_ context.Context, request types.UpdateRequest, changes io.Reader) error {
	data, err := io.ReadAll(changes)
	b.sent, b.origin.Exclude = int64(len(data)), folder.AddPatterns(b.origin.Exclude, request.Exclude)
	return errors.Join(err, workspace.Update(bytes.NewReader(data), b.dir, b.store, workspace.UpdateOptions{}))
}

func (b *box) changes(all bool, scope workspace.Scope, wanted workspace.Wanted) (*workspace.ChangeSet, error) {
	var list, stream bytes.Buffer
	options := workspace.ChangeOptions{All: all, Contents: true, Wanted: &list, Scope: scope}
	if err := errors.Join(
		workspace.WriteWanted(&list, wanted),
		workspace.WriteChanges(&stream, b.dir, b.store, options),
	); err != nil {
		return nil, err
	}
	return workspace.ReadChanges(&stream, workspace.Limits{})
}

func (b *box) Handover(ctx context.Context, r types.HandoverRequest, wanted workspace.Wanted,
	use func(*workspace.ChangeSet) (bool, error)) error {
	l, err := b.ledgers.Open(ctx, b.lineage, filepath.Base(filepath.Dir(b.dir)), r.Folder)
	if err != nil {
		return err
	}
	defer l.Close()
	return l.Handover(r, wanted, func(scope workspace.Scope, wanted workspace.Wanted) (*workspace.ChangeSet, error) {
		return b.changes(r.All, scope, wanted)
	}, func(set *workspace.ChangeSet) (bool, error) {
		// As from a daemon to its client.
		var stream bytes.Buffer
		err := set.Send(&stream)
		if err == nil {
			set, err = workspace.ReadChanges(&stream, workspace.Limits{})
		}
		if err != nil {
			return false, err
		}
		defer set.Close()
		return use(set)
	})
}

func listed(changes []types.Change) string {
	var words []string
	for _, c := range changes {
		words = append(words, c.Change+" "+c.Path)
	}
	return strings.Join(words, ", ")
}

func (b *box) diff(t failer, all bool) (changes []types.Change, digest string) {
	t.Helper()
	set, err := b.changes(all, workspace.Changed, nil)
	must(t, err)
	defer set.Close()
	digest, err = patch.Digest(set.Changes)
	must(t, err)
	return folder.Listed(set.Changes), digest
}

func (b *box) wantDiff(t failer, changes string) {
	t.Helper()
	got, _ := b.diff(t, false)
	want(t, "diff", listed(got), changes)
}

func (b *box) apply(to host, r types.ApplyRequest) (types.ApplyResult, error) {
	return folder.Apply(ctx, b, string(to), r)
}

func (b *box) wantApply(t failer, to host, changes string, paths ...string) {
	t.Helper()
	result, err := b.apply(to, types.ApplyRequest{Paths: paths})
	must(t, err)
	want(t, "apply", listed(result.Changes), changes)
}

func (b *box) sync() (types.SyncResult, error) {
	b.sent = 0
	return folder.Sync(ctx, b, "", types.SyncOptions{})
}

func (b *box) wantSync(t failer, changes string) types.SyncResult {
	t.Helper()
	result, err := b.sync()
	must(t, err)
	want(t, "sync", listed(result.Changes), changes)
	return result
}

// tree gives the mode and contents of each file and link, with or without those in a .git.
func tree(t failer, dir string, withGit bool) map[string]string {
	t.Helper()
	found := map[string]string{}
	must(t, filepath.Walk(dir, func(path string, info fs.FileInfo, err error) error {
		name := strings.TrimPrefix(path, dir+"/")
		if err != nil || info.IsDir() || !withGit && strings.Contains("/"+name+"/", "/.git/") {
			return err
		}
		text, _ := os.Readlink(path)
		if info.Mode().IsRegular() {
			var data []byte
			data, err = os.ReadFile(path)
			text = string(data)
		}
		found[name] = fmt.Sprint(info.Mode(), " ", text)
		return err
	}))
	return found
}

// differing lists the paths at which two trees differ.
func differing(a, b map[string]string) (paths []string) {
	both := maps.Clone(a)
	maps.Copy(both, b)
	return slices.DeleteFunc(slices.Sorted(maps.Keys(both)), func(path string) bool { return a[path] == b[path] })
}

// unchanged returns a check that no file in the folders has changed since.
func unchanged(t failer, dirs ...string) func() {
	var before []map[string]string
	for _, dir := range dirs {
		before = append(before, tree(t, dir, true))
	}
	return func() {
		t.Helper()
		for i, dir := range dirs {
			want(t, "changed in "+dir, fmt.Sprint(differing(before[i], tree(t, dir, true))), "[]")
		}
	}
}
