package network

import (
	"encoding/json"
	"maps"
	"net/netip"
	"slices"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip/header"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/network/netrule"
)

const (
	stateVersion = 1
	maxStateSize = 4 << 20

	firstResetWait = 250 * time.Millisecond
	lastResetWait  = 2 * time.Minute
)

// State is what a copy of a guest needs from the original's network: the connections to reset, and the addresses
// that it has been given for allowed names. It never changes, so any number of copies can share one.
type State struct {
	flows  []capturedFlow
	learnt []binding
}

type capturedFlow struct {
	GuestPort uint16         `json:"guest_port"`
	Remote    netip.AddrPort `json:"remote"`
	Ack       uint32         `json:"ack"`
}

// Capture is called while the guest is paused. It leaves the network as it is.
//
// A connection that is still being dialled is left out: the copy sends its SYN again and gets one of its own.
func (n *Network) Capture() State {
	n.mu.Lock()
	defer n.mu.Unlock()
	state := State{learnt: slices.Clip(n.learnt)}
	for id, c := range n.connections {
		if c.established {
			state.flows = append(state.flows, capturedFlow{id.guestPort, id.remote, c.ack})
		}
	}
	for id, ack := range n.inherited {
		if len(state.flows) < maxInherited {
			state.flows = append(state.flows, capturedFlow{id.guestPort, id.remote, ack})
		}
	}
	return state
}

func (n *Network) inherit(flows []capturedFlow) {
	if len(flows) == 0 {
		return
	}
	n.inherited = make(map[flowID]uint32, len(flows))
	for _, flow := range flows {
		n.inherited[flowID{flow.GuestPort, flow.Remote}] = flow.Ack
	}
	n.resetInherited(firstResetWait)
}

// resetInherited ends the parent's connections in the guest, even those on which it would never send again.
//
// The guest takes a reset only at the very sequence number that it expects. That is its last acknowledgement,
// unless data has reached it since. So a byte that it has already had follows. If the connection is still there,
// the guest says which number it expects, and inputTCP resets it with that. If not, the guest answers with a reset
// of its own, and track strikes the connection off. Frames can be dropped, so the rest are tried again.
func (n *Network) resetInherited(wait time.Duration) {
	if !n.enter() {
		return
	}
	defer n.workers.Done()
	defer fault.Recover(n.failed)
	n.mu.Lock()
	pending := maps.Clone(n.inherited)
	if len(pending) > 0 && wait <= lastResetWait && !n.closed {
		n.resetTimer = time.AfterFunc(wait, func() { n.resetInherited(2 * wait) })
	}
	n.mu.Unlock()
	for id, ack := range pending {
		n.sendTCP(id, header.TCPFlagRst, ack, 0)
		n.sendTCP(id, header.TCPFlagAck, ack-2, 1)
	}
}

type storedState struct {
	Version int            `json:"version"`
	Flows   []capturedFlow `json:"flows,omitempty"`
	Learnt  []binding      `json:"learnt,omitempty"`
}

// MarshalJSON writes the state with its version.
func (s State) MarshalJSON() ([]byte, error) {
	return json.Marshal(storedState{stateVersion, s.flows, s.learnt})
}

// UnmarshalJSON reads what MarshalJSON wrote.
func (s *State) UnmarshalJSON(data []byte) error {
	if len(data) > maxStateSize {
		return fault.New(fault.Corrupt, "network state of %d bytes is larger than any that kosa8 writes", len(data))
	}
	var stored storedState
	err := json.Unmarshal(data, &stored)
	switch {
	case stored.Version > stateVersion:
		return fault.New(fault.Incompatible,
			"network state has version %d, and this kosa8 reads up to %d: upgrade kosa8", stored.Version, stateVersion)
	case err != nil:
		return fault.New(fault.Corrupt, "network state is damaged: %w", err)
	case !stored.valid():
		return fault.New(fault.Corrupt,
			"network state is damaged: it has no version, too many entries, or a bad name or address")
	}
	*s = State{stored.Flows, slices.Clip(stored.Learnt)}
	return nil
}

func (s storedState) valid() bool {
	badFlow := func(flow capturedFlow) bool { return !flow.Remote.Addr().Is4() }
	badBinding := func(b binding) bool {
		name, ok := netrule.CanonicalName(b.Name)
		return !ok || name != b.Name || !b.Addr.Is4()
	}
	return s.Version == stateVersion && len(s.Flows) <= maxInherited && len(s.Learnt) <= maxLearnt &&
		!slices.ContainsFunc(s.Flows, badFlow) && !slices.ContainsFunc(s.Learnt, badBinding)
}
