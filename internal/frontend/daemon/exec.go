package daemon

import (
	"io"

	"github.com/kosa8-vmm/kosa8/internal/api/wire"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/termtext"
	"github.com/kosa8-vmm/kosa8/sandbox"
)

// plainOutput is how much of each stream a plain call returns.
const plainOutput = 1 << 20

func exec(c *call, r wire.ExecRequest) (wire.ExecResult, error) {
	if err := c.prepareRegistry(r.Image, &r.Registry); err != nil {
		return wire.ExecResult{}, err
	}
	r.Timeout = r.TimeoutMillis.Duration()
	st := c.stream
	if st == nil {
		return execPlain(c, r)
	}
	if r.HasStdin {
		r.Stdin = st.input.part(0)
	}
	r.Stdout, r.Stderr = st.commandOutput(wire.KindOutput), st.commandOutput(wire.KindStderr)
	process, err := c.box.Spawn(c.ctx, r.Command)
	if err != nil {
		return wire.ExecResult{}, err
	}
	_ = st.send(wire.KindStarted, nil)
	st.onControl(func(frame control) error { return applyControl(process, frame) })
	exit, err := process.Wait()
	if err != nil && st.stopping.Err() != nil {
		err = errStopped
	}
	return wire.ExecResult{Exit: exit}, err
}

func execPlain(c *call, r wire.ExecRequest) (wire.ExecResult, error) {
	if r.HasStdin {
		return wire.ExecResult{}, errNeedsStream("stdin")
	}
	stdout, stderr := termtext.NewTail(plainOutput), termtext.NewTail(plainOutput)
	r.Stdout, r.Stderr = stdout, stderr
	exit, err := c.box.Exec(c.ctx, r.Command)
	return wire.ExecResult{
		Exit: exit, Stdout: new(stdout.String()), Stderr: new(stderr.String()),
		Truncated: new(stdout.Truncated() || stderr.Truncated()),
	}, err
}

// commandOutput never fails, since that would kill the command. The stream's context decides when to do so.
func (st *stream) commandOutput(kind wire.Kind) io.Writer {
	return wire.ChunkWriter(func(chunk []byte) error {
		_ = st.send(kind, chunk)
		return nil
	})
}

// applyControl fails only for a bad frame. If the guest cannot be told, Wait says why.
func applyControl(process *sandbox.Process, frame control) (err error) {
	switch frame.kind {
	case wire.KindSignal:
		var signal wire.Signal
		if err = decode(frame.payload, &signal); err == nil {
			err = process.Signal(signal.Signal)
		}
	case wire.KindResize:
		var size sandbox.TerminalSize
		if err = decode(frame.payload, &size); err == nil {
			err = process.Resize(size)
		}
	default:
		err = errUnexpected(frame.kind)
	}
	if fault.CodeOf(err) == fault.Invalid {
		return err
	}
	return nil
}
