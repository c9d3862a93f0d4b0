package cli

import (
	"fmt"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
	"golang.org/x/term"

	"github.com/kosa8-vmm/kosa8/client"
)

// maxInterrupts is how many SIGINTs and SIGTERMs a guest command may survive before the next one kills it.
const maxInterrupts = 2

// attend lends our terminal and signals to a guest command until it ends.
func (c *execCommand) attend(process *client.Process) (client.Exit, error) {
	if c.command.Detach {
		return process.Wait()
	}
	extra := []os.Signal{syscall.SIGQUIT, syscall.SIGUSR1, syscall.SIGUSR2}
	if c.tty {
		// With SIGPIPE caught, a closed pipe is an error, and the terminal is restored on the way out.
		extra = append(extra, syscall.SIGWINCH, syscall.SIGPIPE)
	}
	defer c.relaySignals(process, extra)()
	if fd, isTerminal := terminalOf(c.Stdin); isTerminal && c.tty && c.interactive {
		before, err := term.MakeRaw(fd)
		if err != nil {
			return client.Exit{}, fmt.Errorf("put the terminal in raw mode: %w", err)
		}
		defer func() { _ = term.Restore(fd, before) }() // fails only if the terminal is gone
	}
	return process.Wait()
}

func (c *execCommand) relaySignals(process *client.Process, extra []os.Signal) (stop func()) {
	queue, done := make(chan syscall.Signal, 16), make(chan struct{})
	if c.tty {
		queue <- syscall.SIGWINCH // the size may have changed while the command was starting
	}
	interrupts := 0
	c.signals.divert(func(signal syscall.Signal) bool {
		if signal == syscall.SIGINT || signal == syscall.SIGTERM {
			if interrupts++; interrupts > maxInterrupts {
				return false
			}
		}
		select {
		case queue <- signal:
		default: // signals merge when they come faster than they are taken
		}
		return true
	}, extra...)

	go func() {
		for {
			// These calls fail only once the command or the connection has ended, which Wait reports.
			select {
			case <-done:
				return
			case signal := <-queue:
				if signal == syscall.SIGWINCH {
					_ = process.Resize(c.terminalSize())
				} else if signal != syscall.SIGPIPE {
					_ = process.Signal(linuxSignal(unix.SignalName(signal)))
				}
			}
		}
	}()
	return func() { close(done) }
}

func (a *app) terminalSize() client.TerminalSize {
	for _, stream := range []any{a.Stdout, a.Stdin, a.Stderr} {
		if fd, isTerminal := terminalOf(stream); isTerminal {
			if cols, rows, err := term.GetSize(fd); err == nil && cols > 0 && rows > 0 {
				return client.TerminalSize{Rows: uint16(rows), Cols: uint16(cols)}
			}
		}
	}
	return client.TerminalSize{Rows: 24, Cols: 80}
}
