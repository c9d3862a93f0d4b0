package agent

import (
	"errors"
	"io"

	"golang.org/x/sys/unix"

	"github.com/kosa8-vmm/kosa8/internal/guest/agentproto"
)

func (a *agent) exec(c *call, cmd *agentproto.Command) error {
	in, err := a.registry.running(cmd.Container)
	if err != nil {
		return err
	}
	kills := memoryKills()
	isMain := in.spec.ID == agentproto.MainContainer
	restarted := func() bool { return isMain && a.registry.revived.Swap(false) }
	complete := func(exit agentproto.Exit, tellRestart bool) *agentproto.Exit {
		exit.Restarted, exit.During.ContainerEnded = tellRestart && restarted(), isMain && in.dying()
		if exit.ExitCode != 0 {
			exit.During.MemoryKills = memoryKills() - kills
		}
		return &exit
	}
	p, err := in.spawn(cmd, c.header.Session)
	if failed, ok := errors.AsType[*startError](err); ok {
		c.answer(complete(failed.report(c.Conn, cmd.Terminal), true), nil)
		return nil
	}
	if err != nil {
		return err
	}
	defer p.release()
	if cmd.Detach && cmd.Task == 0 {
		c.answer(complete(agentproto.Exit{}, true), nil)
		c.readInBackground(func(agentproto.Kind, []byte) {}, func() {})
		p.run(nil)
		return nil
	}
	input := commandInput{process: p, call: c}
	if cmd.Stdin {
		input.queue = make(chan *agentproto.Chunk, agentproto.InputWindow+1)
		go input.feed()
	}
	c.readInBackground(input.receive, input.hangUp)
	if cmd.Task == 0 {
		c.answer(complete(p.run(c.Conn), true), nil)
		return nil
	}
	t := a.tasks.add(cmd.Task, p, c.Conn)
	if cmd.Detach {
		_ = c.Send(agentproto.Started, &agentproto.Start{Restarted: restarted()}) // a lost host can attach
	}
	exit := complete(p.run(t), !cmd.Detach)
	a.tasks.end(t, *exit)
	c.answer(exit, nil)
	return nil
}

// report says what went wrong where the command's own error message would have appeared.
func (e *startError) report(to *agentproto.Conn, terminal bool) agentproto.Exit {
	kind, newline := agentproto.Stderr, "\n"
	if terminal {
		kind, newline = agentproto.Data, "\r\n"
	}
	_, _ = io.WriteString(to.Writer(kind), e.message+newline)
	return agentproto.Exit{ExitCode: e.code, StartError: e.message}
}

// commandInput handles what the host sends to a running command.
type commandInput struct {
	process *process
	call    *call
	// queue holds the window of stdin, then nil for its end. It is nil if the command has no stdin. hangUp closes it.
	queue chan *agentproto.Chunk
}

func (in commandInput) receive(kind agentproto.Kind, payload []byte) {
	switch kind {
	case agentproto.Data:
		chunk := agentproto.NewChunk()
		chunk.Len = copy(chunk.Space(), payload)
		in.enqueue(chunk)
	case agentproto.End:
		in.enqueue(nil)
	case agentproto.Signal:
		var kill agentproto.Kill
		if agentproto.Unmarshal(payload, &kill) == nil {
			in.process.signal(unix.Signal(kill.Signal))
		}
	case agentproto.Resize:
		var window agentproto.Window
		if agentproto.Unmarshal(payload, &window) == nil {
			in.process.streams.resize(window)
		}
	}
}

func (in commandInput) enqueue(chunk *agentproto.Chunk) {
	select {
	case in.queue <- chunk:
	default: // the host overran its window
	}
}

func (in commandInput) hangUp() {
	if in.queue != nil {
		close(in.queue)
	}
}

// feed writes the queue to the command. If the connection is lost, as it is in a fork, a pipe ends there and a
// terminal just falls silent.
func (in commandInput) feed() {
	s := &in.process.streams
	if s.terminal == nil {
		defer s.stdin.Close()
	}
	midLine := false
	for chunk := range in.queue {
		if chunk == nil {
			// On a terminal Ctrl-D ends the input only at the start of a line, and elsewhere ends the line.
			if s.terminal != nil && midLine {
				_, _ = s.terminal.WriteString("\x04\x04")
			} else if s.terminal != nil {
				_, _ = s.terminal.WriteString("\x04")
			}
			return
		}
		data := chunk.Space()[:chunk.Len]
		midLine = len(data) > 0 && data[len(data)-1] != '\n' && data[len(data)-1] != '\r'
		_, err := s.stdin.Write(data)
		chunk.Release()
		if err != nil {
			return // the command wants no more, and without credit the host sends no more
		}
		_ = in.call.Send(agentproto.Credit, nil)
	}
}
