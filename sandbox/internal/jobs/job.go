package jobs

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/atomicfile"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/guest"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/records"
)

// The documents in a job's folder.
const (
	recordName = "job.json"
	resultName = "result.json"
	// PlanName holds what it takes to carry the job on. It has the environment, and so goes when the job ends.
	PlanName = "plan.json"
)

// ErrCanceled is why the context of a canceled job or branch has ended.
var ErrCanceled = fault.New(fault.Canceled, "canceled")

// A record is a job without its result.
type record struct {
	types.Job
	SandboxID string           `json:"sandbox_id"`
	Canceled  bool             `json:"canceled,omitempty"` // as a whole
	Received  []guest.Position `json:"received,omitempty"` // by each command, while the job runs
	Dropped   []int            `json:"dropped,omitempty"`  // the branches that were canceled, from 0
}

// A Job is one explore or detached command. Its commands are numbered from 0, and an explore has one for each branch.
type Job struct {
	store    *Store
	id       string
	created  time.Time
	commands []*Command

	saving sync.Mutex // held while the record is written

	mu      sync.Mutex
	record  record        // never changes once the job has ended
	changed chan struct{} // closed and replaced at each change
}

func (j *Job) init() *Job {
	r := &j.record
	j.created, j.changed = r.Created, make(chan struct{})
	for i := range max(1, len(r.Branches)) {
		c := newCommand(j, i)
		if i < len(r.Received) {
			c.received = r.Received[i]
		}
		if r.Canceled || slices.Contains(r.Dropped, i) {
			c.cancel(ErrCanceled)
		}
		j.commands = append(j.commands, c)
	}
	return j
}

// ID returns the job's id.
func (j *Job) ID() string { return j.id }

// SandboxID returns the id of the sandbox that the job acts on.
func (j *Job) SandboxID() string { return j.record.SandboxID }

// Detached reports whether the job outlives its caller.
func (j *Job) Detached() bool { return j.record.Detached }

// Delegated reports whether the job's caller runs its branches elsewhere.
func (j *Job) Delegated() bool { return j.record.Delegated }

// Command returns one of the job's commands.
func (j *Job) Command(i int) *Command { return j.commands[i] }

// Ended reports whether the job's state is final.
func (j *Job) Ended() bool {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.record.State != types.JobRunning
}

// Begin stores the job and lists it. If it cannot be stored, it is listed all the same.
func (j *Job) Begin() error {
	j.store.mu.Lock()
	j.store.jobs[j.id] = j
	j.store.mu.Unlock()
	return j.Save()
}

// Discard undoes Begin.
func (j *Job) Discard() error {
	j.Update(func(about *types.Job) { about.State = types.JobCanceled })
	j.closeLogs()
	return j.store.drop(j)
}

// Summary describes the job without its result.
func (j *Job) Summary() types.Job { return j.current().Job }

func (j *Job) current() record {
	j.mu.Lock()
	r := j.record
	r.Branches = slices.Clone(r.Branches)
	j.mu.Unlock()
	if r.State != types.JobRunning {
		return r
	}
	r.Received = nil
	for i, c := range j.commands {
		line := &r.LastLine
		if r.Kind == types.ExploreJob {
			line = &r.Branches[i].LastLine
		}
		if last := c.lastLine(); last != "" {
			*line = last
		}
		r.Received = append(r.Received, c.Received())
	}
	return r
}

// Describe is Summary with the result.
func (j *Job) Describe() types.Job {
	about := j.Summary()
	if about.Kind == types.ExploreJob && about.State != types.JobRunning {
		err := j.Read(resultName, &about.Result)
		if err != nil && about.Error == "" {
			about.Error = "its result cannot be read: " + err.Error()
		}
	}
	return about
}

// Update changes the description of a running job, in memory only.
func (j *Job) Update(change func(*types.Job)) {
	j.change(func(r *record) { change(&r.Job) })
}

func (j *Job) change(change func(*record)) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.record.State == types.JobRunning {
		change(&j.record)
		close(j.changed)
		j.changed = make(chan struct{})
	}
}

// Await waits until the job has ended, or until done is true of it.
func (j *Job) Await(ctx context.Context, done func(*types.Job) bool) error {
	for {
		j.mu.Lock()
		over, changed := j.record.State != types.JobRunning || done != nil && done(&j.record.Job), j.changed
		j.mu.Unlock()
		if over {
			return nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return fault.Cause(ctx)
		}
	}
}

// Cancel ends the context of every command.
func (j *Job) Cancel() {
	j.change(func(r *record) { r.Canceled = true })
	for _, c := range j.commands {
		c.cancel(ErrCanceled)
	}
}

// Canceled reports whether Cancel has been called.
func (j *Job) Canceled() bool {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.record.Canceled
}

// Save stores the description of a running job.
func (j *Job) Save() error {
	j.saving.Lock()
	defer j.saving.Unlock()
	if r := j.current(); r.State == types.JobRunning {
		return j.Write(recordName, r)
	}
	return nil
}

// Suspend stores a running job for the next Open, and closes its logs.
func (j *Job) Suspend() error {
	j.closeLogs()
	return j.Save()
}

// End gives the job its final state, whether or not that can be stored. finish may add to its description.
func (j *Job) End(state string, result *types.ExploreResult, finish func(*types.Job)) (err error) {
	j.closeLogs()
	j.saving.Lock()
	defer j.saving.Unlock()
	final := j.current()
	final.State, final.Finished, final.Received, final.Dropped = state, time.Now(), nil, nil
	if finish != nil {
		finish(&final.Job)
	}
	if result != nil {
		err = j.Write(resultName, result)
	}
	if err = errors.Join(err, j.Write(recordName, final)); err == nil && j.Detached() {
		_ = os.Remove(j.path(PlanName)) // a command has none
	}
	j.change(func(r *record) {
		r.State, r.Finished, r.Error, r.Exit = final.State, final.Finished, final.Error, final.Exit
		r.LastLine, r.Branches = final.LastLine, final.Branches
	})
	return err
}

func (j *Job) closeLogs() {
	for _, c := range j.commands {
		c.Close()
	}
}

// A document is how each file of a job is stored.
type document struct {
	Version int `json:"version"`
	Content any `json:"content"`
}

// Write stores a document. Only a detached explore waits for the disk: the others' callers are waiting too.
func (j *Job) Write(name string, content any) error {
	data, err := json.Marshal(document{records.Version, content})
	if err == nil {
		err = os.MkdirAll(j.path(), 0o700)
	}
	if err != nil {
		return err
	}
	if !j.Detached() || j.record.Kind != types.ExploreJob {
		return atomicfile.WriteNoSync(j.path(name), data)
	}
	return errors.Join(atomicfile.Write(j.path(name), data), atomicfile.SyncDir(j.store.dir))
}

// Read undoes Write.
func (j *Job) Read(name string, into any) error {
	data, err := os.ReadFile(j.path(name))
	if err != nil {
		return err
	}
	return records.Decode(fmt.Sprintf("%s of job %s", name, j.id), data, &document{Content: into})
}

// TaskID names one of a job's commands in a guest, whose forks may have others.
func (j *Job) TaskID(n uint8) uint64 {
	id, _ := strconv.ParseUint(j.id, 16, 56)
	return id<<8 | uint64(n)
}
