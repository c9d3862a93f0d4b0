package space

import (
	"bufio"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

func startSpace(t *testing.T) *Space {
	t.Helper()
	s, err := Start(nil)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(s.Close)
	return s
}

func cloneSpace(t *testing.T, s *Space) *Space {
	t.Helper()
	clone, err := s.Clone()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(clone.Close)
	if err := clone.Run(new(Batch)); err != nil {
		t.Fatal(err)
	}
	return clone
}

func TestSpaceBatchStopsAtAFailureAndNamesIt(t *testing.T) {
	var b Batch
	tried := b.Try("first close", unix.SYS_CLOSE, Int(99))
	b.Call("close the eventfd", unix.SYS_CLOSE, AddEventFD(&b))
	b.Call("second close", unix.SYS_CLOSE, Int(99))
	skipped := b.Call("getppid", unix.SYS_GETPPID)
	err := startSpace(t).Run(&b)
	if !errors.Is(err, unix.EBADF) || !strings.HasPrefix(err.Error(), "second close") || b.Err(tried) == nil ||
		b.Value(skipped) != 0 {
		t.Fatalf("got %v, %v and %d", err, b.Err(tried), b.Value(skipped))
	}
}

func TestCloneHoldsOnlyItsOwnDescriptorsAndMailbox(t *testing.T) {
	parent := startSpace(t)
	var b Batch
	AddEventFD(&b)
	parent.AddThread(&b)
	if err := parent.Run(&b); err != nil {
		t.Fatal(err)
	}
	clone := cloneSpace(t, parent)
	entries, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", clone.pid))
	if err != nil || len(entries) != 2 {
		t.Errorf("it holds %v, and should hold its device and its reply eventfd (%v)", entries, err)
	}
	mailboxes := func(s *Space) (inodes []string) {
		maps, _ := os.ReadFile(fmt.Sprintf("/proc/%d/maps", s.pid))
		for line := range strings.Lines(string(maps)) {
			if strings.Contains(line, mailboxName) {
				inodes = append(inodes, strings.Fields(line)[4])
			}
		}
		return inodes
	}
	if own := mailboxes(clone); len(own) != 1 || slices.Contains(mailboxes(parent), own[0]) {
		t.Errorf("it maps the mailboxes %v, and its parent %v", own, mailboxes(parent))
	}
}

func TestForbiddenCallEndsThatSpaceAlone(t *testing.T) {
	parent := startSpace(t)
	for name, add := range map[string]func(*Batch){
		"open":            func(b *Batch) { b.Try("", unix.SYS_OPENAT, Int(0), b.Put([]byte("/dev/null\x00"))) },
		"another ioctl":   func(b *Batch) { b.Try("", unix.SYS_IOCTL, Int(deviceFD), Int(unix.TIOCGWINSZ)) },
		"executable mmap": func(b *Batch) { b.Try("", unix.SYS_MMAP, Int(0), Int(4096), Int(unix.PROT_EXEC)) },
		"another prctl":   func(b *Batch) { b.Try("", unix.SYS_PRCTL, Int(unix.PR_GET_DUMPABLE)) },
	} {
		clone, b := cloneSpace(t, parent), new(Batch)
		add(b)
		if err := clone.Run(b); !errors.Is(err, errKilled) {
			t.Errorf("%s: got %v", name, err)
		}
	}
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", cloneSpace(t, parent).pid))
	if !strings.Contains(string(status), "NoNewPrivs:\t1") {
		t.Errorf("a space can gain privileges:\n%s", status)
	}
}

func TestSpacesDieWithTheirOwner(t *testing.T) {
	if os.Getenv("KOSA8_TEST_OWN_SPACES") != "" {
		first := startSpace(t)
		fmt.Println(first.pid, cloneSpace(t, cloneSpace(t, first)).pid)
		_, _ = os.Stdin.Read(make([]byte, 1)) // until it is killed
		return
	}
	owner := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
	owner.Env = append(os.Environ(), "KOSA8_TEST_OWN_SPACES=1")
	_, inErr := owner.StdinPipe()
	out, outErr := owner.StdoutPipe()
	if err := errors.Join(inErr, outErr, owner.Start()); err != nil {
		t.Fatal(err)
	}
	var pids [2]int
	_, err := fmt.Fscan(bufio.NewReader(out), &pids[0], &pids[1])
	var watched []unix.PollFd
	for _, pid := range pids {
		fd, openErr := unix.PidfdOpen(pid, 0)
		defer unix.Close(fd)
		err, watched = errors.Join(err, openErr), append(watched, unix.PollFd{Fd: int32(fd), Events: unix.POLLIN})
	}
	if err := errors.Join(err, owner.Process.Kill()); err != nil {
		t.Fatal(err)
	}
	_ = owner.Wait() // it was killed
	for i := range watched {
		ready, err := 0, error(unix.EINTR)
		for errors.Is(err, unix.EINTR) {
			ready, err = unix.Poll(watched[i:i+1], 30_000)
		}
		if ready != 1 {
			_ = unix.PidfdSendSignal(int(watched[i].Fd), unix.SIGKILL, nil, 0)
			t.Errorf("space %d outlived its owner (%v)", pids[i], err)
		}
	}
}

func TestHugePagesAreRefusedWhereTheyAreVast(t *testing.T) {
	if HugePageAdvice(2<<20) != unix.MADV_HUGEPAGE || HugePageAdvice(512<<20) != unix.MADV_NOHUGEPAGE {
		t.Error("the advice does not follow the size")
	}
	page := int64(os.Getpagesize())
	if size := HugePageSize(); size != 0 && size != page*page/8 {
		t.Errorf("a table of %d-byte pages does not map %d bytes", page, size)
	}
}
