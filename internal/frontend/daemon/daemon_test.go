package daemon

import (
	"bufio"
	"bytes"
	"encoding/json"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/kosa8-vmm/kosa8/internal/api/wire"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/lockfile"
	"github.com/kosa8-vmm/kosa8/internal/base/version"
	"github.com/kosa8-vmm/kosa8/sandbox"
)

func TestStopFreesTheHomeBeforeItAnswers(t *testing.T) {
	d := start(t, Options{Home: filepath.Join(t.TempDir(), "new")})
	if s := d.status(); !s.Running || s.PID != os.Getpid() || s.Version != version.String() || s.API != 1 ||
		s.Home != d.home ||
		s.Listen != "" {
		t.Errorf("the status is %+v", s)
	}
	must(t, filepath.WalkDir(d.home, func(path string, entry fs.DirEntry, _ error) error {
		if mode := get(entry.Info())(t).Mode(); mode&0o077 != 0 {
			t.Errorf("%s has the mode %v", path, mode)
		}
		return nil
	}))

	d.ask("POST /v1/stop", "").expect(t, "", "{}")
	if _, err := os.Lstat(d.socket()); err == nil {
		t.Error("the socket is still there")
	}
	must(t, get(lockfile.TryAcquire(filepath.Join(d.home, lockName)))(t).Close())
	next := start(t, Options{Home: d.home})
	must(t, d.wait())
	if !next.status().Running {
		t.Error("the old daemon took the new one with it")
	}
}

func TestOneOfManyRacingDaemonsWins(t *testing.T) {
	home := t.TempDir()
	codes := make([]fault.Code, 8)
	var racers sync.WaitGroup
	for i := range codes {
		racers.Go(func() {
			_, err := launch(t, Options{Home: home})
			codes[i] = fault.CodeOf(err)
		})
	}
	racers.Wait()
	counts := map[fault.Code]int{}
	for _, code := range codes {
		counts[code]++
	}
	if counts[""] != 1 || counts[fault.Exists] != len(codes)-1 {
		t.Errorf("the starts ended with %v", counts)
	}
}

func TestWhatIsAtTheSocketsPath(t *testing.T) {
	home := filepath.Join(t.TempDir(), strings.Repeat("long", 50))
	socket := filepath.Join(home, wire.SocketName)
	must(t, os.Mkdir(home, 0o700))

	must(t, os.WriteFile(socket, []byte("precious"), 0o600))
	if _, err := launch(t, Options{Home: home}); fault.CodeOf(err) != fault.WrongState ||
		string(get(os.ReadFile(socket))(t)) != "precious" {
		t.Errorf("with a file there: %v", err)
	}
	must(t, os.Remove(socket))

	proxy := get(wire.ListenSocket(socket))(t)
	if _, err := launch(t, Options{Home: home}); fault.CodeOf(err) != fault.Exists {
		t.Errorf("with a socket that answers: %v", err)
	}
	proxy.Close()
	d := start(t, Options{Home: home})
	if !d.status().Running {
		t.Error("a stale socket was not replaced")
	}

	must(t, os.Remove(socket))
	must(t, d.wait())
	if log := get(
		os.ReadFile(filepath.Join(home, logName)),
	)(
		t,
	); !bytes.Contains(
		log,
		[]byte("the socket was removed"),
	) {
		t.Errorf("the log does not say why the daemon stopped:\n%s", log)
	}
}

func TestHomeThatAProgramEmbeds(t *testing.T) {
	home := t.TempDir()
	m := get(sandbox.Open(sandbox.Options{Home: home}))(t)
	if _, err := launch(t, Options{Home: home}); fault.CodeOf(err) != fault.WrongState {
		t.Errorf("got %v", err)
	}
	must(t, m.Close())
	start(t, Options{Home: home})
}

func TestLogIsJSONAndHoldsNoSecret(t *testing.T) {
	d := start(t, Options{Listen: "127.0.0.1:0", Token: testToken, LogLevel: slog.LevelDebug})
	const secret = "hunter2hunter2"
	d.askTCP("GET /v1/status?token="+testToken, "Authorization: Bearer "+secret).expect(t, fault.Unauthorized, "")
	d.askTCP("GET /v1/"+testToken, "Authorization: Bearer "+testToken).expect(t, fault.Incompatible, "")
	d.ask("POST /v1/sandboxes",
		`{"name":"web","env":["KEY=`+secret+`"],"registry":{"login":{"password":"`+secret+`"}}}`).
		expect(t, fault.Unavailable, "")
	d.ask("POST /v1/sandboxes/web/exec", `{"args":["login","`+secret+`"]}`).expect(t, fault.NotFound, "")
	d.ask("POST /v1/secrets/KEY", `{"value":"`+secret+`","hosts":["api.test"]}`).expect(t, "", "api.test")
	d.ask("POST /v1/secrets/KEY", `{"value":"`+secret+`\u0000"}`).expect(t, fault.Invalid, "")
	d.ask("POST /v1/images/pull", `{"`+secret+`":1}`).expect(t, fault.Invalid, "")
	d.cancel()
	must(t, d.wait())

	log := get(os.ReadFile(filepath.Join(d.home, logName)))(t)
	if bytes.Contains(log, []byte(secret)) || bytes.Contains(log, []byte(testToken)) {
		t.Errorf("a secret was logged:\n%s", log)
	}
	logged := false
	for lines := bufio.NewScanner(bytes.NewReader(log)); lines.Scan(); {
		var entry struct{ Route, Name, Code string }
		must(t, json.Unmarshal(lines.Bytes(), &entry))
		logged = logged || entry.Route == "exec" && entry.Name == "web" && entry.Code == "not_found"
	}
	if !logged {
		t.Errorf("the exec was not logged:\n%s", log)
	}
}

func TestLogRotates(t *testing.T) {
	home := t.TempDir()
	log := filepath.Join(home, logName)
	must(t, os.WriteFile(log, nil, 0o600))
	must(t, os.Truncate(log, logMegabytes<<20))
	start(t, Options{Home: home})
	old := get(filepath.Glob(filepath.Join(home, "daemon-*.log")))(t)
	if size := get(os.Stat(log))(t).Size(); len(old) != 1 || size > 1<<20 {
		t.Errorf("the log has %d bytes, and the old ones are %v", size, old)
	}
}
