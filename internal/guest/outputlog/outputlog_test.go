package outputlog

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/kosa8-vmm/kosa8/internal/guest/agentproto"
)

func say(l *Log, text string) {
	_, _ = io.WriteString(agentproto.NewConn(nil, l).Writer(agentproto.Data), text)
}

func logText(t *testing.T, l *Log, follow bool) string {
	var wire bytes.Buffer
	err := errors.Join(l.Send(&wire, follow, nil), agentproto.NewConn(nil, &wire).Send(agentproto.End, nil))
	text, readErr := io.ReadAll(agentproto.NewConn(&wire, nil).Reader())
	if err != nil || readErr != nil {
		t.Error(err, readErr)
	}
	return string(text)
}

func TestLogKeepsItsEndAndFollowersMissNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := Load(t.TempDir())
		l.segmentSize = 100
		l.Open()
		followed := make(chan string)
		go func() { followed <- logText(t, l, true) }()
		all := ""
		for i := range 95 {
			line := fmt.Sprintf("%04d\n", i)
			all += line
			if say(l, line); i%7 == 0 {
				synctest.Wait()
			}
		}
		l.Close()
		if got := <-followed; got != all {
			t.Errorf("the follower got %q", got)
		}
		files, _ := os.ReadDir(l.dir)
		if got := logText(t, Load(l.dir), false); len(got) != 15*5 || !strings.HasSuffix(all, got) ||
			len(files) != 2 {
			t.Errorf("%d files hold %q", len(files), got)
		}
	})
}

func TestLogSurvivesATornFrame(t *testing.T) {
	l := Load(t.TempDir())
	l.Open()
	say(l, "whole ")
	say(l, "torn")
	l.Close()
	if err := os.Truncate(l.path(0), l.size-1); err != nil {
		t.Fatal(err)
	}
	l = Load(l.dir)
	l.Open()
	defer l.Close()
	if say(l, "next"); logText(t, l, false) != "whole next" {
		t.Errorf("got %q", logText(t, l, false))
	}
}
