package cli

import (
	"cmp"
	"context"
	"time"

	"github.com/spf13/cobra"

	"github.com/kosa8-vmm/kosa8/client"
)

func (a *app) checkpointCommand() *cobra.Command {
	var options client.CheckpointOptions
	run := func(ctx context.Context, s *client.Sandbox, _ []string) error {
		start := time.Now()
		point, err := s.Checkpoint(ctx, options)
		if err != nil {
			return err
		}
		a.warn(point.Warning, point.Error)
		if point.Displaced != "" {
			a.notice("checkpoint %s made way, as a sandbox keeps your last 10; a snapshot stays", point.Displaced)
		}
		text := line("made checkpoint %s of %s in %.0fms", checkpointText(point), s.Name(), elapsed(start))
		return a.print(point, text)
	}
	cmd := a.onSandbox("checkpoint NAME", "Record a sandbox as it is now, to rewind to later", run)
	cmd.Long = `Record a sandbox's memory, processes and disk, for the cost of a fork. The checkpoint can
be rewound to at once, and is written to disk in the background. Your last 10 are kept,
and so are the last 10 that explore --promote took.`
	cmd.Example = `  kosa8 checkpoint web --label before-upgrade
  kosa8 rewind web --to before-upgrade`
	valueFlag(cmd.Flags(), &options.Label, "label", "", "label the checkpoint `L`, for rewind --to", parseText)
	cmd.Flags().BoolVar(&options.Wait, "wait", false, "return only once the checkpoint would survive a crash")
	cmd.AddCommand(a.onSandbox("ls NAME", "List a sandbox's checkpoints, oldest first", a.listCheckpoints))
	return cmd
}

func (a *app) listCheckpoints(ctx context.Context, s *client.Sandbox, _ []string) error {
	checkpoints, err := s.Checkpoints(ctx)
	if err != nil {
		return err
	}
	rows := table{{"ID", "LABEL", "CREATED", "DURABLE"}}
	for _, checkpoint := range checkpoints {
		durable := "not yet"
		if checkpoint.Durable {
			durable = "yes"
		} else if checkpoint.Error != "" {
			durable = "no: " + checkpoint.Error
		}
		rows.add(checkpoint.ID, cmp.Or(checkpoint.Label, "-"), age(checkpoint.Created), durable)
	}
	return a.print(list(checkpoints), rows.String())
}

func (a *app) rewindCommand() *cobra.Command {
	var to string
	run := func(ctx context.Context, s *client.Sandbox, _ []string) error {
		start := time.Now()
		point, err := s.Rewind(ctx, to)
		if err != nil {
			return err
		}
		return a.print(point, line("rewound %s to %s in %.0fms", s.Name(), checkpointText(point), elapsed(start)))
	}
	cmd := a.onSandbox("rewind NAME", "Put a sandbox back to a checkpoint", run)
	cmd.Long = `Put a sandbox back to a checkpoint. It keeps its name, its ports and all its checkpoints,
later ones included. If the rewind fails, the sandbox is as it was.`
	valueFlag(cmd.Flags(), &to, "to", "", "go to the checkpoint with this `ID|LABEL` (default the latest)", parseText)
	completeFlag(cmd, "to", completeWith(checkpointNames))
	return cmd
}

func checkpointText(checkpoint client.Checkpoint) string {
	if checkpoint.Label == "" {
		return checkpoint.ID
	}
	return checkpoint.ID + " (" + checkpoint.Label + ")"
}
