//go:build vm && linux

package main

import (
	"bufio"
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/kosa8-vmm/kosa8/internal/dev/lab"
	"github.com/kosa8-vmm/kosa8/internal/dev/vmtest"
)

// These tests start labs, so they run outside one, and are not named TestVM.

// TestMain lets copies of the test binary play kosa8-lab, the lab's init, and kosa8.
func TestMain(m *testing.M) {
	switch name := filepath.Base(os.Args[0]); {
	case lab.IsInit(), name == "kosa8-lab":
		main()
	case name == "kosa8":
		must(standInDaemon())
	case os.Getenv("KOSA8_LAB") != "":
		must(createVM())
	default:
		os.Exit(m.Run())
	}
}

func must(err error) {
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func createVM() error {
	const kvmCreateVM = 0xae01
	fd, err := unix.Open("/dev/kvm", unix.O_RDWR, 0)
	if err == nil {
		_, err = unix.IoctlRetInt(fd, kvmCreateVM)
	}
	fmt.Println("VM on", runtime.GOARCH, err)
	return err
}

// standInDaemon counts its clean stops in its home, and serves on its socket and at the address that it is given.
func standInDaemon() error {
	home := os.Getenv("KOSA8_HOME")
	if err := os.MkdirAll(home, 0o700); err != nil {
		return err
	}
	stops, _ := os.ReadFile(home + "/stops")
	http.HandleFunc("/stops", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, len(stops)) })
	http.HandleFunc("/fetch", func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, get(http.DefaultClient, r.FormValue("url")))
	})
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	for _, address := range [][2]string{{"tcp", os.Args[3]}, {"unix", home + "/daemon.sock"}} {
		l, err := net.Listen(address[0], address[1])
		if err != nil {
			return err
		}
		defer l.Close()
		go func() { _ = (&http.Server{ConnState: refuseOtherUsers}).Serve(l) }()
	}
	<-ctx.Done()
	return os.WriteFile(home+"/stops", append(stops, '.'), 0o600)
}

// refuseOtherUsers does as the daemon does.
func refuseOtherUsers(conn net.Conn, state http.ConnState) {
	if local, ok := conn.(*net.UnixConn); ok && state == http.StateNew {
		raw, err := local.SyscallConn()
		must(err)
		must(raw.Control(func(fd uintptr) {
			if peer, err := unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED); err != nil ||
				int(peer.Uid) != os.Getuid() {
				must(unix.Shutdown(int(fd), unix.SHUT_RDWR))
			}
		}))
	}
}

func get(client *http.Client, url string) string {
	response, err := client.Get(url)
	if err != nil {
		return err.Error()
	}
	defer response.Body.Close()
	body, _ := io.ReadAll(response.Body)
	return string(body)
}

// install returns a folder that anyone can read, with the test binary as kosa8-lab and kosa8.
func install(t *testing.T) string {
	dir, err := os.MkdirTemp("", "lab")
	check(t, err)
	t.Cleanup(func() { os.RemoveAll(dir) })
	check(t, os.Chmod(dir, 0o755))
	self, err := os.ReadFile("/proc/self/exe")
	check(t, err)
	check(t, os.WriteFile(dir+"/kosa8-lab", self, 0o755))
	check(t, os.Link(dir+"/kosa8-lab", dir+"/kosa8"))
	return dir
}

func labCommand(t *testing.T, dir string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(t.Context(), dir+"/kosa8-lab", args...)
	cmd.Dir = dir
	cmd.Env = append(os.Environ(), "KOSA8_HOME="+dir+"/home", "KOSA8_BUNDLE="+vmtest.Bundle(t).Dir)
	return cmd
}

func finish(t *testing.T, cmd *exec.Cmd) (stdout, stderr string, status int) {
	t.Helper()
	var out, errs strings.Builder
	cmd.Stdout, cmd.Stderr = &out, &errs
	if err := cmd.Run(); cmd.ProcessState == nil {
		t.Fatal(err)
	}
	return out.String(), errs.String(), cmd.ProcessState.ExitCode()
}

// dropRoot makes cmd run as nobody, with copies of the cache and the bundle, if this test runs as root.
func dropRoot(t *testing.T, cmd *exec.Cmd) (uid int) {
	if os.Getuid() != 0 {
		return os.Getuid()
	}
	const nobody = 65534
	check(t, lab.Prepare(t.Context(), lab.Options{}))
	cache, err := os.UserCacheDir()
	check(t, err)
	kernel := "kosa8/packages-v1/" + runtime.GOARCH + "/host-kernel"
	script := `mkdir -p "$(dirname "$2")" && cp -r "$1" "$2" && cp -r "$3" bundle && chown -R 65534:65534 .`
	setUp := exec.Command("sh", "-c", script, "sh", filepath.Join(cache, kernel), filepath.Join("cache", kernel),
		vmtest.Bundle(t).Dir)
	setUp.Dir = cmd.Dir
	check(t, setUp.Run())
	cmd.Env = append(cmd.Env, "XDG_CACHE_HOME="+cmd.Dir+"/cache", "KOSA8_BUNDLE="+cmd.Dir+"/bundle")
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: nobody, Gid: nobody}}
	return nobody
}

func TestLabRunsACommandAsAnOrdinaryUser(t *testing.T) {
	dir := install(t)
	check(t, os.Mkdir(dir+"/shared, too", 0o755))
	check(t, os.Link(dir+"/kosa8", dir+"/probe"))
	const script = `set -e
		exec 3>&1 >/dev/stderr
		pwd; id -u; echo "$WORD $1"; ./probe
		ls /sys/class/net; cat /sys/class/net/lo/flags
		stat -f -c %T "$TMPDIR" /dev/shm /dev/pts /sys/fs/cgroup
		cat /sys/kernel/mm/transparent_hugepage/enabled
		echo kept >"shared, too/file"; echo lost >file
		sleep 1000 &
		cat >&3
		exit 42`
	cmd := labCommand(t, dir, "run", "--memory", "1G", "--share", "shared, too", "--", "sh", "-c", script, "sh",
		"--cpus\xff")
	cmd.Env = append(cmd.Env, "WORD=two words")
	uid := dropRoot(t, cmd)
	input := make([]byte, 3<<20)
	rand.Read(input)
	cmd.Stdin = bytes.NewReader(input)

	stdout, stderr, status := finish(t, cmd)
	want := fmt.Sprintf(
		"%s\n%d\ntwo words --cpus\xff\nVM on %s <nil>\nlo\n0x9\ntmpfs\ntmpfs\ndevpts\ncgroup2fs\n[always] "+
			"madvise never\n",
		dir,
		uid,
		runtime.GOARCH,
	)
	if status != 42 || stderr != want || stdout != string(input) {
		t.Errorf(
			"status %d, %d of %d bytes echoed, stderr:\n%s\nwant:\n%s",
			status,
			len(stdout),
			len(input),
			stderr,
			want,
		)
	}
	if kept, err := os.ReadFile(dir + "/shared, too/file"); string(kept) != "kept\n" {
		t.Errorf("the shared file holds %q (%v)", kept, err)
	}
	if _, err := os.Stat(dir + "/file"); err == nil {
		t.Error("a write outside the shared folder reached this machine")
	}
}

func TestLabReportsItsOwnPanic(t *testing.T) {
	// With no init, the kernel looks for a root device and panics.
	_, stderr, status := finish(t,
		labCommand(t, install(t), "run", "--memory", "1G", "--kernel-args", "rdinit=/none", "true"))
	if status != labFailed || !strings.Contains(stderr, "the lab's own kernel panicked") ||
		!strings.Contains(stderr, "Unable to mount root") {
		t.Errorf("status %d, stderr:\n%s", status, stderr)
	}
}

// The kernel once freed the initramfs's pages twice, which showed only when the last free memory was handed out.
func TestLabSurvivesFullMemory(t *testing.T) {
	dir := install(t)
	check(t, errors.Join(os.WriteFile(dir+"/big", nil, 0o644), os.Truncate(dir+"/big", 900<<20)))
	_, stderr, status := finish(t,
		labCommand(t, dir, "run", "--memory", "512M", "dd", "if=big", "of=/dev/null", "bs=1M"))
	if status != 0 || !strings.Contains(stderr, "900+0 records out") {
		t.Errorf("status %d, stderr:\n%s", status, stderr)
	}
}

func TestLabPassesSignalsAndDiesWithItsParent(t *testing.T) {
	cmd := labCommand(t, install(t), "run", "--memory", "1G", "sh", "-c",
		`trap 'echo terminated' TERM; echo started; while :; do sleep 0.1; done`)
	stdout, err := cmd.StdoutPipe()
	check(t, err)
	check(t, cmd.Start())
	lines := bufio.NewScanner(stdout)
	expect := func(want string) {
		if !lines.Scan() || lines.Text() != want {
			t.Fatalf("got %q, want %q", lines.Text(), want)
		}
	}
	expect("started")
	check(t, cmd.Process.Signal(syscall.SIGTERM))
	expect("terminated")

	qemu, err := unix.PidfdOpen(childOf(t, cmd.Process.Pid), 0)
	check(t, err)
	defer unix.Close(qemu)
	check(t, cmd.Process.Kill())
	_ = cmd.Wait()
	for {
		n, err := unix.Poll([]unix.PollFd{{Fd: int32(qemu), Events: unix.POLLIN}}, int(time.Minute.Milliseconds()))
		if n == 1 {
			return
		} else if !errors.Is(err, unix.EINTR) {
			t.Fatalf("QEMU outlived kosa8-lab (%v, killed: %v)", err, unix.PidfdSendSignal(qemu, unix.SIGKILL, nil, 0))
		}
	}
}

func childOf(t *testing.T, parent int) int {
	files, _ := filepath.Glob("/proc/[0-9]*/status")
	for _, file := range files {
		if status, _ := os.ReadFile(file); bytes.Contains(status, fmt.Appendf(nil, "\nPPid:\t%d\n", parent)) {
			pid, _ := strconv.Atoi(filepath.Base(filepath.Dir(file)))
			return pid
		}
	}
	t.Fatal("no child")
	return 0
}

func TestLabUpServesAnOrdinaryUserAndKeepsState(t *testing.T) {
	dir := install(t)
	outside := httptest.NewServer(
		http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "outside") }),
	)
	defer outside.Close()
	_, outsidePort, _ := net.SplitHostPort(outside.Listener.Addr().String())
	free, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	_, published, _ := net.SplitHostPort(free.Addr().String())
	free.Close()
	socket := dir + "/home/daemon.sock"
	client := &http.Client{
		Transport: &http.Transport{
			DisableKeepAlives: true,
			DialContext: func(context.Context, string, string) (net.Conn, error) {
				return net.Dial("unix", socket)
			},
		},
	}
	cleanUp := labCommand(t, dir, "down", "--force")
	dropRoot(t, cleanUp)
	defer func() { _ = cleanUp.Run() }()
	expect := func(want string, args ...string) {
		t.Helper()
		cmd := labCommand(t, dir, args...)
		cmd.Env, cmd.SysProcAttr = cleanUp.Env, cleanUp.SysProcAttr
		if stdout, stderr, status := finish(t, cmd); status != 0 || !strings.Contains(stdout, want) {
			t.Fatalf("%q: status %d\n%s%s", args, status, stdout, stderr)
		}
	}

	// The second round reaches the same server through QEMU's own address for this machine's loopback.
	for round, way := range [][2]string{{"--host-port=" + outsidePort, "127.0.0.1"}, {"--network", "10.0.2.2"}} {
		expect("is up", "up", "--memory", "1G", "--publish", published, way[0], "--", "127.0.0.1:"+published)
		expect("already up", "up")
		if info, err := os.Stat(socket); err != nil || info.Mode().Perm() != 0o600 {
			t.Errorf("socket: %v, %v", info, err)
		}
		for _, got := range [][2]string{
			{get(client, "http://lab/stops"), strconv.Itoa(round)},
			{get(http.DefaultClient, "http://127.0.0.1:"+published+"/stops"), strconv.Itoa(round)},
			{get(client, "http://lab/fetch?url=http://"+way[1]+":"+outsidePort), "outside"},
		} {
			if got[0] != got[1] {
				t.Errorf("round %d: got %q, want %q", round, got[0], got[1])
			}
		}
		expect("is down", "down")
		if _, err := os.Stat(socket); err == nil {
			t.Error("the socket outlived the lab")
		}
	}
	expect("No lab", "down")
}

func TestArm64Lab(t *testing.T) {
	dir := install(t)
	build := exec.Command("go", "test", "-c", "-tags", "vm", "-o", dir+"/kosa8-lab-arm64")
	build.Env = append(os.Environ(), "GOARCH=arm64", "CGO_ENABLED=0")
	if out, err := build.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	stdout, stderr, status := finish(
		t,
		labCommand(t, dir, "run", "--arch", "arm64", "--memory", "1G", "/bin/sh", "-c",
			"uname -m; ./kosa8-lab-arm64; no-such-program"),
	)
	if status != 127 || stdout != "aarch64\nVM on arm64 <nil>\n" {
		t.Errorf("status %d\n%s%s", status, stdout, stderr)
	}
}
