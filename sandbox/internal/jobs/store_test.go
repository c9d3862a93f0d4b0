package jobs

import (
	"fmt"
	"io"
	"os"
	"strings"
	"testing"

	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/guest"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func open(t *testing.T, dir string) *Store {
	s, err := Open(dir, nil)
	check(t, err)
	return s
}

func begin(t *testing.T, s *Store, id, kind string) *Job {
	j := s.New(types.Job{ID: id, Kind: kind, Branches: make([]types.JobBranch, 1)}, "")
	check(t, j.Begin())
	return j
}

func TestManyJobsOfOneSortDisplaceOnlyTheirOwn(t *testing.T) {
	s := open(t, t.TempDir())
	long := begin(t, s, "long", types.CommandJob)
	check(t, begin(t, s, "explore", types.ExploreJob).End(types.JobDone, &types.ExploreResult{Parent: "web"}, nil))
	for i := range maxEnded + 5 {
		check(t, begin(t, s, fmt.Sprintf("c%03d", i), types.CommandJob).End(types.JobDone, nil, nil))
	}
	if err := s.Remove(long); fault.CodeOf(err) != fault.WrongState {
		t.Errorf("removing a running job gave %v", err)
	}
	check(t, long.End(types.JobDone, nil, nil))
	check(t, s.Trim())
	s = open(t, s.dir)
	for id, want := range map[string]fault.Code{"lo": "", "c005": fault.NotFound, "c006": "", "c": fault.Invalid} {
		if _, err := s.Find(id); fault.CodeOf(err) != want {
			t.Errorf("%s gave %v", id, err)
		}
	}
	if j, err := s.Find("explore"); err != nil || j.Describe().Result.Parent != "web" {
		t.Errorf("got %v", err)
	}
}

func TestFewerDelegatedJobsAreKept(t *testing.T) {
	s := open(t, t.TempDir())
	for i := range 2 * (maxDelegated + 3) {
		one := make([]types.JobBranch, 1)
		j := s.New(types.Job{ID: fmt.Sprint(i), Kind: types.ExploreJob, Branches: one, Delegated: i%2 == 0}, "")
		check(t, j.Begin())
		check(t, j.End(types.JobDone, nil, nil))
	}
	if check(t, s.Trim()); len(s.All()) != 2*maxDelegated+3 {
		t.Errorf("%d jobs are left", len(s.All()))
	}
}

func TestOutputGoesOnAfterASuspensionAndAGapIsNoted(t *testing.T) {
	s := open(t, t.TempDir())
	j := begin(t, s, "a", types.CommandJob)
	stdout, _ := j.Command(0).Writers()
	fmt.Fprint(stdout, "one\n")
	check(t, j.Suspend())
	j = open(t, s.dir).Running()[0]
	if got := j.Command(0).Received(); got != (guest.Position{Stdout: 4}) || j.Summary().LastLine != "one" {
		t.Errorf("got %v and %+v", got, j.Summary())
	}
	j.Command(0).Seek(guest.Position{Stdout: 11})
	stdout, _ = j.Command(0).Writers()
	fmt.Fprint(stdout, "two\n")
	check(t, j.End(types.JobDone, nil, nil))
	var both strings.Builder
	check(t, j.Command(0).Replay(t.Context(), true, &both, &both))
	if want := "one\n\nkosa8: 7 bytes of output were missed here\ntwo\n"; both.String() != want {
		t.Errorf("got %q", both.String())
	}
}

func TestAPatchIsKeptWholeOrNotAtAll(t *testing.T) {
	c := begin(t, open(t, t.TempDir()), "a", types.ExploreJob).Command(0)
	err := c.KeepPatch(func(w io.Writer) error {
		_, err := w.Write(make([]byte, maxPatch+1))
		return err
	})
	if err == nil || fault.CodeOf(c.Patch(io.Discard)) != fault.NotFound {
		t.Errorf("got %v", err)
	}
}

func TestADamagedJobIsListedAndANewerOneRefused(t *testing.T) {
	s := open(t, t.TempDir())
	record := begin(t, s, "a", types.ExploreJob).path(recordName)
	check(t, os.WriteFile(record, nil, 0o600))
	if about := open(t, s.dir).All()[0].Describe(); about.State != types.JobLost ||
		!strings.Contains(about.Error, "damaged") {
		t.Errorf("got %+v", about)
	}
	check(t, os.WriteFile(record, []byte(`{"version":2}`), 0o600))
	if _, err := Open(s.dir, nil); fault.CodeOf(err) != fault.Incompatible {
		t.Errorf("got %v", err)
	}
}
