//go:build vm

package client_test

import (
	"bufio"
	"bytes"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"testing"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/internal/api/wire"
	"github.com/kosa8-vmm/kosa8/sandbox"
)

func (f *fixture) testChanges(t *testing.T) {
	ctx, host, other := t.Context(), t.TempDir(), t.TempDir()
	box := get(f.web.Fork(ctx, client.ForkOptions{Prefix: "changed"}))(t).Sandboxes[0].Sandbox
	defer func() { must(t, box.Remove(ctx)) }()
	must(t, os.CopyFS(host, os.DirFS(f.project)))
	must(t, os.WriteFile(filepath.Join(host, "synced"), []byte("from the host\n"), 0o644))
	get(box.Sync(ctx, host, client.SyncOptions{}))(t)
	expect(t, box, "cat synced; seq 2 >added", "from the host")
	if got := get(box.Compare(ctx, client.CompareOptions{}))(t); len(got.Files) != 1 || got.LinesAdded != 2 {
		t.Errorf("Compare gave %+v", got)
	}
	get(sandbox.ApplyChanges(f.exportChanges(t, box.Name()), other, false))(t)
	if got := string(get(os.ReadFile(filepath.Join(other, "added")))(t)); got != "1\n2\n" {
		t.Errorf("the exported file holds %q", got)
	}
}

// exportChanges calls a route that package client does not use.
func (f *fixture) exportChanges(t *testing.T, name string) *bytes.Buffer {
	conn := get(wire.DialSocket(t.Context(), filepath.Join(f.options.Home, wire.SocketName)))(t)
	defer conn.Close()
	fmt.Fprintf(conn, "POST /v1/sandboxes/%s/changes HTTP/1.1\r\nHost: localhost\r\n"+
		"Connection: Upgrade\r\nUpgrade: %s\r\n\r\n", name, wire.Protocol)
	reader := bufio.NewReader(conn)
	response, err := http.ReadResponse(reader, nil)
	must(t, err)
	defer response.Body.Close()
	frames, changes := wire.NewConn(reader, conn, wire.MaxResult), new(bytes.Buffer)
	must(t, frames.Send(wire.KindRequest, []byte("{}")))
	for {
		kind, payload, err := frames.Receive()
		switch must(t, err); kind {
		case wire.KindOutput:
			changes.Write(payload)
		case wire.KindResult:
			return changes
		case wire.KindFailure:
			t.Fatal(string(payload))
		}
	}
}
