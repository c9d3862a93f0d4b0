package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"

	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/guest"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/jobs"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/registry"
)

// maxCommandJobs leaves a sandbox enough connections for its other commands.
const maxCommandJobs = 128

const (
	tooManyJobsWarning = "the sandbox has too many running jobs, so this command is none, and its output is dropped"
	oldAgentWarning    = "the command is no job, and its output is dropped, since the guest's agent is from an older " +
		"release; stop and start the sandbox to give it the current one"
)

// spawnDetached starts a command as a job. Its process ends as soon as it has started.
func (s *sandbox) spawnDetached(ctx context.Context, inst *instance, c Command) (*Process, error) {
	m := s.m
	others := slices.DeleteFunc(m.jobs.Running(), func(j *jobs.Job) bool { return j.SandboxID() != s.id })
	if len(others) >= maxCommandJobs {
		process, err := inst.spawn(ctx, s.Name(), c, guest.Task{}, func() {})
		if err != nil {
			return nil, err
		}
		return withWarning(process, tooManyJobsWarning), nil
	}
	job := m.jobs.New(Job{
		ID: registry.NewID(), Kind: types.CommandJob, Sandbox: s.Name(), Detached: true,
		Command: jobs.Brief(strings.Join(c.Args, " ")),
	}, s.id)
	stderr, started := c.Stderr, make(chan guest.Start, 1)
	begun := false
	task := guest.Task{ID: job.TaskID(0), Started: func(start guest.Start) {
		begun = true
		m.logErr("store a job", job.Begin())
		started <- start
	}}
	c.Stdout, c.Stderr = job.Command(0).Writers()
	// Until it has started, the caller's context governs it.
	leave := context.AfterFunc(ctx, job.Cancel)
	done := m.jobRunners.Add()
	running, err := inst.spawn(job.Command(0).Context(), s.Name(), c, task, func() {})
	if err != nil {
		leave()
		done()
		return nil, fault.Explain(ctx, err)
	}
	var exit Exit
	unstarted := make(chan error, 1)
	go func() {
		defer done()
		var err error
		if exit, err = running.Wait(); begun {
			s.follow(job, inst, exit, err)
			return
		}
		m.logErr("remove a job", job.Discard())
		unstarted <- fault.Explain(ctx, err)
	}()
	return types.NewProcess(&earlyEnd{running, sync.OnceValues(func() (Exit, error) {
		defer leave()
		select {
		case start := <-started:
			if start.Restarted {
				m.log.Warn(restartedWarning, "sandbox", s.Name())
				return Exit{Job: job.ID(), Warning: restartedWarning}, nil
			}
			return Exit{Job: job.ID()}, nil
		case err := <-unstarted:
			if exit.Error != "" && stderr != nil {
				_, _ = io.WriteString(stderr, exit.Error+"\n")
			} else if err == nil && exit.Error == "" {
				exit.Warning = strings.TrimPrefix(exit.Warning+"; "+oldAgentWarning, "; ")
			}
			return exit, err
		}
	})}), nil
}

// An earlyEnd is a process with a Wait of its own.
type earlyEnd struct {
	*Process
	wait func() (Exit, error)
}

func (p *earlyEnd) Wait() (Exit, error) { return p.wait() }

func withWarning(p *Process, warning string) *Process {
	return types.NewProcess(&earlyEnd{p, func() (Exit, error) {
		exit, err := p.Wait()
		exit.Warning = strings.TrimPrefix(exit.Warning+"; "+warning, "; ")
		return exit, err
	}})
}

func (m *Manager) resumeCommand(job *jobs.Job) {
	s := m.orRemoved(job.SandboxID(), job.Summary().Sandbox)
	m.jobRunners.Go(func() { s.follow(job, nil, Exit{}, errClosed) })
}

// follow ends a command's job, given how the wait for it on one machine ended. If another machine has taken that one's
// place, as after a restart, a rewind or a promotion, the command may be running there.
func (s *sandbox) follow(job *jobs.Job, last *instance, exit Exit, err error) {
	m, log := s.m, job.Command(0)
	ctx, c := log.Context(), Command{Detach: true}
	c.Stdout, c.Stderr = log.Writers()
	for err != nil && ctx.Err() == nil && m.ctx.Err() == nil {
		inst, gone := s.revived(ctx)
		if gone != nil || inst == last {
			err = cmp.Or(gone, err)
			break
		}
		last = inst
		exit, err = inst.attach(ctx, s.Name(), c, jobs.Task{ID: job.TaskID(0), Log: log})
		if fault.CodeOf(err) == fault.NotFound {
			err = errors.New("its sandbox has gone back to before it started")
		}
	}
	switch {
	case err == nil:
		m.logErr("store a job", job.End(types.JobDone, nil, func(j *Job) { j.Exit = &exit }))
	case ctx.Err() != nil:
		m.logErr("store a job", job.End(types.JobCanceled, nil, nil))
	case m.ctx.Err() == nil:
		m.loseJob(job, fmt.Errorf("the command was lost: %w", err))
	}
}

// revived returns the instance, running or paused, once a saved sandbox has resumed.
func (s *sandbox) revived(ctx context.Context) (*instance, error) {
	if err := s.awaitReady(ctx); err != nil {
		return nil, err
	}
	r, inst := s.view()
	if inst == nil || r.State == Failed {
		return nil, fault.New(fault.WrongState, "sandbox %s is %s", r.Name,
			strings.TrimSuffix(string(r.State)+": "+r.Reason, ": "))
	}
	return inst, nil
}

// attach waits for a task that is running already. A paused machine answers when it is resumed.
func (i *instance) attach(ctx context.Context, name string, c Command, t jobs.Task) (Exit, error) {
	task := guest.Task{ID: t.ID, From: new(guest.Position)}
	if t.Log != nil {
		*task.From, task.Started = t.Log.Received(), func(start guest.Start) { t.Log.Seek(start.Position) }
	}
	return waitFor(i.spawn(ctx, name, c, task, func() {}))
}

// runTask runs a branch's command exactly once, however often the host restarts.
func runTask(ctx context.Context, branch *Sandbox, c Command, t jobs.Task) (Exit, error) {
	s := inner(branch)
	if t.Resumed {
		inst, err := s.revived(ctx)
		if err != nil {
			return Exit{}, err
		}
		if exit, err := inst.attach(ctx, s.Name(), c, t); fault.CodeOf(err) != fault.NotFound {
			return exit, err
		}
	}
	inst, err := s.running(ctx)
	if err != nil {
		return Exit{}, err
	}
	return waitFor(inst.spawn(ctx, s.Name(), s.withDefaults(c), guest.Task{ID: t.ID}, func() {}))
}

func waitFor(process *Process, err error) (Exit, error) {
	if err != nil {
		return Exit{}, err
	}
	return process.Wait()
}
