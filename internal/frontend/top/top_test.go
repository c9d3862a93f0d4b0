package top

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/charmbracelet/x/ansi"
	"golang.org/x/term"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/internal/api/wire"
	"github.com/kosa8-vmm/kosa8/internal/dev/testterm"
)

// hostile would set the title, write the clipboard, clear the screen, ring, and turn the text round.
const hostile = "\x1b]0;owned\a\x1b]52;c;b3duZWQ=\a\x1b[2J\x9b2J\a\u202e\r"

func sample(branches int) Sample {
	start := time.Now().Add(-90 * time.Minute)
	s := Sample{Time: time.Now(), Jobs: []client.Job{{ID: "0123456789ab", Kind: "explore", State: "running"}}}
	add := func(info client.Info) {
		info.ID, info.State, info.Created = info.Name, "running", start
		a := client.Activity{Info: info}
		a.Usage.Private, a.Usage.Shared = 3<<20, 400<<20
		s.Sandboxes = append(s.Sandboxes, a)
	}
	add(client.Info{Name: "web"})
	for i := 1; i <= branches; i++ {
		name := fmt.Sprint("web-explore-12345", i)
		add(client.Info{Name: name, Ancestor: "web", Label: fmt.Sprint("案", i), Job: s.Jobs[0].ID})
		s.Jobs[0].Branches = append(s.Jobs[0].Branches, client.JobBranch{
			Index:    i,
			Name:     name,
			State:    "running",
			Started:  start,
			LastLine: "step 7" + hostile + strings.Repeat("長", 90),
		})
	}
	return s
}

// show runs top against a fake daemon, which reports each change that it is asked for.
func show(t *testing.T, s Sample, columns, rows int) (_ *testterm.Terminal, asked <-chan string) {
	changes := make(chan string, 10)
	daemon := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		answer := map[string]any{wire.Activity.Path: s.Sandboxes, wire.Jobs.Path: s.Jobs}[r.URL.Path]
		if r.Header.Get("Upgrade") != "" {
			conn, buffered, _ := http.NewResponseController(w).Hijack()
			defer conn.Close()
			fmt.Fprint(conn, "HTTP/1.1 101 Switching Protocols\r\n\r\n")
			frames := wire.NewConn(buffered, conn, wire.MaxRequest)
			_, _, _ = frames.Receive()
			_ = frames.Send(
				wire.KindOutput,
				[]byte("first\n"+strings.Repeat("+x"+hostile+"y\n", 99)+"last of "+r.URL.Path),
			)
			_ = frames.SendJSON(wire.KindResult, wire.None{})
			return
		} else if answer == nil {
			body, _ := io.ReadAll(r.Body)
			changes <- r.URL.Path + " " + string(body)
		}
		_ = json.NewEncoder(w).Encode(answer)
	}))
	t.Cleanup(daemon.Close)
	t.Setenv("TERM", "xterm-256color")
	c, err := client.New(client.Options{Host: daemon.URL, Token: "unchecked by the fake"})
	if err != nil {
		t.Fatal(err)
	}
	screen, ended := testterm.Open(t, columns, rows), make(chan error)
	modes, _ := term.GetState(int(screen.Device.Fd()))
	go func() { ended <- Run(t.Context(), c, s, screen.Device, screen.Device) }()
	t.Cleanup(func() {
		if err := <-ended; err != nil && !errors.Is(err, context.Canceled) {
			t.Error(err)
		}
		if after, _ := term.GetState(int(screen.Device.Fd())); *after != *modes {
			t.Error("the terminal's modes were not restored")
		}
		for _, control := range []string{"\x1b]0;owned", "\x1b]52", "\u009b", "\u202e"} {
			if strings.Contains(screen.Raw(), control) {
				t.Errorf("%q reached the terminal", control)
			}
		}
	})
	return screen, changes
}

const down, end, home = "\x1b[B", "\x1b[F", "\x1b[H"

func TestEverySizeShowsTheTreeAndReachesEveryRow(t *testing.T) {
	for _, size := range []struct {
		columns, rows int
		headings      string
	}{
		{200, 50, "NAME +LABEL +STATE +TIME +CPU +PRIVATE +SHARED +OUTPUT"},
		{80, 24, "NAME +LABEL +STATE +TIME +CPU +PRIVATE +SHARED +OUTPUT"},
		{72, 24, "NAME +LABEL +STATE +TIME +CPU +PRIVATE +OUTPUT"},
		{40, 10, "NAME +LABEL +STATE"},
		{24, 4, "NAME +LABEL +STATE"},
	} {
		t.Run(fmt.Sprint(size.columns, "x", size.rows), func(t *testing.T) {
			screen, _ := show(t, sample(60), size.columns, size.rows)
			screen.Await(`\Akosa8 .*\n` + size.headings + "\nweb +running")
			screen.Type(end)
			screen.Await(`\Akosa8 .*\nNAME(?s:.*)4560 +案60 +running.*\n↑↓ select`)
		})
	}
}

func TestKeys(t *testing.T) {
	screen, asked := show(t, sample(3), 120, 12)
	screen.Await(`^├─ web-explore-123451 +案1 +running +1h30 +- +3 ?Mi?B? +400 ?Mi?B? +step 7`)
	screen.Type("l")
	screen.Await("web is no branch")
	screen.Type(down + down + "l")
	screen.Await(`\Alog of web-explore-123452(?s:.*)last of /v1/jobs/0123456789ab/logs`)
	screen.Type(home)
	screen.Await(`^first$`)
	screen.Type("qd")
	screen.Await(`\Adiff of web-explore-123452\nfirst\n\+x`)
	screen.Type("qc")
	screen.Await(`cancel web-explore-123452\? y/n`)
	screen.Type("nk")
	screen.Await("keeping web-explore-123452")
	screen.Type("cy")
	screen.Await("canceled web-explore-123452")
	for _, verb := range []string{"keep", "cancel"} {
		if got, want := <-asked, `/v1/jobs/0123456789ab/`+verb+` {"branch":"web-explore-123452"}`; got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
	screen.Resize(44, 6)
	if err := syscall.Kill(os.Getpid(), syscall.SIGWINCH); err != nil {
		t.Fatal(err)
	}
	screen.Await(`^NAME +LABEL +STATE +TIME$`)
}

func TestNoLineIsTooWide(t *testing.T) {
	rows := sample(2).rows(Sample{})
	for width := range 130 {
		for _, line := range layOut(rows, width) {
			if ansi.StringWidth(line) > width {
				t.Fatalf("%q is wider than %d", line, width)
			}
		}
	}
}
