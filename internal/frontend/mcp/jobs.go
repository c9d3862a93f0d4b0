package mcp

import (
	"cmp"
	"context"
	"time"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/termtext"
)

const (
	// defaultJobWait is within the minute after which many clients give up.
	defaultJobWait = 50 * time.Second
	maxJobsListed  = 50

	waitHelp = "if it has not ended after this long, leave it running and return its job; " +
		"give 50 for work that may take longer, since many clients give up after 60"
)

// awaitJob describes a job once it has ended, or after a time.
func (s *server) awaitJob(ctx context.Context, id string, patience time.Duration) (client.Job, error) {
	limited, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	job, err := s.client.WaitJob(limited, id)
	if err != nil && limited.Err() != nil && ctx.Err() == nil {
		return s.client.Job(ctx, id)
	}
	return job, err
}

// patience is how long a call may wait before it returns a job, or 0 for no limit.
func (s *server) patience(asked float64) (time.Duration, error) {
	return cmp.Or(seconds(asked), s.MaxWait), types.CheckDuration("wait", seconds(asked))
}

type jobTarget struct {
	Job string `json:"job" jsonschema:"the job's id"`
}

type jobInfo struct {
	Job     string `json:"job"`
	Kind    string `json:"kind" jsonschema:"explore or command"`
	Sandbox string `json:"sandbox"`
	State   string `json:"state" jsonschema:"running, done, canceled or lost"`
	Command string `json:"command,omitempty"`
	Error   string `json:"error,omitempty" jsonschema:"what was lost"`
}

func describeJob(j client.Job) jobInfo {
	return jobInfo{j.ID, j.Kind, j.Sandbox, j.State, j.Command, shorten(j.Error, maxMessage)}
}

type jobsInput struct {
	Name string `json:"name,omitempty" jsonschema:"list only this sandbox's"`
}

type jobsOutput struct {
	Jobs      []jobInfo `json:"jobs" jsonschema:"oldest first"`
	Truncated bool      `json:"truncated" jsonschema:"only the newest 50 are listed"`
}

func (s *server) jobs(ctx context.Context, _ *reporter, in jobsInput) (jobsOutput, error) {
	all, err := s.client.Jobs(ctx)
	list := []jobInfo{}
	for _, job := range all {
		if in.Name == "" || job.Sandbox == in.Name {
			list = append(list, describeJob(job))
		}
	}
	return jobsOutput{list[max(0, len(list)-maxJobsListed):], len(list) > maxJobsListed}, err
}

type waitInput struct {
	jobTarget
	Wait float64 `json:"wait_seconds,omitempty" jsonschema:"return after this long even if it is running; default 50"`
}

type branchProgress struct {
	Name     string `json:"name"`
	Label    string `json:"label"`
	State    string `json:"state" jsonschema:"waiting, running, scoring, or how it ended"`
	LastLine string `json:"last_line"`
}

type jobOutput struct {
	jobInfo
	Progress []branchProgress `json:"progress,omitempty" jsonschema:"of an explore that is running"`
	Explore  *exploreOutput   `json:"explore,omitempty" jsonschema:"the result of an explore that has ended"`
	Exec     *execOutput      `json:"exec,omitempty" jsonschema:"a command's output so far, and how it ended"`
}

func (s *server) waitJob(ctx context.Context, _ *reporter, in waitInput) (jobOutput, error) {
	patience, err := s.patience(in.Wait)
	if err != nil {
		return jobOutput{}, err
	}
	job, err := s.awaitJob(ctx, in.Job, cmp.Or(patience, defaultJobWait))
	if err != nil {
		return jobOutput{}, err
	}
	return s.reportJob(ctx, job)
}

func (s *server) reportJob(ctx context.Context, job client.Job) (jobOutput, error) {
	out := jobOutput{jobInfo: describeJob(job)}
	switch {
	case job.Kind == types.CommandJob:
		exec, err := s.commandOutput(ctx, job, defaultOutput)
		out.Exec = &exec
		return out, err
	case job.Result != nil:
		out.Explore = new(summarizeAll(job.Result))
		return out, nil
	}
	for _, b := range job.Branches {
		line := shorten(b.LastLine, maxChanges/len(job.Branches))
		out.Progress = append(out.Progress, branchProgress{b.Name, b.Label, cmp.Or(b.Verdict, b.State), line})
	}
	return out, nil
}

type branchInput struct {
	jobTarget
	Branch string `json:"branch,omitempty" jsonschema:"one branch of an explore: its name, label or index"`
}

func (s *server) cancelJob(ctx context.Context, _ *reporter, in branchInput) (jobOutput, error) {
	job, err := s.client.Job(ctx, in.Job)
	if err == nil {
		// A branch has its parent's rules, and may have outlived it.
		if err = s.checkConfined(ctx, job.Sandbox); fault.CodeOf(err) == fault.NotFound && len(job.Branches) > 0 {
			err = s.checkConfined(ctx, job.Branches[0].Name)
		}
	}
	if err == nil {
		job, err = s.client.CancelJob(ctx, in.Job, in.Branch)
	}
	if err != nil {
		return jobOutput{}, err
	}
	return s.reportJob(ctx, job)
}

type logsInput struct {
	branchInput
	Patch    bool `json:"patch,omitempty" jsonschema:"return the branch's patch instead, which outlasts the branch"`
	MaxBytes int  `json:"max_bytes,omitempty" jsonschema:"default 16384, at most 262144"`
}

type logsOutput struct {
	Text      string `json:"text" jsonschema:"the end of stdout and stderr together, or the start of the patch"`
	Truncated bool   `json:"truncated"`
}

func (s *server) jobLogs(ctx context.Context, _ *reporter, in logsInput) (logsOutput, error) {
	limit, err := outputLimit(in.MaxBytes)
	if err != nil {
		return logsOutput{}, err
	}
	if in.Patch {
		part := &window{limit: limit}
		if err := s.client.JobPatch(ctx, in.Job, in.Branch, part); err != nil && !part.full {
			return logsOutput{}, err
		}
		return logsOutput{string(wholeCharacters(part.data)), part.full}, nil
	}
	both := termtext.NewTail(limit)
	err = s.client.JobLogs(ctx, in.Job, client.JobLogOptions{Branch: in.Branch, Stdout: both, Stderr: both})
	return logsOutput{both.String(), both.Truncated()}, err
}
