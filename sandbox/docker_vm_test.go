//go:build vm && linux

package sandbox

import (
	"archive/tar"
	"bytes"
	"context"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/dev/testcert"
	"github.com/kosa8-vmm/kosa8/internal/dev/testimage"
	"github.com/kosa8-vmm/kosa8/internal/dev/teststack"
	"github.com/kosa8-vmm/kosa8/internal/dev/vmtest"
	"github.com/kosa8-vmm/kosa8/internal/storage/image"
)

// probes print what a program finds in its container. docs/images.md has the differences that they leave out.
const probes = `echo pid $$ parent $PPID; id; umask; pwd; echo $HOME $PATH $WORD; env | cut -d= -f1 | sort | xargs
grep -E '^(SigBlk|SigIgn|NoNewPrivs|Seccomp):' /proc/self/status; ls /proc/self/fd | xargs
grep -E '^Cap(Eff|Bnd)' /proc/self/status | cut -c1-7,16- # Debian 12's Docker knows none of the newest capabilities
cat /proc/self/oom_score_adj /proc/self/timerslack_ns; cut -d' ' -f5,6 /proc/$$/stat
grep -E '^Max (cpu|file|data|stack|proc|locked|addr|msg|nice|real)' /proc/self/limits
cd /dev; stat -c '%n %F %t:%T' null zero full random urandom tty kmsg fuse net/tun loop-control loop0
stat -c %N ptmx fd stdin stdout stderr core /etc/mtab; stat -c '%n %a' null tty shm mqueue pts/ptmx /.dockerenv
for at in /proc /sys /sys/fs/cgroup /dev /dev/pts /dev/shm /dev/mqueue; do
	awk -v at=$at '$2 == at {print at, $3, substr($4, 1, 2)}' /proc/mounts
done
for file in fuse net/tun loop-control; do (exec 3<>$file) 2>/dev/null && echo $file opens; done
for file in /etc/hosts /etc/hostname /etc/resolv.conf /sys/fs/cgroup/memory.max /sys/fs/cgroup/cpu.max \
	/sys/fs/cgroup/pids.max /sys/fs/cgroup/cgroup.subtree_control; do [ -w $file ] && echo $file is writable; done
[ -d "/sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)" ] && echo its cgroup is there
mkdir /sys/fs/cgroup/made 2>/dev/null && rmdir /sys/fs/cgroup/made && echo it makes cgroups
cat /proc/sys/net/ipv4/ip_unprivileged_port_start; echo done`

// busyboxFiles are an image with a user app, who is also in the group staff.
func busyboxFiles(t *testing.T) []testimage.File {
	program := string(get(os.ReadFile(vmtest.Busybox(t)))(t))
	files := []testimage.File{
		{Header: tar.Header{Name: "bin/busybox", Mode: 0o755}, Body: program},
		{
			Header: tar.Header{Name: "etc/passwd"},
			Body:   "root:x:0:0::/root:/bin/sh\napp:x:1000:1000::/home/app:/bin/sh\n",
		},
		{Header: tar.Header{Name: "etc/group"}, Body: "root:x:0:\napp:x:1000:\nstaff:x:50:app\n"},
	}
	for name := range strings.FieldsSeq(
		"sh awk cat cut env grep httpd id ls mkdir rmdir sleep sort stat touch wget xargs") {
		link := tar.Header{Name: "bin/" + name, Typeflag: tar.TypeSymlink, Linkname: "busybox"}
		files = append(files, testimage.File{Header: link})
	}
	return files
}

func runIn(t *testing.T, s *Sandbox, c Command) (Exit, string) {
	t.Helper()
	var output strings.Builder
	c.Stdout, c.Stderr, c.Timeout = &output, &output, 20*time.Minute
	return get(s.Exec(t.Context(), c))(t), strings.TrimSpace(output.String())
}

// withDocker creates a sandbox whose Docker has the image box.
func withDocker(t *testing.T, c Config) *Sandbox {
	c.Image, c.Docker = testimage.Docker(t), true
	s := create(t, "docker", c)
	must(t, s.WriteFile(t.Context(), "/tmp/image.tar", bytes.NewReader(testimage.Tar(t, busyboxFiles(t)...)), 0))
	expect(t, s, `docker import -c 'ENV WORD=hello' -c 'WORKDIR /srv' /tmp/image.tar box >/dev/null
		ls /var/lib/docker | grep -x -e overlay2 -e vfs`, "overlay2")
	return s
}

func compareWithDocker(t *testing.T, s *Sandbox, user, flags string) {
	ref := testimage.Build(t, "", image.Config{Env: []string{"WORD=hello"}, WorkingDir: "/srv"}, busyboxFiles(t))
	command := Shell(`docker run --rm --privileged ` + flags + ` -u ` + user + ` box sh -c "$0"`)
	command.Args = append(command.Args, probes)
	_, want := runIn(t, s, command)
	_, got := runIn(t, s, Command{Image: ref, User: user, Args: []string{"sh", "-c", probes}})
	if got != want || !strings.HasPrefix(got, "pid 1 ") || !strings.HasSuffix(got, "done") {
		t.Errorf("as %s, under Docker:\n%s\nunder kosa8:\n%s", user, want, got)
	}
}

// page waits for a server that has just been started.
const page = "curl -s --retry 20 --retry-all-errors --retry-delay 1 127.0.0.1:8080"

func TestVMDockerRunsInsideAndForks(t *testing.T) {
	s := withDocker(t, Config{Egress: "deny"})
	compareWithDocker(t, s, "root", "")
	expect(t, s, `docker run -d --name web -p 8080:80 box sh -c 'echo warm >index.html; exec httpd -f' >/dev/null
		`+page, "warm")
	const state = "docker ps -q --no-trunc; pidof httpd"
	before, child := sh(t, s, state), fork(t, s, 1)[0]
	expect(t, child, state, before)
	expect(t, child, "docker exec web sh -c 'echo changed >index.html'; "+page, "changed")
	expect(t, s, page, "warm")
	sh(t, s, `grep -qx "$(pidof httpd)" /sys/fs/cgroup/docker/*/cgroup.procs`) // so it is under the freezer
}

func TestVMLongDockerHasNetworksSecretsAndRestarts(t *testing.T) {
	server := testcert.Serve(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, r.Header.Get("Key"))
	}), "one.example.com")
	m := manager(t)
	useFakeInternet(t)
	m.outside.Roots = testcert.Roots(server)
	m.outside.Dial = func(ctx context.Context, _ string, _ netip.AddrPort) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "tcp", server.Listener.Addr().String())
	}
	get(m.SetSecret("INNER", "the value", []string{"one.example.com"}))(t)
	defer func() { must(t, m.RemoveSecret("INNER")) }()
	s := withDocker(t, Config{Secrets: []string{"INNER"}, EgressAllow: []string{"one.example.com"}})
	compareWithDocker(t, s, "app", "-e INNER")

	sh(t, s, `set -e; docker network create net; mkdir build; cd build
printf 'FROM box\nRUN echo built >/srv/index.html\n' >Dockerfile; docker build -t web .
docker run -d --name web --network net --restart always -p 8080:80 web sh -c \
	'trap "echo stopped >/srv/index.html; exit" TERM; httpd -h /srv; while :; do sleep 1 & wait; done'`)
	expect(t, s, page, "built")
	// The sandbox's own files serve as an image with curl.
	exit, output := try(
		t,
		s,
		`docker run --rm --network net -e INNER -v /usr:/usr:ro -v /lib:/lib:ro -v /lib64:/lib64:ro box \
		sh -c 'curl -s web; curl -sS -H "Key: $INNER" https://one.example.com; curl -s https://other.example.org'`,
	)
	if output != "built\nthe value" || !strings.Contains(exit.Refused, "other.example.org") {
		t.Errorf("an inner container printed %q, and ended with %+v", output, exit)
	}

	must(t, s.Stop(t.Context()))
	must(t, s.Start(t.Context()))
	expect(t, s, page, "stopped")
}

func TestVMDockerNeedsAnImageThatHasIt(t *testing.T) {
	m := manager(t)
	_, err := m.Create(t.Context(), "plain", testConfig(Config{Docker: true}))
	if wantCode(t, err, fault.Invalid); !strings.Contains(err.Error(), "docker.io") || len(m.List()) > 0 {
		t.Errorf("got %v, and %v is left", err, m.List())
	}
}

func TestVMLongComposeStackForks(t *testing.T) {
	m := manager(t)
	t.Cleanup(func() { removeAll(m) })
	dir := t.TempDir()
	must(t, os.CopyFS(dir, get(fs.Sub(teststack.Files, teststack.Dir))(t)))
	s := get(m.Create(t.Context(), "shop", Config{
		Image: testimage.Docker(t), Docker: true, Egress: "deny", Copy: []Copy{{Dir: dir}},
	}))(t)
	compose := get(os.Open(filepath.Join(filepath.Dir(strings.TrimPrefix(testimage.Docker(t), "oci:")),
		"../tools/docker-compose")))(t)
	defer compose.Close()
	must(t, s.WriteFile(t.Context(), teststack.ComposePath, compose, 0o755))
	if exit, output := runIn(t, s, Shell("sh up.sh")); exit.Code != 0 {
		t.Fatalf("%+v\n%s", exit, output)
	}
	// A server that had been started again would have another time.
	const psql = `docker exec shop-db-1 psql -h db -U postgres -qAtc `
	const identity = `docker ps -q --no-trunc; ` + psql + `'SELECT pg_postmaster_start_time()'; `
	before := sh(t, s, identity)
	if strings.Count(before, "\n") != 2 {
		t.Fatalf("the stack is %q", before)
	}
	expect(t, s, teststack.Query, teststack.Seeded)

	migrations := [][2]string{
		{"ALTER TABLE items RENAME name TO title", "id,title,stock 10000 50005000"},
		{"ALTER TABLE items DROP name; DELETE FROM items WHERE id > 100", "id,stock 100 5050"},
		{"ALTER TABLE items RENAME name TO label; UPDATE items SET stock = 1", "id,label,stock 10000 10000"},
	}
	var candidates []Candidate
	for _, migration := range migrations {
		candidates = append(candidates, Candidate{
			Command: psql + `'` + migration[0] + `' && ` + identity + teststack.Query,
		})
	}
	result := get(s.Explore(t.Context(), candidates, ExploreOptions{Timeout: 10 * time.Minute}))(t)
	if len(result.Branches) != len(migrations) {
		t.Fatalf("got %+v", result)
	}
	for _, branch := range result.Branches {
		if want := before + "\n" + migrations[branch.Index-1][1]; !branch.OK || branch.StdoutTail != want {
			t.Errorf("a branch ended with %+v, want the output %q", branch, want)
		}
	}
	expect(t, s, identity+teststack.Query, before+"\n"+teststack.Seeded)
}
