package guest

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/guest/agentproto"
)

// These tests cover what the real agent cannot be made to do: lie, stall, and speak another version.

// fakeAgent calls serve for each request, and hangs up if that returns false.
func fakeAgent(t testing.TB, serve func(agentproto.Header, *agentproto.Conn, net.Conn) bool) *Client {
	c := NewClient(func(context.Context, uint32) (net.Conn, error) {
		ours, theirs := net.Pipe()
		go func() {
			defer theirs.Close()
			conn := agentproto.NewConn(theirs, theirs)
			for {
				kind, payload, err := conn.Receive()
				var header agentproto.Header
				if err != nil ||
					kind == agentproto.Request &&
						(agentproto.Unmarshal(payload, &header) != nil || !serve(header, conn, theirs)) {
					return
				}
			}
		}()
		return ours, nil
	})
	t.Cleanup(func() { c.Close() })
	return c
}

func answering(t *testing.T, kind agentproto.Kind, m agentproto.Message) *Client {
	return fakeAgent(t,
		func(_ agentproto.Header, conn *agentproto.Conn, _ net.Conn) bool { return conn.Send(kind, m) == nil })
}

var calls = map[string]func(context.Context, *Client) error{
	"hold": func(ctx context.Context, c *Client) error { return c.Hold(ctx) },
	"sync": func(ctx context.Context, c *Client) error { return c.Sync(ctx) },
	"write": func(ctx context.Context, c *Client) error {
		return c.WriteFile(ctx, "", "f", 0, strings.NewReader("x"))
	},
	"exec": func(ctx context.Context, c *Client) error {
		_, err := c.Exec(ctx, Command{Args: []string{"x"}, Stdin: strings.NewReader("x")})
		return err
	},
	"containers": func(ctx context.Context, c *Client) error { _, err := c.Containers(ctx); return err },
	"changes":    func(ctx context.Context, c *Client) error { _, _, err := c.Changes(ctx, "", 1); return err },
	"stat":       func(ctx context.Context, c *Client) error { _, err := c.Stat(ctx, "", "f"); return err },
	"dial":       func(ctx context.Context, c *Client) error { _, err := c.DialTCP(ctx, 1); return err },
}

func TestSilentAgent(t *testing.T) {
	for name, call := range calls {
		synctest.Test(t, func(t *testing.T) {
			c := fakeAgent(t, func(agentproto.Header, *agentproto.Conn, net.Conn) bool { return true })
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			if err := call(ctx, c); fault.CodeOf(err) != fault.Timeout {
				t.Errorf("%s with a deadline gave %v", name, err)
			}
			time.AfterFunc(time.Minute, func() { c.Close() })
			if err := call(t.Context(), c); fault.CodeOf(err) != fault.GuestFailed {
				t.Errorf("%s on a client that closes gave %v", name, err)
			}
		})
	}
}

func TestLiesAreRefused(t *testing.T) {
	changes := func(list ...agentproto.Change) agentproto.Message { return &agentproto.ChangeList{Changes: list} }
	container := func(spec agentproto.Container) agentproto.Message {
		return &agentproto.ContainerList{Containers: []agentproto.ContainerState{{Container: spec}}}
	}
	for _, lie := range []struct {
		call  string
		reply agentproto.Message
	}{
		{"exec", &agentproto.Exit{ExitCode: 256}},
		{"exec", &agentproto.Exit{Duration: -1}},
		{"stat", &agentproto.FileInfo{Size: -1}},
		{"containers", container(agentproto.Container{ID: "a\x1b[2J"})},
		{"containers", container(agentproto.Container{ID: "a", Slot: MaxImages})},
		{"changes", changes(agentproto.Change{Path: "../x", Kind: "added"})},
		{"changes", changes(agentproto.Change{Path: "x", Kind: "odd"})},
		{"changes", changes(agentproto.Change{Path: "x", Kind: "added"}, agentproto.Change{Path: "y", Kind: "added"})},
	} {
		if err := calls[lie.call](
			t.Context(),
			answering(t, agentproto.Reply, lie.reply),
		); fault.CodeOf(
			err,
		) != fault.GuestFailed {
			t.Errorf("%s answered with %+v gave %v", lie.call, lie.reply, err)
		}
	}
}

func TestAgentErrorsAreTamed(t *testing.T) {
	for sent, want := range map[fault.Code]fault.Code{
		fault.Incompatible: fault.Incompatible, fault.Canceled: fault.GuestFailed, "new": fault.GuestFailed,
	} {
		failure := agentproto.Error{Code: string(sent), Message: "\x1b[2J%s\n" + strings.Repeat("x", 1<<20)}
		err := answering(t, agentproto.Failure, &failure).Sync(t.Context())
		if text := err.Error(); fault.CodeOf(err) != want || len(text) > 4096 || strings.ContainsAny(text, "\x1b\n") {
			t.Errorf("%s became %s: %.40q", sent, fault.CodeOf(err), text)
		}
	}
}

func TestReady(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var attempts atomic.Int32
		c := fakeAgent(t, func(_ agentproto.Header, conn *agentproto.Conn, _ net.Conn) bool {
			return attempts.Add(1) > 3 &&
				conn.Send(agentproto.Reply, &agentproto.Hello{Protocol: agentproto.Version, Kernel: "6"}) == nil
		})
		if info, err := c.Ready(t.Context()); err != nil || info.Kernel != "6" {
			t.Errorf("an agent that is late gave %+v, %v", info, err)
		}
		_, err := answering(t, agentproto.Reply, &agentproto.Hello{Protocol: agentproto.Version + 1}).Ready(t.Context())
		if fault.CodeOf(err) != fault.Incompatible {
			t.Errorf("a newer protocol gave %v", err)
		}
	})
}

func TestHoldsNestAndLateAnswersKeepTheirPlace(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var ops []agentproto.Op
		answers := make(chan agentproto.Kind)
		defer close(answers)
		c := fakeAgent(t, func(header agentproto.Header, conn *agentproto.Conn, _ net.Conn) bool {
			if ops = append(ops, header.Op); len(ops) == 1 {
				go func() {
					for kind := range answers {
						_ = conn.Send(kind, nil)
					}
				}()
			}
			return true
		})
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		if err := c.Hold(ctx); fault.CodeOf(err) != fault.Timeout {
			t.Errorf("an unanswered hold gave %v", err)
		}
		time.AfterFunc(time.Second, func() { answers <- agentproto.Failure; answers <- agentproto.Reply })
		if err := errors.Join(c.Hold(t.Context()), c.Release()); err != nil {
			t.Errorf("the second hold took the first one's answer: %v", err)
		}
		if synctest.Wait(); len(ops) != 2 {
			t.Errorf("the guest was released with a hold outstanding: %v", ops)
		}
		err := c.Release()
		if synctest.Wait(); err != nil || len(ops) != 3 || ops[2] != agentproto.OpRelease {
			t.Errorf("the last release gave %v and %v", err, ops)
		}
		if err := c.Release(); fault.CodeOf(err) != fault.WrongState {
			t.Errorf("one release too many gave %v", err)
		}
	})
}

func FuzzAgentAnswers(f *testing.F) {
	for _, m := range []agentproto.Message{
		&agentproto.Exit{ExitCode: 1, StartError: "x"},
		&agentproto.Error{Code: "not_found", Message: "x"},
		&agentproto.ChangeList{Changes: []agentproto.Change{{Path: "x", Kind: "added"}}},
		&agentproto.ContainerList{Containers: []agentproto.ContainerState{{Container: agentproto.Container{ID: "x"}}}},
	} {
		for _, kind := range []agentproto.Kind{agentproto.Reply, agentproto.Failure} {
			var wire bytes.Buffer
			conn := agentproto.NewConn(nil, &wire)
			_, _ = io.WriteString(conn.Writer(agentproto.Data), "out")
			_, _ = conn.Send(agentproto.Credit, nil), conn.Send(kind, m)
			f.Add(wire.Bytes())
		}
	}
	f.Fuzz(func(t *testing.T, answer []byte) {
		c := fakeAgent(t, func(_ agentproto.Header, _ *agentproto.Conn, raw net.Conn) bool {
			_, _ = raw.Write(answer)
			return false
		})
		for name, call := range calls {
			err := call(t.Context(), c)
			if code := fault.CodeOf(
				err,
			); err != nil &&
				(code == fault.Timeout || code == fault.Canceled || strings.ContainsAny(err.Error(), "\x1b\n")) {
				t.Errorf("%s gave %q", name, err)
			}
		}
	})
}

// starvedConn writes as a process does that a busy host keeps off its CPUs.
type starvedConn struct{ net.Conn }

func (c starvedConn) Write(data []byte) (int, error) {
	time.Sleep(10 * time.Second)
	return c.Conn.Write(data)
}

func TestAStarvedHostDoesNotLoseTheAgent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := answering(t, agentproto.Reply, nil)
		dial := c.dial
		c.dial = func(ctx context.Context, port uint32) (net.Conn, error) {
			conn, err := dial(ctx, port)
			return starvedConn{conn}, err
		}
		if err := errors.Join(c.Wake(t.Context(), Wake{}), c.Awake(t.Context()), c.Hold(t.Context())); err != nil {
			t.Error(err)
		}
	})
}

func TestTunnelsLeaveConnectionsForCommands(t *testing.T) {
	c := answering(t, agentproto.Reply, nil)
	var last net.Conn
	for range maxTunnels {
		var err error
		if last, err = c.DialTCP(t.Context(), 80); err != nil {
			t.Fatal(err)
		}
	}
	if _, err := c.DialTCP(t.Context(), 80); fault.CodeOf(err) != fault.Exhausted {
		t.Errorf("past the limit: %v", err)
	}
	last.Close()
	_, dialErr := c.DialTCP(t.Context(), 80)
	if _, err := c.Exec(t.Context(), Command{Args: []string{"x"}}); err != nil || dialErr != nil {
		t.Error(err, dialErr)
	}
}

func TestAnOldAgentsHealthComesFromItsContainers(t *testing.T) {
	c := fakeAgent(t, func(h agentproto.Header, conn *agentproto.Conn, _ net.Conn) bool {
		if h.Op == agentproto.OpHealth {
			return conn.Send(agentproto.Failure, &agentproto.Error{Code: string(fault.Incompatible)}) == nil
		}
		ended := ContainerStatus{Container: Container{ID: MainContainer}}
		return conn.Send(agentproto.Reply, &agentproto.ContainerList{Containers: []ContainerStatus{ended}}) == nil
	})
	if health, err := c.Health(t.Context(), ""); err != nil || !health.ContainerEnded {
		t.Errorf("got %+v, %v", health, err)
	}
}
