package sandbox

import (
	"context"
	"encoding/json"
	"errors"
	"log/slog"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/history"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/records"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/registry"
)

// openPlain opens a Manager that starts no machine.
func openPlain(t *testing.T, home string) *Manager {
	t.Helper()
	m := get(Open(Options{Home: home}))(t)
	t.Cleanup(func() { must(t, m.Close()) })
	return m
}

func sampleRecord(id string) record {
	spec, _ := resolve(Config{})
	return record{
		Version: records.Version,
		spec:    spec,
		Name:    id,
		State:   Running,
		Disk:    partName(id, "disk"),
		Slots:   []string{"sha256:0"},
	}
}

// plant leaves what a killed process would: a record and its disk.
func plant(t *testing.T, m *Manager, id string, change func(*record)) {
	t.Helper()
	r := sampleRecord(id)
	disk := get(m.disks.New(1 << 20))(t)
	must(t, errors.Join(disk.SetName(r.Disk), disk.Flush(), disk.Close()))
	change(&r)
	must(t, os.WriteFile(m.records.Path(id), get(json.Marshal(r))(t), 0o600))
}

func TestOneManagerPerHome(t *testing.T) {
	home := t.TempDir()
	m := openPlain(t, home)
	wantCode(t, errorOf(Open(Options{Home: home})), fault.WrongState)
	must(t, m.Close())
	wantCode(t, errorOf(m.Create(t.Context(), "a", Config{})), fault.Unavailable)
	openPlain(t, home)
}

func TestOpenClearsUpAfterACrash(t *testing.T) {
	home := t.TempDir()
	m := openPlain(t, home)
	plant(t, m, "a", func(r *record) { r.Checkpoints = []history.Record{{ID: "unsaved"}} })
	plant(t, m, "branch", func(r *record) { r.Provisional = true })
	plant(t, m, "damaged", func(r *record) { r.CPUs = -1 })
	plant(t, m, "expired", func(r *record) { r.Expires = time.Now() })
	plant(t, m, "lost", func(r *record) { r.Saved = Running })
	plant(t, m, "unrecorded", func(*record) {})
	must(t, os.Remove(m.records.Path("unrecorded")))
	must(t, m.Close())

	m = openPlain(t, home)
	wantNames(t, m, "a", "damaged", "lost")
	if got := m.disks.Names(); !slices.Equal(got, []string{"a.disk", "damaged.disk", "lost.disk"}) {
		t.Errorf("the disks are %q", got)
	}
	for name, want := range map[string]string{
		"a": "stopped: the process", "damaged": "failed: the sandbox's record",
		"lost": "failed: it could not be resumed",
	} {
		d := get(get(m.Get(name))(t).Inspect(t.Context()))(t)
		if got := string(d.State) + ": " + d.Reason; !strings.HasPrefix(got, want) || len(d.Checkpoints) > 0 {
			t.Errorf("%s is %s, with the checkpoints %v", name, got, d.Checkpoints)
		}
	}
	wantCode(t, get(m.Get("damaged"))(t).Start(t.Context()), fault.Corrupt)
	if pruned := get(m.Prune(t.Context(), PruneOptions{}))(t); len(pruned.Sandboxes) > 0 {
		t.Errorf("pruned %+v", pruned)
	}
	if pruned := get(
		m.Prune(t.Context(), PruneOptions{All: true}),
	)(
		t,
	); len(pruned.Sandboxes) != 3 ||
		len(m.disks.Names()) > 0 {
		t.Errorf("pruned %+v, leaving %q", pruned, m.disks.Names())
	}
}

func TestOpenRefusesANewerRecord(t *testing.T) {
	home := t.TempDir()
	m := openPlain(t, home)
	plant(t, m, "a", func(r *record) { r.Version++ })
	must(t, m.Close())
	wantCode(t, errorOf(Open(Options{Home: home})), fault.Incompatible)
	must(t, os.Remove(m.records.Path("a")))
	openPlain(t, home) // the failed Open kept no lock
}

func TestCreateRefusesBadInput(t *testing.T) {
	m := openPlain(t, t.TempDir())
	for named, config := range map[string]Config{
		"cpus": {CPUs: -1}, "memory": {Memory: 2}, "disk": {Disk: 1 << 60}, "TTL": {TTL: -1},
		"KEY=VALUE": {Env: []string{"=a"}}, "70000": {Ports: []Port{{Guest: 70000}}}, "-1": {HostPorts: []int{-1}},
		"sometimes": {Egress: "sometimes"}, "/no/such": {Copy: []Copy{{Dir: "/no/such"}}}, "tar": {Copy: []Copy{{}}},
	} {
		_, err := m.Create(t.Context(), "a", config)
		if wantCode(t, err, fault.Invalid); !strings.Contains(err.Error(), named) {
			t.Errorf("%q does not name %s", err, named)
		}
	}
	for _, name := range []string{"../a", "-a", "a b", "a:b", "a\n", strings.Repeat("a", 101)} {
		wantCode(t, errorOf(m.Create(t.Context(), name, Config{})), fault.Invalid)
	}
}

func TestMakeRoom(t *testing.T) {
	m := &Manager{options: Options{MemoryReserve: defaultReserve}, sandboxes: registry.New[*sandbox]()}
	m.available = func() (int64, error) { return defaultReserve + 3*childAllowance, nil }
	wantCode(t, errorOf(m.makeRoom(4*childAllowance)), fault.Exhausted)
	// The host's count lags behind a fork that is under way.
	taken := get(m.makeRoom(2 * childAllowance))(t)
	wantCode(t, errorOf(m.makeRoom(2*childAllowance)), fault.Exhausted)
	taken()
	get(m.makeRoom(3 * childAllowance))(t)
}

func TestAFailedCleanUpIsTriedUntilItSucceeds(t *testing.T) {
	m, tries := &Manager{log: slog.New(slog.DiscardHandler)}, 0
	m.persist("flush", func() error {
		if tries++; tries < 3 {
			return errors.New("not yet")
		}
		return nil
	})
	for range 5 {
		m.retries.run()
	}
	if tries != 3 {
		t.Errorf("it was tried %d times", tries)
	}
}

func TestCauseHasACode(t *testing.T) {
	ctx, cancel := context.WithCancelCause(t.Context())
	cancel(errors.New("interrupt signal received"))
	wantCode(t, fault.Cause(ctx), fault.Canceled)
	must(t, fault.Cause(t.Context()))
}

func FuzzParseRecord(f *testing.F) {
	f.Add(get(json.Marshal(sampleRecord("a")))(f))
	f.Add([]byte(`{"version": 2}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		r, err := parseRecord(data)
		if code := fault.CodeOf(
			err,
		); err == nil && len(r.Slots) == 0 ||
			err != nil && code != fault.Corrupt && code != fault.Incompatible {
			t.Fatalf("got %+v, %v", r, err)
		}
	})
}
