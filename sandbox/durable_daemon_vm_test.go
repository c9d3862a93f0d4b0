//go:build vm && linux

package sandbox

import (
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/dev/vmtest"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/history"
)

const forkWidth = 3

// A daemonUser works until the daemon is killed, and knows what it has been promised.
type daemonUser struct {
	*testing.T
	client *client.Client
	random *rand.Rand
	serial int

	synced      string            // a line of web's ledger
	checkpoint  client.Checkpoint // the latest that is durable, labelled with its line
	children    map[string]bool   // those that are sure to be there, or sure to be gone
	unconfirmed string            // the prefix of a fork that was under way
	done        map[string]int
}

// shell returns an error only for a daemon that has gone.
func (u *daemonUser) shell(ctx context.Context, script, want string) error {
	var output strings.Builder
	command := client.Shell(script)
	command.Stdout, command.Stderr = &output, &output
	exit, err := u.client.Sandbox("web").Exec(ctx, command)
	if err == nil && (exit.Code != 0 || !strings.Contains(output.String(), want)) {
		u.Fatalf("%q exited with %d and printed %q, want %q", script, exit.Code, &output, want)
	}
	return err
}

func (u *daemonUser) next(kind string) string {
	u.serial++
	return fmt.Sprintf("%s%d-", kind, u.serial)
}

func (u *daemonUser) sync(ctx context.Context) error {
	line := u.next("line")
	err := u.shell(ctx, "echo "+line+" >/dev/shm/line; echo "+line+" >>ledger; sync ledger; exec cat ledger", u.synced)
	if err == nil {
		u.synced = line
	}
	return err
}

func (u *daemonUser) takeCheckpoint(ctx context.Context) error {
	if err := u.sync(ctx); err != nil {
		return err
	}
	c, err := u.client.Sandbox("web").Checkpoint(ctx, client.CheckpointOptions{Label: u.synced, Wait: true})
	if err == nil {
		u.checkpoint = c
	}
	return err
}

func (u *daemonUser) rewind(ctx context.Context) error {
	line := u.checkpoint.Label
	u.synced = line
	if _, err := u.client.Sandbox("web").Rewind(ctx, u.checkpoint.ID); err != nil {
		return err
	}
	return u.shell(ctx, "read a </dev/shm/line; echo $a $(tail -1 ledger)", line+" "+line)
}

func (u *daemonUser) fork(ctx context.Context) error {
	u.unconfirmed = u.next("child")
	result, err := u.client.Sandbox("web").Fork(ctx, client.ForkOptions{Count: forkWidth, Prefix: u.unconfirmed})
	if err != nil {
		return err
	}
	u.unconfirmed = ""
	for _, child := range result.Sandboxes {
		u.children[child.Name] = true
	}
	return u.remove(ctx, result.Sandboxes[0].Name)
}

func (u *daemonUser) remove(ctx context.Context, name string) error {
	delete(u.children, name)
	err := u.client.Sandbox(name).Remove(ctx)
	if err == nil {
		u.children[name] = false
	}
	return err
}

// audit compares a new daemon's lists with the promises, and clears away the children.
func (u *daemonUser) audit(ctx context.Context) error {
	list, err := u.client.List(ctx)
	if err != nil {
		return err
	}
	found, partial := map[string]bool{}, 0
	for _, info := range list {
		if found[info.Name] = true; u.unconfirmed != "" && strings.HasPrefix(info.Name, u.unconfirmed) {
			partial++
		}
		if info.State != Stopped {
			u.Fatalf("got %+v", info)
		}
	}
	for name, want := range u.children {
		if found[name] != want {
			u.Fatalf("%s is there: %t", name, found[name])
		}
	}
	if u.unconfirmed = ""; partial%forkWidth != 0 || !found["web"] {
		u.Fatalf("the sandboxes are %v", found)
	}
	points, err := u.client.Sandbox("web").Checkpoints(ctx)
	if err == nil &&
		!slices.ContainsFunc(points, func(c Checkpoint) bool { return c.ID == u.checkpoint.ID && c.Durable }) {
		u.Fatalf("%+v was durable, and now there are these, of at most %d: %+v", u.checkpoint, history.Kept, points)
	}
	for _, info := range list {
		if info.Name != "web" && err == nil {
			err = u.remove(ctx, info.Name)
		}
	}
	return err
}

func (u *daemonUser) start(ctx context.Context) error {
	if err := u.client.Sandbox("web").Start(ctx); err != nil {
		return err
	}
	return u.sync(ctx)
}

// live runs one daemon through the steps, and kills it at a random moment in the last or just after that.
func (u *daemonUser) live(home string, took map[string]time.Duration, steps ...string) {
	daemon := exec.Command("../build/bin/kosa8-full", "daemon", "run")
	daemon.Env = append(os.Environ(), "KOSA8_HOME="+home, "KOSA8_BUNDLE="+vmtest.Bundle(u.T).Dir)
	daemon.Stderr, daemon.SysProcAttr = os.Stderr, &syscall.SysProcAttr{Setsid: true}
	must(u.T, daemon.Start())
	ctx, killed := context.WithCancel(u.Context())
	kill := func() { killed(); _ = daemon.Process.Kill() }
	defer func() {
		kill()
		_ = daemon.Wait()
		eventually(u.T, "no helper stays", func() bool {
			return len(
				hostProcesses(u.T, func(p hostProcess) bool { return p.session == daemon.Process.Pid && !p.zombie }),
			) == 0
		})
	}()
	for i, step := range steps {
		start, last := time.Now(), i == len(steps)-1
		if last && took[step] > 0 {
			time.AfterFunc(time.Duration(u.random.Int64N(int64(took[step])*5/4)), kill)
			defer func() { <-ctx.Done() }()
			u.done["kills aimed at "+step]++
		}
		// Not ctx, as only the daemon's death may end a call.
		if err := u.do(u.Context(), ctx, step); err != nil {
			if ctx.Err() == nil || client.ErrorCode(err) != string(fault.Unavailable) {
				u.Errorf("%s: %v", step, err)
			}
			u.done["calls cut short"]++
			return
		}
		took[step] = time.Since(start)
	}
}

func (u *daemonUser) do(ctx, alive context.Context, step string) error {
	switch step {
	case "open":
		eventually(u.T, "the daemon answers", func() bool {
			status, _ := u.client.Status(ctx)
			return status.Running || alive.Err() != nil
		})
		return errorOf(u.client.List(ctx))
	case "create":
		_, err := u.client.Create(ctx, "web", testConfig(Config{}))
		return err
	}
	return map[string]func(context.Context) error{
		"audit": u.audit, "start": u.start, "sync": u.sync,
		"checkpoint": u.takeCheckpoint, "rewind": u.rewind, "fork": u.fork,
	}[step](ctx)
}

func TestVMLongDaemonKillsSoak(t *testing.T) {
	home, took, kills := t.TempDir(), map[string]time.Duration{}, soakCount(2, 200)
	copyTree(t, storeWithTemplate(t), filepath.Join(home, chunksDir))
	u := &daemonUser{
		T: t, client: get(client.New(client.Options{Home: home, NoStart: true}))(t),
		random: rand.New(rand.NewPCG(16, 0)), children: map[string]bool{}, done: map[string]int{},
	}
	u.live(home, took, "open", "create", "sync", "checkpoint", "fork", "rewind")
	lives := [][]string{
		{"open", "audit", "start", "fork"}, {"open", "audit", "start", "checkpoint"}, {"open"}, {"open", "audit"},
		{"open", "audit", "start"}, {"open", "audit", "rewind"}, {"open", "audit", "start", "sync"},
	}
	for i := 0; i < kills && !t.Failed(); i++ {
		u.live(home, took, lives[i%len(lives)]...)
	}
	delete(took, "rewind")
	u.live(home, took, "open", "audit", "start", "rewind")
	t.Logf("%d kills: %v; the steps took %v", kills, u.done, took)
}
