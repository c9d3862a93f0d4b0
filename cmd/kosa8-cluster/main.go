// Command kosa8-cluster is kosa8 with a Kubernetes client. kosa8 starts it for explore --cluster.
package main

import (
	"context"
	"os"
	"os/signal"
	"slices"
	"syscall"

	"github.com/kosa8-vmm/kosa8/internal/frontend/cli"
	"github.com/kosa8-vmm/kosa8/internal/frontend/cluster/launch"
)

func main() {
	if !slices.Equal(os.Args[1:], []string{launch.FollowCommand}) {
		os.Exit(cli.MainWith(launch.Explore))
	}
	ctx, _ := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	if launch.Follow(ctx, os.Stdin, os.Stdout) != nil { // the job says why
		os.Exit(1)
	}
}
