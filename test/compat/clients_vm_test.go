//go:build vm

package compat

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/fstest"
)

const (
	wrongPrice = "total() { echo $(($1 + $2)); }\n"
	rightPrice = "total() { echo $(($1 * $2)); }\n"
)

// newProject returns a folder with a failing test.
func newProject(t *testing.T) string {
	t.Helper()
	dir := t.TempDir()
	must(t, os.CopyFS(dir, fstest.MapFS{
		"price.sh":  {Data: []byte(wrongPrice)},
		"test.sh":   {Data: []byte(`. ./price.sh && [ "$(total 3 4)" = 12 ]`)},
		"notes.txt": {Data: []byte("to be deleted\n")},
	}))
	return dir
}

func expectFile(t *testing.T, dir, name, want string) {
	t.Helper()
	if got, err := os.ReadFile(filepath.Join(dir, name)); err != nil || string(got) != want {
		t.Errorf("%s holds %q (%v), want %q", name, got, err, want)
	}
}

// explorePrices tries three fixes for the project's test, and returns the winner.
func explorePrices(t *testing.T, u *user, sandbox string) string {
	t.Helper()
	args := []string{sandbox}
	for _, operator := range []string{"-", "*", "%"} {
		fix := "sed -i 's/+/" + operator + "/' price.sh"
		args = append(args, "--label", "try "+operator, "--variant", fix+" && sh test.sh")
	}
	text := u.json(t, "explore", args...)
	result := decode[struct {
		Winner   string
		Branches []struct {
			Name, Label string
			OK          bool
		}
	}](t, text)
	if b := result.Branches; len(b) != 3 || b[0].Name != result.Winner || b[0].Label != "try *" || b[1].OK || b[2].OK {
		t.Fatalf("the one right fix did not win:\n%s", text)
	}
	return result.Winner
}

func bestOfThree(t *testing.T, u *user) {
	project := newProject(t)
	u.json(t, "sandbox create", "prices", "--copy", project)
	outputWithStatus(t, u.command(t, "kosa8", "sandbox", "exec", "prices", "sh", "test.sh"), 1)
	winner := explorePrices(t, u, "prices")
	u.json(t, "apply", winner, project)
	expectFile(t, project, "price.sh", rightPrice)
	u.json(t, "sandbox rm", "prices", winner)
}

// tour runs, on things of its own, each quick command that needs a guest or a bundle.
func tour(t *testing.T, h *host, u *user) {
	project := newProject(t)
	u.json(t, "setup")
	image, _ := h.serveImage(t, u.version, "tour")
	u.json(t, "image pull", image)
	u.json(t, "image ls")
	u.json(t, "image rm", image)

	type shape struct {
		CPUs   int
		Memory int64 `json:"memory_bytes"`
		Disk   int64 `json:"disk_bytes"`
	}
	created := u.json(t, "sandbox create", "new", "--copy", project, "--ttl", "1h", "-e", "A=b", "-p", "80")
	if got, want := decode[shape](t, created), (shape{2, 2 << 30, 16 << 30}); got != want {
		t.Errorf("the default shape is %+v, want %+v", got, want)
	}
	u.json(t, "sandbox rename", "new", "tour")
	u.json(t, "sandbox port", "tour", "81")
	u.json(t, "sandbox port", "tour")
	u.json(t, "sandbox cp", filepath.Join(project, "notes.txt"), "tour:/workspace/copy.txt")
	u.json(t, "sandbox exec", "tour", "cat", "copy.txt")
	started := u.json(t, "sandbox run", "-d", "--image", "builtin", "tour", "sleep", "1000000")
	container := decode[struct{ ID string }](t, started).ID
	u.json(t, "sandbox ps", "tour")
	u.json(t, "sandbox logs", "tour", container)
	u.json(t, "sandbox kill", "tour", container)
	u.json(t, "diff", "tour")
	u.json(t, "diff", "tour", "--patch")
	u.json(t, "apply", "tour", project)
	u.json(t, "fork", "tour")
	winner := explorePrices(t, u, "tour")
	u.json(t, "sandbox pause", "tour")
	u.json(t, "sandbox resume", "tour")
	u.json(t, "sandbox stop", "tour-fork-1")
	u.json(t, "sandbox start", "tour-fork-1")
	u.json(t, "checkpoint", "tour", "--label", "here")
	u.json(t, "checkpoint ls", "tour")
	u.json(t, "rewind", "tour")
	u.json(t, "sandbox inspect", "tour")
	u.json(t, "sandbox ls")
	u.json(t, "sandbox rm", "tour", "tour-fork-1", winner)
}

// An sdkProject is a folder with the released examples, and one version's SDKs installed from their packages.
type sdkProject string

func installReleasedSDKs(t *testing.T) sdkProject {
	t.Helper()
	tree := releaseTree(t)
	project := sdkProject(filepath.Join(tree, "build", "sdk-project"))
	cached(t, "sdks", func() { project.install(t, tree) })
	return project
}

func installTodaysSDKs(t *testing.T) sdkProject {
	t.Helper()
	project := sdkProject(t.TempDir())
	project.install(t, checkout)
	return project
}

func (p sdkProject) install(t *testing.T, tree string) {
	t.Helper()
	must(t, os.RemoveAll(string(p)))
	must(t, os.CopyFS(string(p), os.DirFS(filepath.Join(releaseTree(t), "examples"))))
	typescript := filepath.Join(string(p), "typescript")
	for _, built := range strings.Fields(output(t, tool(tree, "scripts/sdk", "build"))) {
		switch file := filepath.Join(tree, built); filepath.Ext(file) {
		case ".whl":
			output(t, tool(string(p), "python3", "-m", "pip", "install", "--no-index", "--target", "site", file))
		case ".tgz":
			output(t, tool(typescript, "npm", "install", "--ignore-scripts", "--no-audit", "--prefer-offline", file))
		}
	}
	output(t, tool(typescript, "node_modules/.bin/tsc"))
}

func (p sdkProject) runExamples(t *testing.T, u *user) {
	for _, example := range [][2]string{{"python3", "python/best_of_three.py"}, {"node", "typescript/dist/sdk.js"}} {
		t.Run(example[0], func(t *testing.T) {
			cmd := u.command(t, example[0], filepath.Join(string(p), example[1]))
			cmd.Env = append(cmd.Env, "PYTHONPATH="+filepath.Join(string(p), "site"))
			got := output(t, cmd)
			if !strings.HasPrefix(got, "before: exit 1\n") ||
				!strings.HasSuffix(got, "winner: multiply changed price.sh\n"+rightPrice) {
				t.Errorf("the one right fix did not win:\n%s", got)
			}
		})
	}
}
