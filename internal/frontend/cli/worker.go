//go:build !thin

package cli

import (
	"context"
	"encoding/json"
	"errors"
	"os"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/kosa8-vmm/kosa8/internal/api/local"
	"github.com/kosa8-vmm/kosa8/internal/frontend/cluster"
	"github.com/kosa8-vmm/kosa8/internal/frontend/cluster/worker"
	"github.com/kosa8-vmm/kosa8/internal/frontend/daemon"
)

// workerCommand is what a cluster's pods run.
func (a *app) workerCommand() *cobra.Command {
	run := func(ctx context.Context, args []string) (err error) {
		c := worker.Config{
			Repository: args[0], Plan: args[1], Node: os.Getenv(cluster.NodeVariable), Proxy: daemon.GuestProxy(),
		}
		if c.Share, err = strconv.Atoi(os.Getenv(cluster.ShareVariable)); err != nil || c.Share < 0 {
			return usagef("%s is not set to a share's number", cluster.ShareVariable)
		}
		private, err := os.ReadFile(args[2])
		if err != nil {
			return fileError(err)
		}
		c.Home, err = local.Home("")
		if err := errors.Join(err, json.Unmarshal(private, &c.Private)); err != nil {
			return err
		}
		err = worker.Run(ctx, c)
		if _, unfit := errors.AsType[worker.Unfit](err); unfit {
			a.notice("kosa8: %v", err)
			return exitStatus(cluster.StatusUnfit)
		}
		return err
	}
	cmd := command(cluster.WorkerCommand+" REPO PLAN PRIVATE", "Run one share of an explore, in a pod", run)
	cmd.Hidden = true
	return cmd
}
