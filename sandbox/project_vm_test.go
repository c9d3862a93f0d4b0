//go:build vm

package sandbox

import (
	"archive/tar"
	"bufio"
	"crypto/sha512"
	"encoding/base64"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/klauspost/compress/gzip"

	"github.com/kosa8-vmm/kosa8/internal/dev/testimage"
)

// Real tools start slowly under emulation.
const projectTimeout = 10 * time.Minute

func projectDir(t *testing.T, files map[string]string) string {
	t.Helper()
	dir := t.TempDir()
	for name, text := range files {
		must(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o644))
	}
	return dir
}

func onHost(dir string, args ...string) (string, error) {
	command := exec.Command(args[0], args[1:]...)
	command.Dir = dir
	output, err := command.CombinedOutput()
	return string(output), err
}

// npmRegistry serves one package, "answer", and returns its port.
func npmRegistry(t *testing.T) int {
	var tarball strings.Builder
	packer := gzip.NewWriter(&tarball)
	get(packer.Write(testimage.Tar(
		t,
		testimage.File{
			Header: tar.Header{Name: "package/package.json"},
			Body:   `{"name": "answer", "version": "1.0.0"}`,
		},
		testimage.File{Header: tar.Header{Name: "package/index.js"}, Body: "module.exports = 42"},
	)))(t)
	must(t, packer.Close())
	sum := sha512.Sum512([]byte(tarball.String()))

	routes := http.NewServeMux()
	routes.HandleFunc("/answer.tgz", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, tarball.String()) })
	routes.HandleFunc("/answer", func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintf(
			w,
			`{"name": "answer", "dist-tags": {"latest": "1.0.0"}, `+
				`"versions": {"1.0.0": {"name": "answer", "version": "1.0.0",
			"dist": {"tarball": %q, "integrity": %q}}}}`,
			"http://"+r.Host+"/answer.tgz",
			"sha512-"+base64.StdEncoding.EncodeToString(sum[:]),
		)
	})
	server := httptest.NewServer(routes)
	t.Cleanup(server.Close)
	return server.Listener.Addr().(*net.TCPAddr).Port
}

func TestVMLongProjectInstallsWithNpmAndTestsInAFork(t *testing.T) {
	port := npmRegistry(t)
	dir := projectDir(t, map[string]string{
		"package.json": `{"name": "app", "dependencies": {"answer": "^1.0.0"}, "scripts": {"test": "node test.js"}}`,
		"test.js":      `require('assert').strictEqual(require('answer'), 42); console.log('1 passing')`,
		".npmrc": fmt.Sprintf(
			"registry=http://host.kosa8.internal:%d\naudit=false\nfund=false\nupdate-notifier=false\n",
			port,
		),
		".gitignore": "node_modules\n",
	})
	s := create(t, "app",
		Config{Image: testimage.Dev(t), Copy: []Copy{{Dir: dir}}, Egress: "deny", HostPorts: []int{port}})
	npm := func(s *Sandbox, verb string) string {
		var output strings.Builder
		if exit := get(
			s.Exec(t.Context(),
				Command{Args: []string{"npm", verb}, Stdout: &output, Stderr: &output, Timeout: projectTimeout}),
		)(
			t,
		); exit.Code != 0 {
			t.Fatalf("npm %s ended with %+v:\n%s", verb, exit, &output)
		}
		return output.String()
	}
	npm(s, "install")
	if got := get(
		s.Diff(t.Context(), DiffOptions{}),
	)(
		t,
	); !slices.Equal(
		got,
		[]Change{{Path: "package-lock.json", Change: "added"}},
	) {
		t.Errorf("the diff is %v", got)
	}
	if output := npm(fork(t, s, 1)[0], "test"); !strings.Contains(output, "1 passing") {
		t.Errorf("npm test printed:\n%s", output)
	}
}

func TestVMLongProjectGoesFromAFailingCheckoutToAPassingOne(t *testing.T) {
	const hostTest = "import test_calc; test_calc.test_add()"
	dir := projectDir(t, map[string]string{
		"calc.py":      "def add(a, b):\n    return a - b\n",
		"test_calc.py": "from calc import add\n\n\ndef test_add():\n    assert add(2, 3) == 5\n",
		".gitignore":   "__pycache__/\n.pytest_cache/\n",
	})
	get(
		onHost(dir, "sh", "-ec",
			"git init -q; git add .; git -c user.name=test -c user.email=test@localhost commit -qm Start"),
	)(
		t,
	)
	if output, err := onHost(dir, "/usr/bin/python3", "-Bc", hostTest); err == nil ||
		!strings.Contains(output, "AssertionError") {
		t.Fatalf("the test should fail at first: %v\n%s", err, output)
	}

	s := create(t, "calc", Config{Image: testimage.Dev(t), Copy: []Copy{{Dir: dir}}})
	result, outcomes := runExplore(t, s,
		commands("sed -i 's/-/*/' calc.py; pytest -q", "sed -i 's/-/+/' calc.py; pytest -q"),
		ExploreOptions{Timeout: projectTimeout})
	winner := wantWinner(t, result, 2)
	if !strings.Contains(outcomes[0].StdoutTail, "1 failed") || !strings.Contains(winner.StdoutTail, "1 passed") {
		t.Errorf("pytest printed %q and %q", outcomes[0].StdoutTail, winner.StdoutTail)
	}
	expect(t, winner.Sandbox, "git status --porcelain", "M calc.py")

	patch := get(os.Create(filepath.Join(t.TempDir(), "fix.patch")))(t)
	defer patch.Close()
	must(t, winner.Sandbox.Patch(t.Context(), DiffOptions{}, patch))
	get(onHost(dir, "git", "apply", "--check", patch.Name()))(t)
	get(winner.Sandbox.Apply(t.Context(), dir, ApplyOptions{}))(t)
	if output, err := onHost(dir, "/usr/bin/python3", "-Bc", hostTest); err != nil {
		t.Errorf("the test should pass now: %v\n%s", err, output)
	}
	if status := get(onHost(dir, "git", "status", "--porcelain", "--ignored"))(t); status != " M calc.py\n" {
		t.Errorf("the checkout's status is %q", status)
	}
}

// redis is a connection through a sandbox's published port.
type redis struct {
	net.Conn
	replies *bufio.Reader
}

func dialRedis(t *testing.T, s *Sandbox) redis {
	t.Helper()
	conn := get(net.Dial("tcp", fmt.Sprint("127.0.0.1:", s.Info().Ports[0].Host)))(t)
	t.Cleanup(func() { conn.Close() })
	must(t, conn.SetDeadline(time.Now().Add(projectTimeout)))
	return redis{conn, bufio.NewReader(conn)}
}

// want sends a command whose reply is one line.
func (r redis) want(t *testing.T, command, reply string) {
	t.Helper()
	get(fmt.Fprint(r, command, "\r\n"))(t)
	if got := strings.TrimSpace(get(r.replies.ReadString('\n'))(t)); got != reply {
		t.Fatalf("%.40s: got %q, want %q", command, got, reply)
	}
}

func TestVMProjectDatabaseForksThreeWays(t *testing.T) {
	const keys = 1000
	s := create(t, "db", Config{Image: testimage.Dev(t), Ports: []Port{{Guest: 6379}}})
	sh(t, s, "redis-server --save '' --hz 1 --daemonize yes && until redis-cli ping; do sleep 0.1; done")
	parent, load := dialRedis(t, s), "MSET"
	for i := range keys {
		load += fmt.Sprintf(" key%d %d", i, i)
	}
	parent.want(t, load, "+OK")

	var copies []redis
	for i, child := range fork(t, s, 3) {
		copies = append(copies, dialRedis(t, child))
		copies[i].want(t, fmt.Sprint("INCRBY key500 ", i+1), fmt.Sprint(":", 501+i))
		copies[i].want(t, fmt.Sprint("DEL key", i), ":1")
	}
	for i, db := range copies {
		db.want(t, "INCRBY key500 0", fmt.Sprint(":", 501+i))
		db.want(t, "DBSIZE", fmt.Sprint(":", keys-1))
	}
	// This connection was open across the fork.
	parent.want(t, "INCRBY key500 0", ":500")
	parent.want(t, "DBSIZE", fmt.Sprint(":", keys))
}
