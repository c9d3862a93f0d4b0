package client_test

import (
	"context"
	"fmt"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/sandbox"
)

// Released programs may mix the two packages like this, so it must go on compiling.
var (
	_ func(*client.Client, context.Context, string, sandbox.Config) (*client.Sandbox, error) = (*client.Client).Create
	_ func(*sandbox.Sandbox, context.Context, client.Command) (*sandbox.Process, error)      = (*sandbox.Sandbox).Spawn
	_ func(*sandbox.Process) (client.Exit, error)                                            = (*sandbox.Process).Wait

	_ func(*client.ExploreResult) *sandbox.Outcome = (*client.ExploreResult).Best

	_ *sandbox.Sandbox      = client.Outcome{}.Sandbox
	_ sandbox.ExploreResult = client.ExploreResult{}.ExploreResult
	_ client.State          = sandbox.Running
	_ fmt.Stringer          = sandbox.Login{}

	_ = client.ExploreOptions{
		Events: func(sandbox.ExploreEvent) {},
		Score:  func(context.Context, *client.Sandbox, sandbox.Outcome) (float64, error) { return 0, nil },
	}
)
