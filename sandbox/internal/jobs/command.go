package jobs

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strconv"
	"strings"
	"sync"

	"github.com/kosa8-vmm/kosa8/internal/api/local"
	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/atomicfile"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/termtext"
	"github.com/kosa8-vmm/kosa8/internal/base/units"
	"github.com/kosa8-vmm/kosa8/internal/guest"
	"github.com/kosa8-vmm/kosa8/internal/guest/agentproto"
	"github.com/kosa8-vmm/kosa8/internal/guest/outputlog"
)

const (
	maxPatch = 64 << 20
	// maxLine is how many characters of a command, or of a line of its output, describe it.
	maxLine = 200
)

// Brief shortens a command for a job's description.
func Brief(text string) string { return fmt.Sprintf("%.*s", maxLine, text) }

// A Command is a job's detached command, or the body of one of its branches.
type Command struct {
	job    *Job
	index  int
	ctx    context.Context
	cancel context.CancelCauseFunc
	tail   *termtext.Tail

	mu       sync.Mutex
	log      *outputlog.Log // nil until it is needed
	closed   bool
	received guest.Position
}

// A Task says how to run a command so that it outlasts this process.
type Task struct {
	ID      uint64
	Log     *Command // what has had its output so far; nil for nothing
	Resumed bool     // it may be running already
}

func newCommand(j *Job, index int) *Command {
	c := &Command{job: j, index: index, tail: termtext.NewTail(4 * maxLine)}
	c.ctx, c.cancel = context.WithCancelCause(context.Background())
	c.closed = j.record.State != types.JobRunning
	return c
}

func (c *Command) path(suffix string) string { return c.job.path(strconv.Itoa(c.index+1) + suffix) }

// Context ends with ErrCanceled when the command or its job is canceled.
func (c *Command) Context() context.Context { return c.ctx }

// Cancel ends Context.
func (c *Command) Cancel() {
	c.job.change(func(r *record) { r.Dropped = append(r.Dropped, c.index) })
	c.cancel(ErrCanceled)
}

func (c *Command) output() *outputlog.Log {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.log == nil {
		if c.log = outputlog.Load(c.path(".log")); !c.closed {
			c.log.Open()
		}
	}
	return c.log
}

// Close says that no more output will come.
func (c *Command) Close() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed = true; c.log != nil {
		c.log.Close()
	}
}

// Writers take the command's output. They never fail: what the disk has no room for is dropped.
func (c *Command) Writers() (stdout, stderr io.Writer) {
	return stream{c, agentproto.Data, &c.received.Stdout}, stream{c, agentproto.Stderr, &c.received.Stderr}
}

type stream struct {
	*Command
	kind  agentproto.Kind
	count *int64
}

func (s stream) Write(p []byte) (int, error) {
	s.mu.Lock()
	*s.count += int64(len(p))
	s.mu.Unlock()
	s.keep(s.kind, p)
	return s.tail.Write(p)
}

func (c *Command) keep(kind agentproto.Kind, p []byte) {
	if c.job.store.room.Take(int64(len(p))) == nil {
		_, _ = agentproto.NewConn(nil, c.output()).Writer(kind).Write(p)
	}
}

// Received says how much output has come.
func (c *Command) Received() guest.Position {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.received
}

// Seek says where the next output begins. A gap is noted in the log.
func (c *Command) Seek(to guest.Position) {
	c.mu.Lock()
	missed := max(to.Stdout-c.received.Stdout, 0) + max(to.Stderr-c.received.Stderr, 0)
	c.received = to
	c.mu.Unlock()
	if missed > 0 {
		c.keep(agentproto.Stderr, fmt.Appendf(nil, "\nkosa8: %d bytes of output were missed here\n", missed))
	}
}

func (c *Command) lastLine() string {
	text := strings.TrimSpace(c.tail.String())
	return Brief(text[strings.LastIndexAny(text, "\r\n")+1:])
}

// Replay writes the end of the output so far. With follow it goes on until Close. Either writer may be nil.
func (c *Command) Replay(ctx context.Context, follow bool, stdout, stderr io.Writer) error {
	send := func(ctx context.Context, w io.Writer) error { return c.output().Send(w, follow, ctx.Done()) }
	_, err := local.Pipe(ctx, send, func(r io.Reader) (any, error) {
		for frames := agentproto.NewConn(r, nil); ; {
			kind, payload, err := frames.Receive()
			if errors.Is(err, io.EOF) {
				return nil, fault.Cause(ctx)
			}
			to := stdout
			if kind == agentproto.Stderr {
				to = stderr
			}
			if err == nil && to != nil {
				_, err = to.Write(payload)
			}
			if err != nil {
				return nil, err
			}
		}
	})
	return err
}

// KeepPatch stores what write writes, or none of it. A failure to store does not stop write.
func (c *Command) KeepPatch(write func(io.Writer) error) error {
	file, err := atomicfile.Create(c.path(".patch"))
	if err != nil {
		return errors.Join(err, write(io.Discard))
	}
	defer file.Close()
	kept := &patchFile{to: c.job.store.room.Writer(file)}
	if err := errors.Join(write(kept), kept.err); err != nil {
		return err
	}
	if c.job.Detached() {
		return file.Commit()
	}
	return file.CommitNoSync()
}

type patchFile struct {
	to   io.Writer
	size int
	err  error
}

func (f *patchFile) Write(p []byte) (int, error) {
	if f.size += len(p); f.size > maxPatch {
		f.err = fmt.Errorf("it is over %s", units.FormatSize(maxPatch))
	} else if f.err == nil {
		_, f.err = f.to.Write(p)
	}
	return len(p), nil
}

// Patch writes what KeepPatch stored.
func (c *Command) Patch(w io.Writer) error {
	file, err := os.Open(c.path(".patch"))
	if errors.Is(err, fs.ErrNotExist) {
		return fault.New(fault.NotFound, "the branch has no patch: it changed no file, never ran, or is named "+
			"in the job's warnings")
	} else if err != nil {
		return err
	}
	defer file.Close()
	_, err = io.Copy(w, file)
	return err
}
