package network

import (
	"encoding/json"
	"net"
	"reflect"
	"testing"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

func TestParentKeepsItsConnections(t *testing.T) {
	g := guestOf(t, echo)
	conn := must(g.dial("tcp", publicWeb))
	expectEcho(t, conn, "before")
	state := g.network.Load().Capture()
	New(Config{Inherit: state, Deliver: func([]byte) {}}).Close()
	expectEcho(t, conn, "after")
	if len(state.flows) != 1 {
		t.Fatalf("captured %v", state.flows)
	}
}

func TestChildResetsIdleConnections(t *testing.T) {
	for _, how := range []string{
		"at once", "data came since the capture", "frames were dropped", "grandchild", "stored",
	} {
		t.Run(how, func(t *testing.T) {
			w := &world{server: serve(t, echo), names: map[string][]string{"api.test": {publicIP}}}
			g := newGuest(t, allow("api.test"), w.outside())
			parent := g.network.Load()
			must(g.resolver("udp").LookupNetIP(t.Context(), "ip4", "api.test."))
			var conns []net.Conn
			for range 5 {
				conns = append(conns, must(g.dial("tcp", publicWeb)))
				expectEcho(t, conns[len(conns)-1], "before")
			}
			cfg := Config{Policy: parent.policy, Outside: w.outside(), Inherit: parent.Capture()}
			switch how {
			case "data came since the capture":
				expectEcho(t, conns[0], "more")
			case "frames were dropped":
				g.deaf.Store(true)
			case "grandchild":
				child := New(Config{Inherit: cfg.Inherit, Deliver: func([]byte) {}})
				cfg.Inherit = child.Capture()
				child.Close()
			case "stored":
				stored := must(json.Marshal(cfg.Inherit))
				cfg.Inherit = State{}
				must(0, json.Unmarshal(stored, &cfg.Inherit))
			}
			child := g.plugInto(t, cfg)
			g.deaf.Store(false)
			for _, conn := range conns {
				expectReset(t, conn)
			}
			eventually(t, "every reset is confirmed",
				func() bool { _, _, inherited := g.counts(); return inherited == 0 })
			if child.engine != nil {
				t.Error("the resets took a netstack")
			}
			expectEcho(t, must(g.dial("tcp", publicWeb)), "the learnt address is inherited")
			if _, err := g.dial("tcp", "203.0.113.8:80"); err == nil {
				t.Error("the rules are not inherited")
			}
		})
	}
}

var badStates = map[string]fault.Code{
	`{"version":2,"flows":"another shape"}`: fault.Incompatible,
	`{}`:                                    fault.Corrupt,
	`{"version":1,"flows":7}`:               fault.Corrupt,
	`{"version":1,"flows":[{}]}`:            fault.Corrupt,
	`{"version":1,"flows":[{"remote":"[::1]:80"}]}`:                   fault.Corrupt,
	`{"version":1,"learnt":[{"name":"\u001b","addr":"203.0.113.7"}]}`: fault.Corrupt,
}

func TestBadStateIsRefused(t *testing.T) {
	for text, want := range badStates {
		if err := json.Unmarshal([]byte(text), new(State)); fault.CodeOf(err) != want {
			t.Errorf("%s: %v, want %s", text, err, want)
		}
	}
}

func FuzzState(f *testing.F) {
	for text := range badStates {
		f.Add([]byte(text))
	}
	f.Add(
		[]byte(
			`{"version":1,"flows":[{"guest_port":1,"remote":"203.0.113.7:80","ack":5}],"learnt":[{"name":"a.test",` +
				`"addr":"203.0.113.7"}]}`,
		),
	)
	f.Fuzz(func(t *testing.T, data []byte) {
		var state, again State
		if state.UnmarshalJSON(data) != nil {
			return
		}
		New(Config{Inherit: state, Deliver: func([]byte) {}}).Close()
		stored := must(state.MarshalJSON())
		if err := again.UnmarshalJSON(stored); err != nil || !reflect.DeepEqual(stored, must(again.MarshalJSON())) {
			t.Fatalf("%s does not survive a round trip: %v", stored, err)
		}
	})
}
