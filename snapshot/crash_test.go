package snapshot

import (
	"bufio"
	"bytes"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"syscall"
	"testing"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

type state = map[string][]byte

// A step changes a store, and says what it then holds.
type step struct {
	do    func(*Store) error
	after state
}

// script makes each kind of change to a store.
func script(t *testing.T) []step {
	a := noise(1, 90)
	b, c, d := everyOther(a, 2), everyOther(a, 3), noise(4, 3)
	other := open(t, t.TempDir())
	save(t, other, "d", d)
	export := exported(t, other, "d")
	return []step{
		{func(s *Store) error { _, err := s.Save(ctx, named("a"), holding(dense(a))); return err }, state{"a": a}},
		{
			func(s *Store) error { _, err := s.Save(ctx, named("b"), holding(dense(b))); return err },
			state{"a": a, "b": b},
		},
		{
			func(s *Store) error { _, err := s.Replace(ctx, named("b"), holding(dense(c))); return err },
			state{"a": a, "b": c},
		},
		{func(s *Store) error { return s.Remove(named("a")) }, state{"b": c}},
		{func(s *Store) error { return s.Collect(ctx) }, state{"b": c}},
		{func(s *Store) error {
			_, err := s.Import(ctx, named("d"), bytes.NewReader(export), ImportOptions{})
			return err
		}, state{"b": c, "d": d}},
		{func(s *Store) error { return s.Remove(named("b")) }, state{"d": d}},
	}
}

func readState(t tester, s *Store) state {
	t.Helper()
	got := state{}
	for _, info := range s.List(Snapshots) {
		n := get(t, s, info.Name)
		stream, err := n.Stream("ram")
		must(t, err)
		w := &target{data: make([]byte, stream.Size())}
		must(t, n.Load(ctx, "ram", w, nil))
		must(t, n.Close())
		got[info.Name] = w.data
	}
	return got
}

func same(a, b state) bool { return maps.EqualFunc(a, b, bytes.Equal) }

// A killed process leaves the folder as it is at that moment, so a copy stands for a crash.
func TestCrashBeforeEveryChange(t *testing.T) {
	s := open(t, t.TempDir())
	s.packPages = 80
	var before state
	for i, step := range script(t) {
		crashes := 0
		s.folder.before = func(change string) error {
			crashes++
			dir := t.TempDir()
			must(t, os.CopyFS(dir, os.DirFS(s.folder.dir)))
			recovered := open(t, dir)
			must(t, recovered.Collect(ctx))
			if got := readState(t, recovered); !same(got, before) && !same(got, step.after) {
				t.Errorf("a crash in step %d before a %s leaves neither the old contents nor the new", i, change)
			}
			removeAll(t, recovered)
			return nil
		}
		must(t, step.do(s))
		if before = step.after; crashes == 0 || !same(readState(t, s), before) {
			t.Fatalf("step %d went wrong after %d changes", i, crashes)
		}
	}
}

func TestFullDiskAtEveryChange(t *testing.T) {
	steps := script(t)
	s := open(t, t.TempDir())
	s.packPages = 80
	var before state
	for i, step := range steps {
		start := t.TempDir()
		must(t, os.CopyFS(start, os.DirFS(s.folder.dir)))
		for room := 0; failsOnFullDisk(t, start, room, before, step); room++ {
			if room > 100 {
				t.Fatalf("step %d never succeeds", i)
			}
		}
		must(t, step.do(s))
		before = step.after
	}
}

// failsOnFullDisk runs a step on a copy of dir that has room for only so many changes.
func failsOnFullDisk(t *testing.T, dir string, room int, before state, step step) bool {
	clone := t.TempDir()
	must(t, os.CopyFS(clone, os.DirFS(dir)))
	s := open(t, clone)
	s.packPages = 80
	_, sizeBefore := usage(t, clone)
	s.folder.before = func(change string) error {
		if change == "remove" {
			return nil
		}
		if room--; room < 0 {
			return syscall.ENOSPC
		}
		return nil
	}
	err := step.do(s)
	if room >= 0 {
		must(t, err)
		return false
	}
	wantCode(t, err, fault.Exhausted, "no space")
	s.folder.before = nil
	// Only a replacement or removal can take effect and yet fail, at its last sync.
	if got := readState(t, s); same(got, before) {
		if _, size := usage(t, clone); size > sizeBefore {
			t.Errorf("a failure left %d bytes behind", size-sizeBefore)
		}
		must(t, step.do(s))
	} else if len(got) > len(before) {
		t.Errorf("a failed save is listed")
	}
	if !same(readState(t, s), step.after) {
		t.Errorf("wrong contents after %v", err)
	}
	removeAll(t, s)
	return true
}

const victimVariable = "KOSA8_TEST_SNAPSHOT_VICTIM"

func victimData(round byte) []byte { return everyOther(noise(round/3, 100), round+100) }

// saveUntilKilled prints the number of each round that it has committed.
func saveUntilKilled(dir string) {
	s, err := Open(dir)
	for round := byte(0); err == nil; round++ {
		contents := holding(dense(victimData(round)))
		contents.Blobs["round"] = []byte{round}
		if _, err = s.Replace(ctx, named("a"), contents); err == nil {
			fmt.Println(round)
			err = s.Collect(ctx)
		}
	}
	panic(err)
}

func TestKilledProcessLosesNothingCommitted(t *testing.T) {
	dir := t.TempDir()
	for i := range 20 {
		victim := exec.Command(os.Args[0])
		victim.Env, victim.Stderr = append(os.Environ(), victimVariable+"="+dir), os.Stderr
		pipe, err := victim.StdoutPipe()
		must(t, err)
		must(t, victim.Start())
		out := bufio.NewReader(pipe)
		var committed byte
		_, err = fmt.Fscanln(out, &committed)
		time.Sleep(time.Duration(i) * 700 * time.Microsecond) // moves the kill through the next rounds
		must(t, victim.Process.Kill())
		must(t, err)
		for err == nil {
			_, err = fmt.Fscanln(out, &committed)
		}
		if _ = victim.Wait(); victim.ProcessState.Exited() {
			t.Fatal("the process ended by itself")
		}
		s := open(t, dir)
		n := get(t, s, "a")
		round := n.Blob("round")[0]
		if round-committed > 1 {
			t.Fatalf("round %d was committed, but the store has round %d", committed, round)
		}
		wantLoad(t, n, nil, nil, victimData(round))
		must(t, n.Close())
		must(t, s.Close())
	}
	removeAll(t, open(t, dir))
}
