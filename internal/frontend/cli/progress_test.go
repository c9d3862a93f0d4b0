package cli

import (
	"bufio"
	"io"
	"strings"
	"testing"

	"github.com/creack/pty"

	"github.com/kosa8-vmm/kosa8/client"
)

func TestBarsAreDrawnAndThenErased(t *testing.T) {
	t.Setenv("TERM", "xterm")
	master, slave, err := pty.Open()
	if err != nil {
		t.Fatal(err)
	}
	defer master.Close()
	if err := pty.Setsize(master, &pty.Winsize{Rows: 24, Cols: 100}); err != nil {
		t.Fatal(err)
	}
	bars := (&app{Streams: Streams{Stderr: slave}}).transfers()
	bars.update(client.Progress{ID: "sha256:0123456789abcdef", Stage: "downloading", Done: 1 << 20, Total: 2 << 20})
	screen := bufio.NewReader(master)
	if row, _ := screen.ReadString(
		'\n',
	); !strings.Contains(row, "0123456789ab downloading") || !strings.Contains(row, "=>-") ||
		!strings.Contains(row, "1MiB of 2MiB") {
		t.Errorf("the row is %q", row)
	}
	go func() {
		bars.close()
		bars.update(client.Progress{ID: "late", Stage: "done"})
		slave.Close()
	}()
	const upAndErase = "\x1b[1A\x1b[J"
	if rest, _ := io.ReadAll(screen); !strings.HasSuffix(string(rest), upAndErase) {
		t.Errorf("the terminal is left with %q", rest)
	}
}
