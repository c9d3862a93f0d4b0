package types

import (
	"io"
	"strconv"
	"strings"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// The kinds of Job.
const (
	ExploreJob = "explore"
	CommandJob = "command"
)

// The states of a Job.
const (
	JobRunning  = "running"
	JobDone     = "done"
	JobCanceled = "canceled"
	JobLost     = "lost"
)

// The states of a JobBranch.
const (
	BranchWaiting  = "waiting"
	BranchRunning  = "running"
	BranchScoring  = "scoring"
	BranchFinished = "finished"
)

// A Job is an explore or a detached command, with what came of it. Its text may come from a guest, and is not escaped.
type Job struct {
	ID       string    `json:"id"`
	Kind     string    `json:"kind"`    // explore or command
	Sandbox  string    `json:"sandbox"` // its name when the job began
	Detached bool      `json:"detached"`
	State    string    `json:"state"`           // running, done, canceled or lost
	Error    string    `json:"error,omitempty"` // what was lost, or why there is no result
	Created  time.Time `json:"created"`
	Finished time.Time `json:"finished,omitzero"`

	Command  string `json:"command,omitempty"`   // a command's first 200 characters
	LastLine string `json:"last_line,omitempty"` // of its output
	Exit     *Exit  `json:"exit,omitempty"`      // if it has ended by itself

	Branches []JobBranch    `json:"branches,omitempty"` // an explore's, in the candidates' order
	Promote  bool           `json:"promote,omitempty"`  // as asked for
	Result   *ExploreResult `json:"result,omitempty"`   // once it has ended; a list of jobs leaves it out
	// Delegated marks an explore whose branches run on other hosts, as on a cluster.
	Delegated bool `json:"delegated,omitempty"`
}

// A JobBranch says how far one branch of an explore has come.
type JobBranch struct {
	Index    int       `json:"index"` // from 1
	Name     string    `json:"name"`
	Label    string    `json:"label"`
	Variant  string    `json:"variant"`           // the command's first 200 characters
	State    string    `json:"state"`             // waiting, running, scoring or finished
	Verdict  string    `json:"verdict,omitempty"` // once finished: ok, failed, timeout, stopped, canceled or lost
	Started  time.Time `json:"started,omitzero"`
	Finished time.Time `json:"finished,omitzero"`
	LastLine string    `json:"last_line"`
	Keep     bool      `json:"keep,omitempty"` // it was asked to stay, whoever wins
	Node     string    `json:"node,omitempty"` // as in Outcome
}

// Branch finds a branch by its name, its label or its index, in that order. With none given, a job's only one will do.
func (j Job) Branch(key string) (JobBranch, error) {
	if j.Kind != ExploreJob {
		return JobBranch{}, fault.New(fault.Invalid, "job %s is a command, and has no branches", j.ID)
	}
	if key == "" && len(j.Branches) == 1 {
		return j.Branches[0], nil
	} else if key == "" {
		return JobBranch{}, fault.New(fault.Invalid, "job %s has %d branches; name one", j.ID, len(j.Branches))
	}
	for _, keyOf := range []func(JobBranch) string{
		func(b JobBranch) string { return b.Name },
		func(b JobBranch) string { return b.Label },
		func(b JobBranch) string { return strconv.Itoa(b.Index) },
	} {
		var matches []JobBranch
		for _, b := range j.Branches {
			if keyOf(b) == key {
				matches = append(matches, b)
			}
		}
		if len(matches) > 1 {
			return JobBranch{}, fault.New(fault.Invalid,
				"%d branches have the label %q; give a name or an index", len(matches), key)
		} else if len(matches) == 1 {
			return matches[0], nil
		}
	}
	var names []string
	for _, b := range j.Branches {
		names = append(names, b.Name)
	}
	return JobBranch{}, fault.New(fault.NotFound,
		"job %s has no branch with the name, label or index %.100q; it has %.300s",
		j.ID, key, strings.Join(names, ", "))
}

// JobLogOptions say which output of a job to send, and where.
type JobLogOptions struct {
	Branch         string    `json:"branch,omitempty"` // of an explore: a name, label or index
	Follow         bool      `json:"follow,omitempty"` // go on until the command ends
	Stdout, Stderr io.Writer `json:"-"`                // nil discards
}

// Activity is what a sandbox uses of the host.
type Activity struct {
	Info
	Usage Usage `json:"usage"`
	// CPUMS is the time that its CPUs have run since it last started or was rewound. It is 0 where that is unknown.
	CPUMS float64 `json:"cpu_ms"`
}
