package cli

import (
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/atomicfile"
	"github.com/kosa8-vmm/kosa8/internal/base/termtext"
	"github.com/kosa8-vmm/kosa8/internal/network/netrule"
)

func (a *app) snapshotCommand() *cobra.Command {
	cmd := group("snapshot", "Store a running sandbox, and carry it to other machines",
		a.onSandbox("create NAME SNAP", "Store a sandbox's memory, processes and disk under a name", a.createSnapshot),
		a.restoreCommand(),
		a.remote("ls", "List snapshots, oldest first", a.listSnapshots),
		completing(a.removal("rm SNAP...", "Remove snapshots", (*client.Client).RemoveSnapshot), snapshotNames),
		completing(a.remote("export SNAP FILE", "Write a snapshot to a file; - is standard output", a.exportSnapshot),
			snapshotNames, nil),
		completing(a.remote("import FILE SNAP", "Read a snapshot from a file; - is standard input", a.importSnapshot),
			nil),
		completing(a.remote("push SNAP REF", "Upload a snapshot to a registry", a.pushSnapshot), snapshotNames),
		a.remote("pull REF SNAP", "Download a snapshot from a registry", a.pullSnapshot),
	)
	cmd.Long = `Store a running sandbox, and carry it to other machines.

Take care with export and push: a snapshot holds every secret that the guest has seen.`
	return cmd
}

func (a *app) createSnapshot(ctx context.Context, s *client.Sandbox, args []string) error {
	bars := a.transfers()
	snapshot, err := s.Snapshot(bars.phases(ctx), args[0])
	bars.close()
	return a.printSnapshot("created", snapshot, err)
}

func (a *app) printSnapshot(done string, snapshot client.Snapshot, err error) error {
	if err != nil {
		return err
	}
	a.warn(snapshot.Warning)
	return a.print(snapshot, line("%s snapshot %s (%s, for which %s was stored)",
		done, snapshot.Name, size(snapshot.Size), size(snapshot.Stored)))
}

func (a *app) restoreCommand() *cobra.Command {
	var options client.RestoreOptions
	run := func(ctx context.Context, c *client.Client, args []string) error {
		if args[1] == "" { // the daemon would make a name up
			return usagef("NAME is empty")
		}
		start, bars := time.Now(), a.transfers()
		s, err := c.Restore(bars.phases(ctx), args[0], args[1], options)
		bars.close()
		if err != nil {
			return err
		}
		return a.printInfo(ctx, s, line("restored %s as %s in %.0fms", args[0], s.Name(), elapsed(start)))
	}
	cmd := a.remote("restore SNAP NAME", "Make a running sandbox from a snapshot", run)
	listFlag(cmd.Flags(), &options.HostPorts, "allow-host-port", "",
		"let the guest reach `PORT` on this machine's loopback", netrule.ParsePort)
	valueFlag(cmd.Flags(), &options.Egress, "egress", "",
		"in place of the snapshot's rules, open or close the public internet: `any|deny`", parseEgress)
	listFlag(cmd.Flags(), &options.EgressAllow, "egress-allow", "",
		"in place of the snapshot's rules, let the guest reach `RULE`, as in sandbox create", parseText)
	secretFlag(cmd, &options.Secrets)
	valueFlag(cmd.Flags(), &options.TTL, "ttl", "", "remove the sandbox after `DURATION`", parseDuration)
	return completing(cmd, snapshotNames)
}

func (a *app) listSnapshots(ctx context.Context, c *client.Client, _ []string) error {
	snapshots, err := c.Snapshots(ctx)
	if err != nil {
		return err
	}
	rows := table{{"NAME", "IMAGE", "CPUS", "MEMORY", "SIZE", "CREATED"}}
	for _, s := range snapshots {
		rows.add(s.Name, termtext.Cell(s.Image, maxCellWidth),
			strconv.Itoa(s.CPUs), size(s.Memory), size(s.Size), age(s.Created))
		if s.Error != "" {
			a.warn(s.Name + " cannot be restored: " + s.Error)
		}
	}
	return a.print(list(snapshots), rows.String())
}

func (a *app) exportSnapshot(ctx context.Context, c *client.Client, args []string) error {
	name, path := args[0], args[1]
	export := func(w io.Writer) error {
		a.warn(types.SecretsWarning)
		return c.ExportSnapshot(ctx, name, w)
	}
	if path == "-" {
		if _, isTerminal := terminalOf(a.Stdout); isTerminal || a.json {
			return usagef("a snapshot cannot go to a terminal or share standard output with --json; name a file")
		}
		return export(a.Stdout)
	}
	if err := replaceFile(path, export); err != nil {
		return err
	}
	return a.print(map[string]string{"name": name, "file": path}, line("exported %s to %s", name, path))
}

// replaceFile leaves an earlier file as it was if write fails. A pipe or a device is written, not replaced.
func replaceFile(path string, write func(io.Writer) error) error {
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		file, err := os.OpenFile(path, os.O_WRONLY, 0)
		if err != nil {
			return fileError(err)
		}
		defer file.Close()
		return write(file)
	}
	if target, err := filepath.EvalSymlinks(path); err == nil {
		path = target
	}
	file, err := atomicfile.Create(path)
	if err != nil {
		return fmt.Errorf("cannot write %s: %w", termtext.Name(path), fileError(err))
	}
	defer file.Close()
	if err := write(file); err != nil {
		return err
	}
	return file.Commit()
}

func (a *app) importSnapshot(ctx context.Context, c *client.Client, args []string) error {
	source := a.Stdin
	if args[0] != "-" {
		file, err := os.Open(args[0])
		if err != nil {
			return fileError(err)
		}
		defer file.Close()
		source = file
	}
	snapshot, err := c.ImportSnapshot(ctx, source, args[1])
	return a.printSnapshot("imported", snapshot, err)
}

func (a *app) pushSnapshot(ctx context.Context, c *client.Client, args []string) error {
	a.warn(types.SecretsWarning)
	bars := a.transfers()
	err := c.PushSnapshot(ctx, args[0], args[1], bars.registry())
	bars.close()
	if err != nil {
		return err
	}
	return a.print(map[string]string{"name": args[0], "ref": args[1]}, line("pushed %s to %s", args[0], args[1]))
}

func (a *app) pullSnapshot(ctx context.Context, c *client.Client, args []string) error {
	bars := a.transfers()
	snapshot, err := c.PullSnapshot(ctx, args[0], args[1], bars.registry())
	bars.close()
	return a.printSnapshot("pulled", snapshot, err)
}
