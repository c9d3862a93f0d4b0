package compat

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"
)

// jsonKeys holds, for each command, the path and type of every value that it has printed.
type jsonKeys map[string]map[string]bool

func (k jsonKeys) add(command, path string, value any) {
	if k[command] == nil {
		k[command] = map[string]bool{}
	}
	kind := fmt.Sprintf("%T", value)
	switch value := value.(type) {
	case nil:
		kind = "null"
	case []any:
		kind = "array"
		for _, item := range value {
			k.add(command, path+"[]", item)
		}
	case map[string]any:
		kind = "object"
		for key, child := range value {
			if !strings.HasSuffix(path, "_schema") { // TestMCPTools knows which changes to those are harmless
				k.add(command, path+"."+key, child)
			}
		}
	}
	k[command][path+" ("+kind+")"] = true
}

// expectKeys needs both to have run the same commands on the same things, since some keys are left out when empty.
func expectKeys(t *testing.T, released, current jsonKeys) {
	t.Helper()
	for _, command := range sortedKeys(released) {
		for _, key := range sortedKeys(released[command]) {
			if !current[command][key] {
				t.Errorf("kosa8 --json %s no longer prints %s", command, key)
			}
		}
	}
}

// tourWithoutAGuest runs the commands that need none. TestUpgrade runs the rest.
func tourWithoutAGuest(t *testing.T, v version) jsonKeys {
	u := newUser(t, v, "KOSA8_BUNDLE="+filepath.Join(t.TempDir(), "missing"))
	u.json(t, "version")
	u.json(t, "completion", "bash")
	u.json(t, "mcp tools")
	u.startDaemon(t)
	u.json(t, "daemon status")
	u.jsonWithStatus(t, 1, "doctor")
	u.jsonWithStatus(t, 1, "sandbox inspect", "missing")
	u.jsonWithStatus(t, 2, "fork")
	u.json(t, "sandbox rm", "--force", "missing")
	u.json(t, "prune")
	u.json(t, "daemon stop")
	return u.keys
}

func TestJSONKeysWithoutAGuest(t *testing.T) {
	expectKeys(t, tourWithoutAGuest(t, release(t)), tourWithoutAGuest(t, today(t)))
}

// The release's programs find today's daemon where they left their own: on the socket in their home.
func TestReleasedCommandLineFindsTodaysDaemon(t *testing.T) {
	current := newUser(t, today(t))
	current.startDaemon(t)
	released := newUser(t, release(t), "KOSA8_HOME="+current.home)
	type status struct{ PID int }
	want := decode[status](t, current.json(t, "daemon status"))
	if got := decode[status](t, released.json(t, "daemon status")); got != want || got.PID == 0 {
		t.Errorf("the release found %+v, want %+v", got, want)
	}
}
