package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/termtext"
)

func (a *app) listContainers(ctx context.Context, s *client.Sandbox, _ []string) error {
	containers, err := s.Containers(ctx)
	if err != nil {
		return err
	}
	rows := table{{"ID", "IMAGE", "STATE", "COMMAND"}}
	for _, c := range containers {
		state := c.State
		if state == "exited" {
			state = fmt.Sprintf("exited (%d)", c.ExitCode)
		}
		command := strings.Join(c.Args, " ")
		rows.add(c.ID, termtext.Cell(c.Image, maxCellWidth), state, termtext.Cell(command, maxCellWidth))
	}
	return a.print(list(containers), rows.String())
}

func (a *app) logsCommand() *cobra.Command {
	var follow bool
	run := func(ctx context.Context, s *client.Sandbox, args []string) error {
		stdout, stderr, output := a.guestOutput()
		if err := s.Logs(ctx, args[0], follow, stdout, stderr); err != nil {
			return err
		}
		return a.print(output(), "")
	}
	cmd := a.onSandbox("logs NAME ID", "Print a detached container's output", run)
	cmd.Flags().BoolVarP(&follow, "follow", "f", false, "go on until the container ends")
	return completing(cmd, sandboxNames, containerIDs)
}

func (a *app) killCommand() *cobra.Command {
	signal := linuxSignal("KILL")
	run := func(ctx context.Context, s *client.Sandbox, args []string) error {
		if err := s.Kill(ctx, args[0], signal); err != nil {
			return err
		}
		return a.print(map[string]any{"id": args[0], "signal": signal}, line("%s", args[0]))
	}
	cmd := a.onSandbox("kill NAME ID", "Kill a container, or send its main process a signal", run)
	valueFlag(cmd.Flags(), &signal, "signal", "s",
		"send `SIGNAL`, a name or Linux's number (default KILL)", parseSignal)
	return completing(cmd, sandboxNames, containerIDs)
}

// linuxSignal returns the guest's number for a signal, which may not be the host's, or 0 for an unknown name.
func linuxSignal(name string) int {
	return 1 + slices.Index(strings.Fields(`HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT
		CHLD CONT STOP TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS`), strings.TrimPrefix(name, "SIG"))
}

func parseSignal(text string) (int, error) {
	number, err := strconv.Atoi(text)
	if err != nil {
		number = linuxSignal(strings.ToUpper(text))
	}
	if types.CheckSignal(number) != nil {
		return 0, errors.New("give a name such as TERM, or a number from 1 to 64")
	}
	return number, nil
}
