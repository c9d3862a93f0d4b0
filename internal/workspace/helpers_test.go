package workspace_test

import (
	"bytes"
	"flag"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/workspace"
)

func TestMain(m *testing.M) {
	syscall.Umask(0o022)
	// Defaults only: the command line is parsed after this.
	for name, value := range map[string]string{"rapid.seed": "1", "rapid.checks": "60", "rapid.nofailfile": "true"} {
		if err := flag.Set(name, value); err != nil {
			panic(err)
		}
	}
	os.Exit(m.Run())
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

func wantCode(t failer, err error, code fault.Code) {
	t.Helper()
	if fault.CodeOf(err) != code {
		t.Fatalf("got %v (%s), want %s", err, fault.CodeOf(err), code)
	}
}

// files describes a folder. "-> target" is a link, and "#!..." an executable.
type files map[string]string

func (f files) write(t failer, dir string) string {
	t.Helper()
	must(t, os.MkdirAll(dir, 0o755))
	for _, name := range slices.Sorted(maps.Keys(f)) {
		path, mode := filepath.Join(dir, name), fs.FileMode(0o644)
		must(t, os.MkdirAll(filepath.Dir(path), 0o755))
		must(t, os.RemoveAll(path))
		if target, isLink := strings.CutPrefix(f[name], "-> "); isLink {
			must(t, os.Symlink(target, path))
			continue
		}
		if strings.HasPrefix(f[name], "#!") {
			mode = 0o755
		}
		must(t, os.WriteFile(path, []byte(f[name]), mode))
	}
	return dir
}

// describe gives the mode and contents of all that dir holds.
func describe(t failer, dir string) map[string]string {
	t.Helper()
	found := map[string]string{}
	must(t, filepath.Walk(dir, func(path string, info fs.FileInfo, err error) error {
		if err != nil || path == dir {
			return err
		}
		text := ""
		if info.Mode().IsRegular() {
			var data []byte
			data, err = os.ReadFile(path)
			text = fmt.Sprintf("%v %s", info.Mode(), data)
		} else if info.Mode().Type() == fs.ModeSymlink {
			text, err = os.Readlink(path)
		}
		found[path[len(dir)+1:]] = text
		return err
	}))
	return found
}

func wantTree(t failer, dir string, want map[string]string) {
	t.Helper()
	if got := describe(t, dir); !maps.Equal(got, want) {
		t.Fatalf("the folder holds\n%.200q\nwant\n%.200q", got, want)
	}
}

func pack(t failer, src string) *bytes.Buffer {
	t.Helper()
	var stream bytes.Buffer
	must(t, workspace.Pack(&stream, src))
	return &stream
}

// copied is a host folder and its copy with a baseline.
type copied struct{ host, guest, store string }

func copyIn(t failer, scratch string, f files) copied {
	t.Helper()
	c := copied{f.write(t, scratch+"/host"), scratch + "/guest", files{}.write(t, scratch+"/store")}
	store, err := os.OpenRoot(c.store)
	must(t, err)
	defer store.Close()
	must(t, workspace.Unpack(pack(t, workspace.Contents(c.host)), c.guest, workspace.UnpackOptions{Baseline: store}))
	return c
}

func (c copied) stream(t failer, o workspace.ChangeOptions) []byte {
	t.Helper()
	store, err := os.OpenRoot(c.store)
	must(t, err)
	defer store.Close()
	var stream bytes.Buffer
	must(t, workspace.WriteChanges(&stream, c.guest, store, o))
	return stream.Bytes()
}

func (c copied) changes(t failer) *workspace.ChangeSet {
	t.Helper()
	set, err := workspace.ReadChanges(
		bytes.NewReader(c.stream(t, workspace.ChangeOptions{Contents: true})),
		workspace.Limits{},
	)
	must(t, err)
	return set
}

func (c copied) list(t failer, all bool) string {
	t.Helper()
	set, err := workspace.ReadChanges(
		bytes.NewReader(c.stream(t, workspace.ChangeOptions{All: all})),
		workspace.Limits{},
	)
	must(t, err)
	var lines []string
	for _, change := range set.Changes {
		lines = append(lines, string(change.Kind)+" "+change.Path)
	}
	return strings.Join(lines, ", ")
}

func git(t failer, dir, input string, args ...string) string {
	t.Helper()
	cmd := exec.Command("git", args...)
	var stderr bytes.Buffer
	cmd.Dir, cmd.Stdin, cmd.Stderr = dir, strings.NewReader(input), &stderr
	cmd.Env = []string{
		"PATH=" + os.Getenv("PATH"),
		"GIT_CONFIG_NOSYSTEM=1",
		"GIT_CEILING_DIRECTORIES=" + filepath.Dir(dir),
	}
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("git %v: %v: %s\n%.2000s", args, err, &stderr, input)
	}
	return string(out)
}
