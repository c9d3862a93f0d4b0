//go:build vm && linux

package sandbox

import (
	"bytes"
	"context"
	"errors"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/network"
)

func TestVMOnlyAnExportWithAReceiptKeepsItsHostPorts(t *testing.T) {
	ctx, m := t.Context(), manager(t)
	s := create(t, "web", Config{HostPorts: []int{1}, EgressAllow: []string{"10.1.2.3", "example.com"}})
	get(s.Snapshot(ctx, "own"))(t)
	var file bytes.Buffer
	must(t, errors.Join(m.ExportSnapshot(ctx, "own", &file), m.RemoveSnapshot("own")))
	for _, own := range []bool{true, false} {
		imported := get(m.ImportSnapshot(ctx, bytes.NewReader(file.Bytes()), "back"))(t)
		from := get(m.openSnapshot("back"))(t)
		rules := get(validateSnapshot(from))(t).Rules
		if from.Close(); (len(rules.HostPorts) == 1) != own || (len(rules.Allow) == 2) != own ||
			(imported.Warning == "") != own {
			t.Errorf("with a receipt (%t): %+v, and the warning %q", own, rules, imported.Warning)
		}
		if own {
			d := get(get(m.Restore(ctx, "back", "closed", RestoreOptions{Egress: "deny"}))(t).Inspect(ctx))(t)
			if len(d.EgressAllow) > 0 || d.Egress != "deny" || !slices.Equal(d.HostPorts, []int{1}) {
				t.Errorf("restored with other rules: %+v", d)
			}
		}
		// The same bytes, and so the same claims, in a home that cannot prove them.
		must(t, errors.Join(m.RemoveSnapshot("back"), os.RemoveAll(m.path(exportsDir))))
	}
}

func TestVMADiffIsSpooledInTheHomeAndWithinLimits(t *testing.T) {
	s := create(t, "web", Config{})
	t.Setenv("TMPDIR", "/no/such/folder")
	sh(t, s, "echo small >file")
	must(t, s.Patch(t.Context(), DiffOptions{}, io.Discard))
	sh(t, s, "truncate -s 3G sparse")
	wantRefusal(t, s.Patch(t.Context(), DiffOptions{}, io.Discard), fault.Exhausted, strconv.Itoa(2*testDisk))
}

type panickingResolver struct{}

func (panickingResolver) LookupNetIP(context.Context, string, string) ([]netip.Addr, error) {
	panic("a bug")
}

func TestVMAPanicFailsOnlyItsSandbox(t *testing.T) {
	m := manager(t)
	log, outside := get(os.Create(t.TempDir()+"/log"))(t), m.outside
	defer func(before *slog.Logger) { m.log, m.outside = before, outside }(m.log)
	m.log, m.outside = slog.New(slog.NewTextHandler(log, nil)), network.Outside{
		Resolver: panickingResolver{},
		Dial:     func(context.Context, string, netip.AddrPort) (net.Conn, error) { panic("a bug") },
	}
	s := create(t, "web", Config{})
	children := fork(t, s, 3)
	inner(children[2]).inst.vm.SetNetwork(func([]byte) { panic("a bug") }) // on the device's goroutine
	for i, script := range []string{"nslookup a.test", "nc 203.0.113.7 80", "ping -c1 203.0.113.7"} {
		wantRefusal(t, errorOf(children[i].Exec(t.Context(), Shell(script+"; sleep 1000"))), fault.GuestFailed, "a bug")
	}
	eventually(t, "the stacks are logged", func() bool {
		lines := strings.Split(string(get(os.ReadFile(log.Name()))(t)), "\n")
		return len(
			slices.DeleteFunc(lines, func(l string) bool { return !strings.Contains(l, "trust_vm_test.go") }),
		) == 3
	})
	expect(t, s, "echo unharmed", "unharmed")
}

func TestVMClocksAreSteppedAfterTheHostHasSlept(t *testing.T) {
	s := create(t, "web", Config{})
	sh(t, s, "date -s @1000000000")
	manager(t).stepClocks()
	eventually(t, "the clock is right", func() bool {
		return time.Since(time.Unix(get(strconv.ParseInt(sh(t, s, "date +%s"), 10, 64))(t), 0)).Abs() < time.Minute
	})
}
