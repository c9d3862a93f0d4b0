package cli

import (
	"context"
	"errors"
	"fmt"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/termtext"
)

const (
	statusFailure    = 1
	statusUsage      = 2
	statusExecFailed = 125 // kosa8's own failure, where other statuses belong to a guest command
	statusSignalled  = 128 // plus the signal
)

// exitStatus ends a command that has already said all it has to say.
type exitStatus int

func (s exitStatus) Error() string { return "exit status " + strconv.Itoa(int(s)) }

// A problem is an error in JSON.
type problem struct {
	Code    fault.Code `json:"code"`
	Message string     `json:"message"`
}

func problemOf(err error) problem { return problem{fault.CodeOf(err), err.Error()} }

// conclude reports a command's error, and returns the exit status.
func (a *app) conclude(ctx context.Context, cmd *cobra.Command, args []string, err error) int {
	if status, reported := errors.AsType[exitStatus](err); reported || err == nil {
		return int(status)
	}
	status := statusFailure
	_, wrongUsage := errors.AsType[usageError](err)
	switch signal, interrupted := errors.AsType[interruption](context.Cause(ctx)); {
	case interrupted && fault.CodeOf(err) == fault.Canceled:
		status, err, wrongUsage = statusSignalled+int(signal), fault.New(fault.Canceled, "%w", signal), false
	case wrongUsage:
		status, a.json = statusUsage, asksForJSON(cmd, args)
	case runsGuestCommand(cmd):
		status = statusExecFailed
	}

	if a.json && a.printJSON(map[string]problem{"error": problemOf(err)}) == nil {
		return status
	}
	fmt.Fprintln(a.Stderr, "kosa8:", termtext.Block(err.Error()))
	if wrongUsage {
		fmt.Fprintln(a.Stderr, usageHint(cmd))
	}
	return status
}
