//go:build vm && linux

package sandbox

import (
	"io"
	"strings"
	"syscall"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/tarball"

	"github.com/kosa8-vmm/kosa8/internal/dev/testimage"
)

func busyboxImage(t *testing.T, config v1.Config) string {
	dir, layer := t.TempDir(), string(testimage.Tar(t, busyboxFiles(t)...))
	open := func() (io.ReadCloser, error) { return io.NopCloser(strings.NewReader(layer)), nil }
	must(t, testimage.WriteLayout(dir, config, []tarball.Opener{open}))
	return "oci:" + dir
}

func TestVMSignalsReachAContainerAsUnderDocker(t *testing.T) {
	ref := busyboxImage(t, v1.Config{StopSignal: "SIGQUIT"})
	s := create(t, "signals", Config{Image: ref})
	start := func(c Command) string {
		c.Image, c.Detach = ref, true
		return get(s.Exec(t.Context(), c))(t).ID
	}
	// A server and its worker each note the signals that they get.
	const notes = `note() { for sig in HUP TERM USR1; do trap "echo $1 $sig >>notes" $sig; done; touch $1; }
serve() { while :; do sleep 1000 & wait; done; }
`
	id := start(Shell(notes + `(note worker; serve) & note server; trap 'echo server QUIT >>notes; exit' QUIT; serve`))
	sh(t, s, "until [ -e server -a -e worker ]; do sleep 0.05; done")
	must(t, s.Kill(t.Context(), id, int(syscall.SIGHUP)))
	// The worker takes its signals in order, so it would have noted a HUP first.
	worker := Shell(`until [ -s notes ]; do sleep 0.05; done
		kill -USR1 $(awk '$2 == "(sh)" && $4 == 1 {print $1}' /proc/[0-9]*/stat)
		until grep -q USR1 notes; do sleep 0.05; done; cat notes`)
	worker.Container = id
	if _, got := runIn(t, s, worker); got != "server HUP\nworker USR1" {
		t.Errorf("after a HUP the notes are %q", got)
	}

	// As PID 1, sleep would never hear of a signal.
	sleeper := start(Command{Args: []string{"sleep", "1000"}})
	must(t, s.Kill(t.Context(), sleeper, int(syscall.SIGTERM)))
	must(t, s.Logs(t.Context(), sleeper, true, nil, nil))
	if list := get(s.Containers(t.Context()))(t); list[2].ExitCode != 143 {
		t.Errorf("sleep ended as %+v", list[2])
	}
	terminal := Command{
		Image:    ref,
		Terminal: &TerminalSize{Rows: 5, Cols: 20},
		Args:     Shell("echo $$ >/dev/tty; exit 3").Args,
	}
	if exit, got := runIn(t, s, terminal); exit.Code != 3 || got != "1" {
		t.Errorf("on a terminal: %+v, %q", exit, got)
	}
	if exit, got := runIn(t, s, Command{Image: ref, Args: []string{"/etc/passwd"}}); exit.Code != 126 {
		t.Errorf("a file that is no program: %+v, %q", exit, got)
	}

	get(s.Exec(t.Context(), Command{
		Detach: true, Args: Shell(notes + `trap 'echo job QUIT >job; exit' QUIT; note job; serve`).Args,
	}))(t)
	sh(t, s, "until [ -e job ]; do sleep 0.05; done")
	must(t, s.Stop(t.Context()))
	must(t, s.Start(t.Context()))
	expect(t, s, "cat notes job", "server HUP\nworker USR1\nserver QUIT\njob QUIT")
}

func TestVMACommandHasItsUsersPresentGroups(t *testing.T) {
	s := create(t, "groups", Config{Image: busyboxImage(t, v1.Config{User: "app"})})
	expect(t, s, "id -Gn", "app staff")
	runIn(t, s, Command{User: "root", Args: Shell("echo audio:x:29:app >>/etc/group").Args})
	expect(t, s, "id -Gn", "app audio staff")
}

func TestVMModulesLoadWhenFirstNeeded(t *testing.T) {
	s := create(t, "modules", Config{})
	const loaded = "cut -d' ' -f1 /proc/modules | grep -xE 'tun|bridge|veth|nf_tables|loop' | sort | xargs"
	expect(t, s, loaded, "")
	expect(t, s, "exec 3<>/dev/net/tun 4<>/dev/fuse; "+loaded, "tun")
	expect(t, fork(t, s, 1)[0], "ip link add br0 type bridge && "+loaded, "bridge tun")
}
