//go:build vm

package guest_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/guest"
	"github.com/kosa8-vmm/kosa8/internal/guest/agentproto"
)

func named(name string) guest.Wake {
	return guest.Wake{Identity: guest.Identity{Name: name, Generation: 1}}
}

func TestVMWakeMakesCopiesDistinct(t *testing.T) {
	parent := newBox(t)
	// The loop is already running at the fork, and takes a sample as soon as it sees a new name.
	parent.sh(`(while read name </run/kosa8/identity && [ $name = name=test ]; do :; done
		read random </proc/sys/kernel/random/uuid; echo $random >sample) &`)
	checkpoint := parent.checkpoint()
	defer checkpoint.Close()
	parent.sh("kill -9 -1")
	time.Sleep(2 * time.Second) // makes the checkpoint's clock wrong

	samples := map[string]bool{}
	for _, name := range []string{"a", "b"} {
		before := time.Now().Unix()
		b := forkOf(t, checkpoint, named(name))
		guestTime, _ := strconv.ParseInt(b.sh("date +%s"), 10, 64)
		if after := time.Now().Unix(); guestTime < before || guestTime > after {
			t.Errorf("the copy's clock says %d between %d and %d", guestTime, before, after)
		}
		b.must(b.Awake(b.ctx))
		b.expect("cat /run/kosa8/identity; hostname", "name="+name+"\ngeneration=1\ntemplate")
		b.until("[ -s sample ]")
		samples[b.sh("cat sample")] = true
	}
	if len(samples) != 2 {
		t.Errorf("both copies drew %v", samples)
	}

	parent.sh("date -s 2001-01-01")
	parent.must(parent.SetClock(parent.ctx))
	parent.sh(fmt.Sprintf("[ $(date +%%s) -ge %d ]", time.Now().Unix()-1))
}

func TestVMHoldStopsWorkloadsUntilTheWake(t *testing.T) {
	parent := newBox(t)
	parent.sh("(while :; do echo >>count; usleep 10000; done) & until [ -s count ]; do :; done")
	count := func(b *box) int64 {
		info, err := b.Stat(b.ctx, "", "count")
		b.must(err)
		return info.Size
	}
	parent.must(parent.Hold(parent.ctx))
	_, waiting := parent.start(parent.ctx, guest.Command{Args: shell("echo ran >>once")})
	held := count(parent)
	children, err := parent.machine.Fork(1)
	parent.must(err)
	child := attach(t, children[0])

	time.Sleep(500 * time.Millisecond) // time in which nothing must happen
	// A write that was already in the kernel may still land.
	if inParent, inChild := count(parent), count(child); inParent > held+1 || inChild > held+1 || len(waiting) > 0 {
		t.Errorf("a held loop went from %d to %d and %d, and %d commands ran", held, inParent, inChild, len(waiting))
	}
	parent.must(errors.Join(parent.Release(), child.Wake(child.ctx, named("child")), (<-waiting).err))
	for _, b := range []*box{parent, child} {
		b.until(fmt.Sprintf("[ $(wc -c <count) -gt %d ]", held+2))
	}
	parent.expect("cat once", "ran")
	child.sh("[ ! -e once ]")
}

func TestVMCommandsRunOnInACopy(t *testing.T) {
	parent := newBox(t)
	// Neither stream is read before the fork, so the agent is waiting to send both.
	const script = "echo $$ >%[1]s.pid; head -c 1500000 /dev/zero; until [ -e go ]; do sleep 0.05; done; " +
		"echo $$ >%[1]s.done"
	var piped, typed bytes.Buffer
	plain, err := parent.Start(parent.ctx, guest.Command{Args: shell(fmt.Sprintf(script, "plain")), Stdout: &piped})
	parent.must(err)
	terminal, err := parent.Start(parent.ctx,
		guest.Command{Args: shell(fmt.Sprintf(script, "tty")), Stdout: &typed, Terminal: &guest.WindowSize{}})
	parent.must(err)
	source, upload := io.Pipe()
	written := make(chan error, 1)
	go func() { written <- parent.WriteFile(parent.ctx, "", "upload", 0, source) }()
	_, err = io.WriteString(upload, "half")
	parent.must(err)
	parent.until("[ -s plain.pid -a -s tty.pid -a -s .kosa8-* ] && grep -q pipe_write /proc/*/wchan")

	child := parent.fork(named("child"))
	child.sh("touch go")
	child.until("cmp plain.pid plain.done && cmp tty.pid tty.done && ! ls .kosa8-*")
	child.sh("[ ! -e upload ]")

	parent.sh("touch go")
	for _, p := range []*guest.Process{plain, terminal} {
		if result, err := p.Wait(); err != nil || result.ExitCode != 0 {
			t.Errorf("in the parent: %+v, %v", result, err)
		}
	}
	if piped.Len() != 1500000 || typed.Len() != 1500000 {
		t.Errorf("the parent's streams had %d and %d bytes", piped.Len(), typed.Len())
	}
	parent.must(errors.Join(upload.Close(), <-written))
	parent.expect("cat upload", "half")
}

func TestVMForkDuringAnyRequest(t *testing.T) {
	parent := newBox(t)
	stop, cancel := context.WithCancel(parent.ctx)
	var busy sync.WaitGroup
	defer busy.Wait()
	defer cancel()
	content := strings.Repeat("x", 100_000)
	parent.must(parent.WriteFile(parent.ctx, "", "file", 0, strings.NewReader(content)))
	for _, request := range []func() error{
		func() error { _, err := parent.Exec(parent.ctx, guest.Command{Args: []string{"true"}}); return err },
		func() error { return parent.WriteFile(parent.ctx, "", "file", 0, strings.NewReader(content)) },
		func() error {
			return errors.Join(
				parent.StartContainer(parent.ctx, guest.Container{ID: "brief", Args: []string{"sleep", "1000"}}),
				parent.RemoveContainer(parent.ctx, "brief"))
		},
	} {
		busy.Go(func() {
			for stop.Err() == nil {
				if err := request(); err != nil {
					t.Error("in the parent:", err)
					return
				}
			}
		})
	}
	for _, held := range []bool{true, false, true} {
		var child *box
		if held {
			child = parent.fork(named("child"))
		} else { // as when a hold is not answered in time
			machines, err := parent.machine.Fork(1)
			parent.must(err)
			child = attach(t, machines[0])
			child.must(child.Wake(child.ctx, named("child")))
		}
		child.expect("head -1 /run/kosa8/identity; wc -c <file", "name=child\n100000")
		if err := child.RemoveContainer(child.ctx, "brief"); err != nil {
			child.refused(err, fault.NotFound)
		}
		child.must(child.machine.Close())
	}
}

func TestVMStopAndStart(t *testing.T) {
	b := newBox(t)
	b.must(b.StartContainer(b.ctx, guest.Container{ID: "done", Args: shell("echo once; exit 3")}))
	b.must(b.StartContainer(b.ctx, guest.Container{
		ID:   "server",
		Slot: lastSlot,
		Args: shell(
			"trap 'echo bye; exit' TERM; echo up; echo >>/starts; echo >>starts; while :; do sleep 1 & wait; done",
		),
	}))
	b.logs("done", true)
	b.until("[ -s starts ]")
	b.sh("echo kept >/in-root; trap '' TERM; sleep 1000 &")
	b.must(b.Shutdown(b.ctx, time.Second))
	b.refused(b.Sync(b.ctx), fault.WrongState)

	b = b.restart()
	b.expect(
		"cat /in-root; echo $FROM_IMAGE; hostname; dmesg | grep -c 'recovery complete' || true",
		"kept\nyes\nrestarted\n0",
	)
	b.until("[ $(wc -l <starts) = 2 ]")
	list, err := b.Containers(b.ctx)
	if err != nil || len(list) != 3 || list[0].ID != "main" || list[1].Running || list[1].ExitCode != 3 ||
		!list[2].Running {
		t.Errorf("after a restart: %+v, %v", list, err)
	}
	starts := b.shIn("server", "wc -l </starts")
	b.must(b.KillContainer(b.ctx, "server", syscall.SIGKILL))
	once, _ := b.logs("done", false)
	if server, _ := b.logs("server", false); once != "once\n" || server != "up\nbye\nup\n" || starts != "2" {
		t.Errorf("the logs are %q and %q, and the server's root saw %s starts", once, server, starts)
	}

	b.sh("echo synced >/in-root")
	b.must(b.Sync(b.ctx))
	b.restart().expect("cat /in-root", "synced")
}

func TestVMResetsCrossTheTunnel(t *testing.T) {
	b := newBox(t)
	b.sh("nc -l -p 7 -e sh -c 'echo hello; cat 2>complaint; touch over' &")
	b.until("netstat -ltn | grep -q :7")
	conn, err := b.DialTCP(b.ctx, 7)
	b.must(err)
	_, err = io.ReadFull(conn, make([]byte, len("hello\n")))
	b.must(err)

	// The copy's end of the tunnel is reset, and the parent's goes on until it is aborted.
	child := b.fork(named("child"))
	child.until("[ -e over ]")
	_, err = io.WriteString(conn, "echo")
	b.must(err)
	_, err = io.ReadFull(conn, make([]byte, len("echo")))
	b.must(err)
	conn.(interface{ Abort() }).Abort()
	b.until("[ -e over ]")
	for _, each := range []*box{b, child} {
		each.sh("grep reset complaint")
	}
}

func TestVMUnknownRequest(t *testing.T) {
	b := newBox(t)
	socket, err := b.machine.Dial(b.ctx, agentproto.Port)
	b.must(err)
	defer socket.Close()
	conn := agentproto.NewConn(socket, socket)
	b.must(errors.Join(socket.SetDeadline(time.Now().Add(testTimeout)), conn.SendRequest(60000, 0, nil)))
	kind, payload, err := conn.Receive()
	var failure agentproto.Error
	if b.must(
		errors.Join(err, agentproto.Unmarshal(payload, &failure)),
	); kind != agentproto.Failure ||
		failure.Code != string(fault.Incompatible) {
		t.Errorf("got frame %d with %+v", kind, failure)
	}
}
