package agent

import (
	"slices"
	"sync"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/guest/agentproto"
)

const (
	// backlogSize is the least that a task keeps of the end of each stream.
	backlogSize = 256 << 10
	// endedTasks is how many ended tasks wait for a host that may have missed their exit.
	endedTasks = 16
)

// A task is a command whose output and exit outlast its connection, so that a host can come back for them.
type task struct {
	id      uint64
	process *process
	done    chan struct{}
	exit    agentproto.Exit // set before done is closed

	mu             sync.Mutex // guards the fields below, and is held while output is sent
	listener       *agentproto.Conn
	stdout, stderr backlog
}

// A backlog is the end of a stream.
type backlog struct {
	data  []byte
	start int64 // where data begins in the stream
}

func (b *backlog) add(p []byte) {
	if len(b.data)+len(p) > 2*backlogSize {
		cut := len(b.data) - backlogSize
		b.data, b.start = slices.Delete(b.data, 0, cut), b.start+int64(cut)
	}
	b.data = append(b.data, p...)
}

// from returns what it has from an offset on, and where that really begins.
func (b *backlog) from(offset int64) ([]byte, int64) {
	skip := min(max(offset-b.start, 0), int64(len(b.data)))
	return b.data[skip:], b.start + skip
}

// SendChunk waits for a listener that is slow, and never for one that has gone.
func (t *task) SendChunk(kind agentproto.Kind, chunk *agentproto.Chunk) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if data := chunk.Space()[:chunk.Len]; kind == agentproto.Stderr {
		t.stderr.add(data)
	} else {
		t.stdout.add(data)
	}
	if t.listener != nil && t.listener.SendChunk(kind, chunk) != nil {
		t.listener = nil
	}
	return nil
}

// listen sends the output from a position on. If the connection is lost, the next host asks again.
func (t *task) listen(conn *agentproto.Conn, at agentproto.Position) {
	t.mu.Lock()
	defer t.mu.Unlock()
	var stdout, stderr []byte
	stdout, at.Stdout = t.stdout.from(at.Stdout)
	stderr, at.Stderr = t.stderr.from(at.Stderr)
	_ = conn.Send(agentproto.Started, &agentproto.Start{Position: at})
	_, _ = conn.Writer(agentproto.Data).Write(stdout)
	_, _ = conn.Writer(agentproto.Stderr).Write(stderr)
	t.listener = conn
}

// taskList has the tasks that run, and the last few that ended.
type taskList struct {
	mu             sync.Mutex
	running, ended []*task
}

func (l *taskList) add(id uint64, p *process, listener *agentproto.Conn) *task {
	t := &task{id: id, process: p, listener: listener, done: make(chan struct{})}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.running = append(l.running, t)
	return t
}

func (l *taskList) end(t *task, exit agentproto.Exit) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.running = slices.DeleteFunc(l.running, func(other *task) bool { return other == t })
	l.ended = append(slices.Delete(l.ended, 0, max(0, len(l.ended)+1-endedTasks)), t)
	t.exit = exit
	close(t.done)
}

func (l *taskList) find(id uint64) (*task, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, t := range slices.Concat(l.running, l.ended) {
		if t.id == id {
			return t, nil
		}
	}
	return nil, fault.New(fault.NotFound, "the guest knows nothing of the command")
}

func (a *agent) attach(c *call, request *agentproto.Attach) error {
	t, err := a.tasks.find(request.Task)
	if err != nil {
		return err
	}
	c.readInBackground(commandInput{process: t.process, call: c}.receive, func() {})
	t.listen(c.Conn, request.Position)
	select {
	case <-t.done:
		c.answer(&t.exit, nil)
	case <-c.hungUp:
	}
	return nil
}
