package wire

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"testing"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

func TestFramesHaveTheDocumentedBytes(t *testing.T) {
	var out bytes.Buffer
	conn := NewConn(nil, &out, 0)
	if err := errors.Join(
		conn.Send(KindOutput, []byte("hi")),
		conn.Send(KindStarted, nil),
		conn.SendJSON(KindResult, None{}),
	); err != nil {
		t.Fatal(err)
	}
	if conn.Send(KindAck, []byte{0, 0, 0, 0}) == nil {
		t.Error("a frame followed the last one")
	}
	if want := "O\x00\x00\x00\x02hiB\x00\x00\x00\x00R\x00\x00\x00\x02{}"; out.String() != want {
		t.Errorf("sent %q, want %q", &out, want)
	}
}

func TestBadFrames(t *testing.T) {
	receive := func(data string) error {
		_, _, err := NewConn(bytes.NewBufferString(data), nil, 4).Receive()
		return err
	}
	if err := receive("I\x00\x00\x00\x05hello"); fault.CodeOf(err) != fault.Exhausted {
		t.Errorf("a frame past the limit gave %v", err)
	}
	if err := receive("I\x00\x00\x00\x04"); !errors.Is(err, io.ErrUnexpectedEOF) {
		t.Errorf("a frame without its payload gave %v", err)
	}
}

func FuzzFrames(f *testing.F) {
	f.Add([]byte("Q\x00\x00\x00\x02{}I\x00\x00\x00\x01xZ\x00\x00\x00\x00"))
	f.Add([]byte("I\xff\xff\xff\xff"))
	f.Fuzz(func(t *testing.T, data []byte) {
		var echo bytes.Buffer
		conn := NewConn(bytes.NewReader(data), &echo, MaxRequest)
		for {
			kind, payload, err := conn.Receive()
			if err != nil || conn.Send(kind, payload) != nil {
				break
			}
		}
		if !bytes.HasPrefix(data, echo.Bytes()) {
			t.Errorf("%q was echoed as %q", data, &echo)
		}
	})
}

func TestMillis(t *testing.T) {
	for given, want := range map[Millis]time.Duration{
		0: 0, 1.5: 1500 * time.Microsecond, -2: -2 * time.Millisecond, 1e-12: 1, -1e-12: -1,
		math.MaxFloat64: 1 << 62, -math.MaxFloat64: -1 << 62, ToMillis(2 * time.Hour): 2 * time.Hour,
	} {
		if got := given.Duration(); got != want {
			t.Errorf("%v ms is %v, want %v", given, got, want)
		}
	}
}

func TestManualListsEveryRoute(t *testing.T) {
	manual, err := os.ReadFile("../../../docs/api.md")
	if err != nil {
		t.Fatal(err)
	}
	modes := map[Mode]string{Plain: "plain", Stream: "stream", Either: "either"}
	for _, route := range Routes {
		if row := fmt.Sprintf(
			"| `%s %s` | %s |",
			route.Method,
			route.Path,
			modes[route.Mode],
		); !bytes.Contains(
			manual,
			[]byte(row),
		) {
			t.Errorf("the manual lacks the row %s", row)
		}
	}
}

func TestConcurrencyKeepsTheReleasedDefaults(t *testing.T) {
	for given, want := range map[int]int{0: 4, AllAtOnce: 0, -7: 0, 1: 1, 300: 300} {
		if got := Concurrency(given); got != want {
			t.Errorf("a client's %d became %d, want %d", given, got, want)
		}
	}
}
