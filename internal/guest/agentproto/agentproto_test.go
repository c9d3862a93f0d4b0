package agentproto

import (
	"bytes"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"math/rand"
	"reflect"
	"strings"
	"testing"
	"testing/iotest"
	"testing/quick"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

var messages = []Message{
	&Header{},
	&Error{},
	&Hello{},
	&Identity{},
	&Clock{},
	&Wake{},
	&Shutdown{},
	&Container{},
	&ContainerState{},
	&ContainerList{},
	&Kill{},
	&Logs{},
	&Window{},
	&Command{},
	&Exit{},
	&Target{},
	&WriteFile{},
	&FileInfo{},
	&CopyIn{},
	&Dial{},
	&ListChanges{},
	&Change{},
	&ChangeList{},
	&Diff{},
	&Attach{},
	&Start{},
	&Trust{},
}

func blank(m Message) Message { return reflect.New(reflect.TypeOf(m).Elem()).Interface().(Message) }

func random(m Message, seed int64) Message {
	value, _ := quick.Value(reflect.TypeOf(m).Elem(), rand.New(rand.NewSource(seed)))
	filled := reflect.New(value.Type())
	filled.Elem().Set(value)
	return filled.Interface().(Message)
}

// Random values also catch a field that a message forgets to list, and a number used twice.
func TestEveryFieldSurvives(t *testing.T) {
	for _, m := range messages {
		for seed := range int64(30) {
			sent, got := random(m, seed), blank(m)
			err := Unmarshal(Marshal(nil, sent), got)
			if err != nil ||
				fmt.Sprintf("%+v", got) != fmt.Sprintf("%+v", sent) { // printing equates nil and empty lists
				t.Fatalf("%T came back as %+v (%v), want %+v", m, got, err, sent)
			}
		}
	}
}

// Agents in stored snapshots read these bytes for ever.
func TestWireFormatIsStable(t *testing.T) {
	var wire bytes.Buffer
	if err := NewConn(
		nil,
		&wire,
	).SendRequest(OpExec, 300, &Command{Args: []string{"ls", ""}, Stdin: true}); err != nil {
		t.Fatal(err)
	}
	const want = "0113000000" + "01010f" + "0202ac02" + "030a" + "02026c73" + "0200" + "0700" + "0a00"
	if got := hex.EncodeToString(wire.Bytes()); got != want || OpDiff != 24 || OpSyncAbove != 25 || Resize != 9 {
		t.Errorf("got %s, want %s; the last op is %d and the last kind %d", got, want, OpSyncAbove, Resize)
	}
}

func TestUnknownFieldsAreSkipped(t *testing.T) {
	var got Target
	future := Marshal([]byte{99, 3, 'n', 'e', 'w'}, &Target{Path: "p"})
	if err := Unmarshal(future, &got); err != nil || got != (Target{Path: "p"}) {
		t.Errorf("got %+v, %v", got, err)
	}
}

func TestMalformedMessages(t *testing.T) {
	for name, data := range map[string][]byte{
		"no length":        {1},
		"short value":      {1, 5, 0},
		"huge length":      {1, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 1},
		"empty number":     {1, 0},
		"number too large": {1, 3, 0xff, 0xff, 0x7f},
	} {
		if Unmarshal(data, &Window{}) == nil {
			t.Errorf("%s was accepted", name)
		}
	}
	if Unmarshal(bytes.Repeat([]byte{1, 0}, maxElements+1), &ContainerList{}) == nil {
		t.Error("a list past the limit was accepted")
	}
}

func TestFrameLimits(t *testing.T) {
	for name, data := range map[string][]byte{
		"large message": {byte(Reply), 1, 0, 0x40, 0},
		"large chunk":   {byte(Data), 1, 0, 1, 0},
	} {
		if _, _, err := NewConn(bytes.NewReader(data), nil).Receive(); err == nil ||
			!strings.Contains(err.Error(), "too large") {
			t.Errorf("%s gave %v", name, err)
		}
	}
	var wire bytes.Buffer
	err := NewConn(nil, &wire).SendRequest(OpExec, 0, &Command{Args: []string{strings.Repeat("x", MaxMessage)}})
	if fault.CodeOf(err) != fault.Invalid || wire.Len() > 0 {
		t.Errorf("a huge request gave %v and sent %d bytes", err, wire.Len())
	}
}

func TestStreamEndsOnlyAtEnd(t *testing.T) {
	var wire bytes.Buffer
	sender, data := NewConn(nil, &wire), bytes.Repeat([]byte("0123456"), MaxChunk/3)
	_, err := sender.Writer(Data).Write(data)
	if err := errors.Join(err, sender.Send(200, &Dial{Port: 1}), sender.Send(End, nil)); err != nil {
		t.Fatal(err)
	}
	got, err := io.ReadAll(NewConn(iotest.HalfReader(bytes.NewReader(wire.Bytes())), nil).Reader())
	if err != nil || !bytes.Equal(got, data) {
		t.Errorf("got %d of %d bytes, %v", len(got), len(data), err)
	}
	for _, cut := range []int{0, 3, HeaderSize + MaxChunk, wire.Len() - HeaderSize, wire.Len() - 1} {
		if _, err := io.ReadAll(
			NewConn(bytes.NewReader(wire.Bytes()[:cut]), nil).Reader(),
		); !errors.Is(
			err,
			ErrCutShort,
		) {
			t.Errorf("a stream cut at %d gave %v", cut, err)
		}
	}
}

func FuzzUnmarshal(f *testing.F) {
	for i, m := range messages {
		f.Add(uint8(i), Marshal(nil, random(m, 1)))
	}
	f.Fuzz(func(t *testing.T, which uint8, data []byte) {
		first := blank(messages[int(which)%len(messages)])
		if Unmarshal(data, first) != nil {
			return
		}
		second := blank(first)
		if err := Unmarshal(Marshal(nil, first), second); err != nil || !reflect.DeepEqual(first, second) {
			t.Errorf("%+v became %+v (%v)", first, second, err)
		}
	})
}

func FuzzReceive(f *testing.F) {
	f.Add([]byte{byte(Data), 2, 0, 0, 0, 'h', 'i', byte(End), 0, 0, 0, 0})
	f.Fuzz(func(t *testing.T, data []byte) {
		conn, used := NewConn(bytes.NewReader(data), nil), 0
		for {
			kind, payload, err := conn.Receive()
			if err != nil {
				if errors.Is(err, io.EOF) != (used == len(data)) {
					t.Errorf("%v after %d of %d bytes", err, used, len(data))
				}
				return
			}
			if byte(kind) != data[used] || !bytes.HasPrefix(data[used+HeaderSize:], payload) {
				t.Fatalf("the frame at %d is not what was sent", used)
			}
			used += HeaderSize + len(payload)
		}
	})
}
