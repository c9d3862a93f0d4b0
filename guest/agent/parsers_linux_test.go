package agent

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"testing"

	"golang.org/x/sys/unix"
)

const (
	testPasswd = "# comment\nroot:x:0:0::/admin:/bin/sh\nbroken\nnode:x:1000:1001::/home/node:/bin/sh\r\n"
	testGroups = "root:x:0:\nnode:x:1001:node\nstaff:x:50:other,node\nnodes:x:51:nodes\n"
)

func TestRunRefusesOutsideAGuest(t *testing.T) {
	for _, args := range [][]string{{"kosa8-guest"}, {initName, "image", "container"}} {
		if err := Run(args); !errors.Is(err, errNotAGuest) {
			t.Errorf("%q gave %v", args, err)
		}
	}
}

func TestParseAccount(t *testing.T) {
	for spec, want := range map[string]string{
		"":           "{0 0 [0] /admin}",
		"node":       "{1000 1001 [1001 50] /home/node}",
		"1000":       "{1000 1001 [1001 50] /home/node}",
		"node:staff": "{1000 50 [50] /home/node}",
		"7":          "{7 0 [0] /}",
		"7:8":        "{7 8 [8] /}",
		"nobody":     "",
		"node:none":  "",
		"-1":         "",
		"4294967295": "",
	} {
		got, err := parseAccount(spec, testPasswd, testGroups)
		if (err != nil) != (want == "") || err == nil && fmt.Sprint(got) != want {
			t.Errorf("%q gave %v, %v; want %q", spec, got, err, want)
		}
	}
}

func FuzzParseAccount(f *testing.F) {
	f.Add("node:staff", testPasswd, testGroups)
	f.Add("node", testPasswd, testGroups)
	f.Fuzz(func(t *testing.T, spec, passwd, groups string) {
		a, err := parseAccount(spec, passwd, groups)
		if err == nil && (a.home == "" || a.groups[0] != a.gid || a.uid == math.MaxUint32 || a.gid == math.MaxUint32) {
			t.Errorf("got %+v", a)
		}
	})
}

func FuzzEvents(f *testing.F) {
	const recordSize = 32
	seed := make([]byte, unix.FAN_EVENT_METADATA_LEN+recordSize)
	binary.NativeEndian.PutUint32(seed, uint32(len(seed)))
	binary.NativeEndian.PutUint64(seed[8:], unix.FAN_CREATE)
	record := seed[unix.FAN_EVENT_METADATA_LEN:]
	record[0], record[2], record[12], record[20], record[28] = unix.FAN_EVENT_INFO_TYPE_DFID_NAME, recordSize, 8, 2, 'a'
	f.Add(append(seed, seed...))
	f.Fuzz(func(t *testing.T, data []byte) {
		for j := newJournal(); ; {
			e, rest, err := parseEvent(data)
			if err != nil {
				return
			}
			if len(rest) >= len(data) {
				t.Fatal("an event took no bytes")
			}
			j.add(e)
			data = rest
		}
	})
}

func TestStopSignal(t *testing.T) {
	for name, want := range map[string]unix.Signal{
		"SIGQUIT": 3, "quit": 3, "9": 9, "SIGRTMIN+3": 37, "RTMAX-1": 63, "RTMIN": 34,
		"": 15, "0": 15, "65": 15, "no": 15,
	} {
		if got := stopSignal(name); got != want {
			t.Errorf("%q is %d, want %d", name, got, want)
		}
	}
}
