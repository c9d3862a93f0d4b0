// Package jobs keeps what explores and detached commands have done: their state, output, patches and results.
//
// Each job has a folder. job.json describes it, and its other documents belong to whoever runs it.
//
// Lock order: Store.mu, then Job.saving, then Job.mu.
package jobs

import (
	"cmp"
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/atomicfile"
	"github.com/kosa8-vmm/kosa8/internal/base/diskroom"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// maxEnded is how many ended jobs of each sort stay. Many quick ones of one sort then never displace another's.
const maxEnded = 100

// maxDelegated takes its place for jobs that may have thousands of branches.
const maxDelegated = 10

// A Store is the jobs of a home.
type Store struct {
	dir  string
	room *diskroom.Guard

	mu   sync.Mutex
	jobs map[string]*Job
}

// Open reads the jobs in a folder, which need not exist. Those that were running still are: see Running.
func Open(dir string, room *diskroom.Guard) (*Store, error) {
	s := &Store{dir: dir, room: room, jobs: map[string]*Job{}}
	entries, err := os.ReadDir(dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	for _, entry := range entries {
		if !entry.IsDir() {
			continue
		}
		j := &Job{store: s, id: entry.Name()}
		switch err := j.Read(recordName, &j.record); {
		case errors.Is(err, fs.ErrNotExist): // it was being made or removed
			_ = os.RemoveAll(j.path())
			continue
		case fault.CodeOf(err) == fault.Incompatible:
			return nil, err
		case err != nil:
			j.record = record{
				Job: types.Job{ID: j.id, Kind: types.CommandJob, State: types.JobLost, Error: err.Error()},
			}
		}
		_ = atomicfile.Clean(j.path())
		s.jobs[j.id] = j.init()
	}
	return s, nil
}

// New returns a running job that is not yet listed or stored: see Job.Begin. sandboxID is the sandbox that it acts on.
func (s *Store) New(about types.Job, sandboxID string) *Job {
	about.State, about.Created = types.JobRunning, time.Now()
	j := &Job{store: s, id: about.ID, record: record{Job: about, SandboxID: sandboxID}}
	return j.init()
}

// Find returns the job that has an id, or the only one whose id starts so.
func (s *Store) Find(id string) (*Job, error) {
	matches := slices.DeleteFunc(s.All(), func(j *Job) bool { return id == "" || !strings.HasPrefix(j.id, id) })
	switch len(matches) {
	case 0:
		return nil, fault.New(fault.NotFound, "no job has the id %.100q", id)
	case 1:
		return matches[0], nil
	}
	return nil, fault.New(fault.Invalid, "%d jobs have an id that starts with %q; give more of it", len(matches), id)
}

// All returns every job, oldest first.
func (s *Store) All() []*Job {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.SortedFunc(maps.Values(s.jobs), func(a, b *Job) int {
		return cmp.Or(a.created.Compare(b.created), cmp.Compare(a.id, b.id))
	})
}

// Running returns the jobs that have not ended, oldest first.
func (s *Store) Running() []*Job { return slices.DeleteFunc(s.All(), (*Job).Ended) }

// Remove deletes a job that has ended.
func (s *Store) Remove(j *Job) error {
	if !j.Ended() {
		return fault.New(fault.WrongState, "job %s is running; cancel it first", j.id)
	}
	return s.drop(j)
}

func (s *Store) drop(j *Job) error {
	s.mu.Lock()
	delete(s.jobs, j.id)
	s.mu.Unlock()
	// The record goes first, so that a crash cannot bring back a job with half its files.
	if err := os.Remove(j.path(recordName)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return os.RemoveAll(j.path())
}

// Trim deletes the jobs that ended longest ago, of each sort that has too many.
func (s *Store) Trim() (err error) {
	type sort struct {
		kind                string
		detached, delegated bool
	}
	sorts := map[sort][]*Job{}
	for _, j := range s.All() {
		if j.Ended() {
			key := sort{j.record.Kind, j.record.Detached, j.record.Delegated}
			sorts[key] = append(sorts[key], j)
		}
	}
	for key, ended := range sorts {
		keep := maxEnded
		if key.delegated {
			keep = maxDelegated
		}
		slices.SortStableFunc(ended, func(a, b *Job) int { return a.record.Finished.Compare(b.record.Finished) })
		for _, j := range ended[:max(0, len(ended)-keep)] {
			err = errors.Join(err, s.drop(j))
		}
	}
	return err
}

func (j *Job) path(name ...string) string {
	return filepath.Join(j.store.dir, j.id, filepath.Join(name...))
}
