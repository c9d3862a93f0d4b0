package daemon

import (
	"bytes"
	"context"
	"encoding/binary"
	"flag"
	"io"
	"os"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/kosa8-vmm/kosa8/internal/api/wire"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

const testPath = "/test"

// serve starts a daemon with a route that does what no Manager can be made to do on cue.
func serve(t *testing.T, do func(*call) error) (*testDaemon, <-chan error) {
	ended := make(chan error, 1)
	return startServer(t, func(s *server) {
		handle(
			s,
			wire.Call[none, none]{Route: &wire.Route{ID: "test", Method: "POST", Path: testPath, Mode: wire.Stream}},
			func(c *call, _ none) (none, error) {
				err := do(c)
				ended <- err
				return none{}, err
			},
		)
	}), ended
}

func untilCanceled(c *call) error {
	<-c.ctx.Done()
	return context.Cause(c.ctx)
}

func (s *testStream) fillWindow() {
	for range wire.Window / wire.MaxChunk {
		s.put(wire.KindInput, strings.Repeat("x", wire.MaxChunk))
	}
}

func TestControlFramesPassUnreadInput(t *testing.T) {
	d, _ := serve(t, func(c *call) error {
		c.stream.onControl(func(frame control) error { return c.stream.send(wire.KindOutput, frame.payload) })
		return untilCanceled(c)
	})
	s := d.stream(testPath, "")
	s.fillWindow()
	s.put(wire.KindSignal, "wake up")
	s.next(wire.KindOutput).expect(t, "", "wake up")
	s.put(wire.KindCancel, "")
	s.last().expect(t, fault.Canceled, "canceled the call")
}

func TestDeadClientIsNoticedBehindUnreadInput(t *testing.T) {
	t.Parallel()
	d, ended := serve(t, untilCanceled)
	s := d.stream(testPath, "")
	s.fillWindow()
	s.put(wire.KindInput, "one too many")
	s.conn.Close()
	if err := await(t, "the call ends", ended); fault.CodeOf(err) != fault.Canceled {
		t.Errorf("the call ended with %v", err)
	}
}

func TestLostConnectionIsNotTheEndOfInput(t *testing.T) {
	d, ended := serve(t, func(c *call) error {
		_, err := io.ReadAll(c.stream.input.part(0))
		return err
	})
	s := d.stream(testPath, "")
	s.put(wire.KindInput, "half a file")
	s.conn.Close()
	if err := await(t, "the call ends", ended); fault.CodeOf(err) != fault.Canceled {
		t.Errorf("the call ended with %v", err)
	}
}

func TestOneThreadCanKeepToTheWindow(t *testing.T) {
	d, _ := serve(t, func(c *call) error {
		_, err := io.Copy(c.stream.output(wire.KindOutput), c.stream.input.part(0))
		return err
	})
	const total = 8 * wire.Window
	s := d.stream(testPath, "")
	chunk := strings.Repeat("x", wire.MaxChunk)
	for sent, echoed, credit := 0, 0, wire.Window; echoed < total; {
		if sent < total && credit >= len(chunk) {
			s.put(wire.KindInput, chunk)
			sent, credit = sent+len(chunk), credit-len(chunk)
			continue
		}
		kind, payload, err := s.Receive()
		must(t, err)
		if kind == wire.KindAck {
			credit += int(binary.BigEndian.Uint32(payload))
		} else {
			echoed += len(payload)
		}
	}
	s.put(wire.KindEnd, "")
	s.last().expect(t, "", "{}")
}

func TestStalledClientsDoNotHoldUpAStop(t *testing.T) {
	t.Parallel()
	d, ended := serve(t, func(c *call) (err error) {
		for chunk := make([]byte, wire.MaxChunk); err == nil; {
			_, err = c.stream.output(wire.KindOutput).Write(chunk)
		}
		return err
	})
	deaf := d.stream(testPath, "")
	deaf.next(wire.KindOutput)
	// Manager.Close waits for an import, and this one has been seen to read.
	mute := d.stream(wire.ImportImage.Path, "")
	mute.put(wire.KindInput, strings.Repeat(" ", ackAfter))
	for mute.next(wire.KindAck).body == "\x00\x00\x00\x00" {
	}
	d.ask("POST /v1/stop", "").expect(t, "", "{}")
	mute.last().expect(t, fault.Unavailable, "stopping")
	if await(t, "the blocked write ends", ended) == nil {
		t.Error("the blocked write did not fail")
	}
	must(t, d.wait())
}

func TestBadFramesEndTheCall(t *testing.T) {
	d := start(t, Options{})
	s := d.upgrade(wire.ImportImage.Path)
	s.put(wire.KindInput, "{}")
	s.last().expect(t, fault.Invalid, "must begin with its request")

	s = d.stream(wire.ImportImage.Path, "")
	s.put('?', "")
	s.last().expect(t, fault.Invalid, "'?' has no meaning")
}

func TestCallbacks(t *testing.T) {
	ask := func(ctx context.Context, c *call, client *callbacks) {
		reply, err := client.ask(ctx, wire.Callback{Kind: wire.RunCandidate})
		if err != nil {
			reply.Value = []byte(err.Error())
		}
		_ = c.stream.send(wire.KindOutput, reply.Value)
	}
	d, _ := serve(t, func(c *call) error {
		client := &callbacks{stream: c.stream}
		c.stream.onControl(client.deliver)
		expired, cancel := context.WithCancel(c.ctx)
		cancel()
		ask(expired, c, client)
		for range 3 {
			ask(c.ctx, c, client)
		}
		return untilCanceled(c)
	})
	s := d.stream(testPath, "")
	s.next(wire.KindAbandon).expect(t, "", `{"id":1}`)
	for _, step := range [][2]string{
		{`{"id":2,"value":{"a":[1]}}`, `{"a":[1]}`},
		{`{"id":3,"error":"boom"}`, "boom"},
		{`{"id":4,"score":"high"}`, "score cannot be this string"},
	} {
		s.next(wire.KindCallback)
		s.put(wire.KindReply, `{"id":1,"value":"too late"}`)
		s.put(wire.KindReply, step[0])
		s.next(wire.KindOutput).expect(t, "", step[1])
	}
	s.put(wire.KindReply, "not JSON")
	s.last().expect(t, fault.Invalid, "not valid")
}

func TestMain(m *testing.M) {
	_ = flag.Set("rapid.seed", "1")
	os.Exit(m.Run())
}

// Each part gives its own bytes, however they were framed and however much of the parts before it was read.
func TestInputParts(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		in := newInput(t.Context(), func(int) {})
		parts := rapid.SliceOfN(rapid.SliceOfN(rapid.SliceOf(rapid.Byte()), 0, 4), 1, 5).Draw(t, "parts")
		go func() {
			for _, frames := range parts {
				for _, frame := range frames {
					_ = in.add(frame)
				}
				_ = in.end()
			}
		}()
		for i, frames := range parts {
			want := bytes.Join(frames, nil)
			limit := rapid.IntRange(0, len(want)+1).Draw(t, "limit")
			got, err := io.ReadAll(io.LimitReader(in.part(i), int64(limit)))
			if err != nil || !bytes.Equal(got, want[:min(limit, len(want))]) {
				t.Fatalf("part %d gave %v, %v", i, got, err)
			}
		}
	})
}
