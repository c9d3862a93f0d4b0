//go:build vm && linux

package sandbox

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/kosa8-vmm/kosa8/internal/base/atomicfile"
	"github.com/kosa8-vmm/kosa8/internal/dev/vmtest"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/registry"
)

// promises are what a Manager has confirmed to its caller, and so must outlast its process. They lie in the home.
type promises struct {
	Synced      map[string]string // by sandbox, a line of its file "ledger"
	Checkpoints map[string]string // by id, the line that web's ledger ended with; all are durable
	Doomed      bool              // the process has begun the call in which it is to be killed
}

const promisesFile = "promises.json"

func readPromises(t *testing.T, home string) promises {
	t.Helper()
	p := promises{Synced: map[string]string{}, Checkpoints: map[string]string{}}
	if data, err := os.ReadFile(filepath.Join(home, promisesFile)); !errors.Is(err, fs.ErrNotExist) {
		must(t, errors.Join(err, json.Unmarshal(data, &p)))
	}
	return p
}

// A victim is one life of the process that manages a home.
type victim struct {
	promises
	t    *testing.T
	home string
	m    *Manager
}

func (v *victim) promise() {
	must(v.t, atomicfile.WriteNoSync(filepath.Join(v.home, promisesFile), get(json.Marshal(v.promises))(v.t)))
}

func (v *victim) open() {
	v.m = get(Open(Options{Home: v.home, Bundle: vmtest.Bundle(v.t).Dir}))(v.t)
}

func (v *victim) get(name string) *Sandbox { return get(v.m.Get(name))(v.t) }

// sync checks that a sandbox has what it had synced, and syncs one more line.
func (v *victim) sync(s *Sandbox) {
	line := "synced-" + registry.NewID()
	ledger := sh(v.t, s, fmt.Sprintf("echo %s >>ledger; sync ledger; exec cat ledger", line))
	if !strings.Contains(ledger, v.Synced[s.Name()]) {
		v.t.Fatalf("%s had synced %s, and now has %q", s.Name(), v.Synced[s.Name()], ledger)
	}
	v.Synced[s.Name()] = line
	v.promise()
}

func (v *victim) start(name string) *Sandbox {
	s := v.get(name)
	must(v.t, s.Start(v.t.Context()))
	v.sync(s)
	return s
}

// rewind goes to the first checkpoint, whose memory holds the number 7.
func (v *victim) rewind() *Sandbox {
	s := v.get("web")
	id := get(s.Checkpoints())(v.t)[0].ID
	v.Synced["web"] = v.Checkpoints[id]
	v.promise()
	get(s.Rewind(v.t.Context(), id))(v.t)
	expect(v.t, s, addToCounter(0)+"exec tail -1 ledger", "7\n"+v.Checkpoints[id])
	return s
}

func (v *victim) doom() {
	v.Doomed = true
	v.promise()
}

// Each life begins by checking what the one before left, and is killed at a given change to its files in its last call.
var lives = []struct {
	killedIn string
	changes  int
	live     func(v *victim)
}{
	{"fork", 7, func(v *victim) {
		t, ctx := v.t, v.t.Context()
		s := get(v.m.Create(ctx, "web", testConfig(Config{})))(t)
		startCounter(t, s)
		expect(t, s, addToCounter(7), "7")
		v.sync(s)
		v.Checkpoints[get(s.Checkpoint(ctx, CheckpointOptions{Wait: true}))(t).ID] = v.Synced["web"]
		v.sync(s)
		child := get(s.Fork(ctx, ForkOptions{Prefix: "child"}))(t).Sandboxes[0]
		v.Synced[child.Name] = v.Synced["web"] // it never syncs by itself
		v.sync(s)
		v.doom()
		fork(t, s, 3)
	}},
	{"checkpoint", 7, func(v *victim) {
		child := v.start("child1")
		delete(v.Synced, "child1")
		v.promise()
		must(v.t, child.Remove(v.t.Context()))
		s := v.rewind()
		v.sync(s)
		v.doom()
		get(s.Checkpoint(v.t.Context(), CheckpointOptions{Wait: true}))(v.t)
	}},
	{"rewind", 3, func(v *victim) {
		v.start("web")
		v.doom()
		v.rewind()
	}},
	{"close", 6, func(v *victim) {
		t, s := v.t, v.start("web")
		v.sync(get(s.Fork(t.Context(), ForkOptions{Prefix: "twin", Count: 2}))(t).Sandboxes[0].Sandbox)
		must(t, v.m.Close())
		v.open()
		v.sync(v.get("twin1"))
		usage := get(v.get("twin2").Inspect(t.Context()))(t).Usage
		if one, all := usage.Shared+usage.Private, helperMemory(t); all > one*3/2 {
			t.Fatalf("three resumed forks take %d bytes, and one alone would take %d", all, one)
		}
		v.doom()
		must(t, v.m.Close())
	}},
}

// A stopped process has the files that a killed one would leave. So besides the real kills, the test stops each life
// whenever a file of its stores appears or goes, and opens a copy of the home.
func TestVMLongKillLosesNothingPromised(t *testing.T) {
	const homeVariable, lifeVariable = "KOSA8_TEST_VICTIM_HOME", "KOSA8_TEST_VICTIM_LIFE"
	if home := os.Getenv(homeVariable); home != "" {
		v := &victim{promises: readPromises(t, home), t: t, home: home}
		v.open()
		wantPromisesListed(t, v.m, v.promises)
		lives[get(strconv.Atoi(os.Getenv(lifeVariable)))(t)].live(v)
		must(t, syscall.Kill(os.Getpid(), syscall.SIGKILL)) // the call ended with fewer changes
		select {}
	}

	v := &victim{t: t, home: t.TempDir()}
	copyTree(t, storeWithTemplate(t), filepath.Join(v.home, chunksDir))
	v.open()
	must(t, v.m.Close())
	for i, life := range lives {
		start := time.Now()
		points := stalk(t, v.home, life.changes, homeVariable+"="+v.home, fmt.Sprint(lifeVariable, "=", i))
		t.Logf("killed in %s, after checking %d earlier points, in %v", life.killedIn, points, time.Since(start))
		v.promises = readPromises(t, v.home)
		v.Doomed = false
		v.promise()
	}

	v.open()
	defer v.m.Close()
	defer removeAll(v.m)
	wantPromisesListed(t, v.m, v.promises)
	v.start("twin1")
	for _, c := range get(v.get("web").Checkpoints())(t) {
		get(v.get("web").Rewind(t.Context(), c.ID))(t)
		expect(t, v.get("web"), addToCounter(0), "7")
	}
	removeAll(v.m)
	get(v.m.Prune(t.Context(), PruneOptions{}))(t)
	wantNothing(t, v.m)
	if files := get(os.ReadDir(v.m.path(disksDir)))(t); len(files) != 1 {
		t.Errorf("besides its lock, the disk store has %v", files)
	}
}

func wantPromisesListed(t *testing.T, m *Manager, p promises) {
	t.Helper()
	for name := range p.Synced {
		get(m.Get(name))(t)
	}
	forks := map[bool]int{}
	for _, info := range m.List() {
		if info.Name != "web" && info.Name != "child1" {
			forks[strings.HasPrefix(info.Name, "twin")]++
		}
	}
	if forks[true]%2 != 0 || forks[false]%3 != 0 {
		t.Fatalf("part of a fork is left: %+v", m.List())
	}
	for id := range p.Checkpoints {
		list := get(get(m.Get("web"))(t).Checkpoints())(t)
		if !slices.ContainsFunc(list, func(c Checkpoint) bool { return c.ID == id && c.Durable }) {
			t.Fatalf("checkpoint %s was durable, and now there are %+v", id, list)
		}
	}
}

// stalk runs one life and kills it. It returns at how many points before that it checked a copy of the home.
func stalk(t *testing.T, home string, lastChange int, env ...string) (points int) {
	t.Helper()
	changes := get(unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK))(t)
	defer unix.Close(changes)
	for _, dir := range []string{recordsDir, disksDir, chunksDir} {
		get(unix.InotifyAddWatch(changes, filepath.Join(home, dir), unix.IN_CREATE|unix.IN_MOVED_TO|unix.IN_DELETE))(t)
	}
	var output bytes.Buffer
	process := again(t, env...)
	process.Stdout, process.Stderr, process.SysProcAttr.Setsid = &output, &output, true
	must(t, process.Start())
	pid := process.Process.Pid
	session := func(p hostProcess) bool { return p.session == pid && !p.zombie }
	helpers := 0
	for seen := 0; stopAtChange(t, changes, pid); points++ {
		if readPromises(t, home).Doomed {
			if seen++; seen == 1 {
				helpers = len(hostProcesses(t, session)) - 1
			}
			if seen == lastChange {
				break
			}
		}
		checkRemains(t, home)
		must(t, process.Process.Signal(syscall.SIGCONT))
	}
	must(t, process.Process.Kill())
	err := process.Wait()
	if !readPromises(t, home).Doomed || process.ProcessState.Exited() || helpers < 1 {
		t.Fatalf(
			"the process ended with %v and %d helpers:\n%s",
			err,
			helpers,
			strings.ReplaceAll(output.String(), "\n", "\n| "),
		)
	}
	eventually(t, "no helper stays", func() bool { return len(hostProcesses(t, session)) == 0 })
	return points
}

// stopAtChange waits for a change, and then until every thread of the process has stopped. It returns false if the
// process has ended, and leaves it to be reaped.
func stopAtChange(t *testing.T, changes, pid int) bool {
	t.Helper()
	const stopped = 5 // CLD_STOPPED
	ended := get(unix.PidfdOpen(pid, 0))(t)
	defer unix.Close(ended)
	var info unix.Siginfo
	fds := []unix.PollFd{{Fd: int32(changes), Events: unix.POLLIN}, {Fd: int32(ended), Events: unix.POLLIN}}
	uninterrupted(t, func() error { return errorOf(unix.Poll(fds, int(waitTimeout.Milliseconds()))) })
	if fds[0].Revents|fds[1].Revents == 0 {
		must(t, unix.Kill(pid, unix.SIGQUIT)) // it is stuck, and this has it say where
		uninterrupted(t, func() error { return unix.Waitid(unix.P_PID, pid, &info, unix.WEXITED|unix.WNOWAIT, nil) })
		return false
	}
	must(t, unix.Kill(pid, unix.SIGSTOP))
	uninterrupted(t,
		func() error { return unix.Waitid(unix.P_PID, pid, &info, unix.WSTOPPED|unix.WEXITED|unix.WNOWAIT, nil) })
	for events := make([]byte, 4096); errorOf(unix.Read(changes, events)) == nil; {
	}
	return info.Code == stopped
}

func uninterrupted(t *testing.T, call func() error) {
	t.Helper()
	err := call()
	for errors.Is(err, unix.EINTR) {
		err = call()
	}
	must(t, err)
}

// checkRemains opens a copy of a home, and looks for what was promised without running a machine.
func checkRemains(t *testing.T, home string) {
	t.Helper()
	remains := get(os.MkdirTemp("", "kosa8-remains-"))(t)
	defer os.RemoveAll(remains)
	for _, dir := range []string{recordsDir, disksDir, chunksDir} {
		copyTree(t, filepath.Join(home, dir), filepath.Join(remains, dir))
	}
	m, p := get(Open(Options{Home: remains}))(t), readPromises(t, home)
	defer m.Close()
	wantPromisesListed(t, m, p)
	for _, s := range m.all() {
		<-s.ready // with no image here, a saved one gives up at once
		r := s.record()
		if len(r.Slots) == 0 {
			t.Fatalf("a record is damaged: %+v", r)
		}
		wantOnDisk(t, m, r.Disk, p.Synced[r.Name])
		if r.Saved != "" {
			must(t, get(m.chunks.Get(savedKey(r.Disk)))(t).Close())
		}
		for _, c := range get(s.Checkpoints())(t) {
			key := s.checkpointKey(c.ID)
			must(t, get(m.chunks.Get(key))(t).Close())
			wantOnDisk(t, m, key.Name, p.Checkpoints[c.ID])
		}
	}
}

func wantOnDisk(t *testing.T, m *Manager, name, text string) {
	t.Helper()
	disk := get(m.forkDisk(name))(t)
	defer disk.Close()
	for _, extent := range get(disk.Extents())(t) {
		data := make([]byte, extent.Length)
		if get(disk.ReadAt(data, extent.Offset))(t); bytes.Contains(data, []byte(text)) {
			return
		}
	}
	t.Fatalf("the disk %s lacks %q", name, text)
}
