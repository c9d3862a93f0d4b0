package cli

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/internal/base/termtext"
	"github.com/kosa8-vmm/kosa8/internal/frontend/tree"
)

const (
	maxCellWidth = 60
	consoleLines = 20
)

func (a *app) listCommand() *cobra.Command {
	var asTree, quiet bool
	run := func(ctx context.Context, c *client.Client, _ []string) error {
		infos, err := c.List(ctx)
		if err != nil {
			return err
		}
		rows := table{{"NAME", "STATE", "PARENT", "IMAGE", "CPUS", "MEMORY", "CREATED", "PORTS"}}
		if slices.ContainsFunc(infos, func(info client.Info) bool { return info.Label != "" }) {
			rows[0] = append(rows[0], "LABEL")
		}
		var names []string
		add := func(prefix string, info client.Info) {
			names = append(names, info.Name)
			rows.add(prefix+info.Name, string(info.State), cmp.Or(info.Parent, "-"),
				termtext.Cell(info.Image, maxCellWidth), strconv.Itoa(info.CPUs), size(info.Memory), age(info.Created),
				portsCell(info.Ports), termtext.Cell(info.Label, maxCellWidth))
		}
		if asTree {
			tree.Walk(infos, add)
		} else {
			for _, info := range infos {
				add("", info)
			}
		}
		if quiet {
			return a.print(list(infos), lines("%s", names))
		}
		return a.print(list(infos), rows.String())
	}
	cmd := a.remote("ls", "List sandboxes, oldest first", run)
	cmd.Flags().BoolVar(&asTree, "tree", false, "show each fork under its parent")
	cmd.Flags().BoolVarP(&quiet, "quiet", "q", false, "print only the names")
	return cmd
}

func (a *app) inspect(ctx context.Context, s *client.Sandbox, _ []string) error {
	details, err := s.Inspect(ctx)
	if err != nil {
		return err
	}
	return a.print(details, describe(details))
}

func describe(d client.Details) string {
	var rows table
	field := func(name string, values ...string) {
		if value := strings.Join(values, ", "); value != "" {
			rows.add(name+":", value)
		}
	}
	field("name", d.Name)
	field("id", d.ID)
	field("state", string(d.State))
	field("label", d.Label)
	field("job", d.Job)
	field("parent", d.Parent)
	field("ancestor", d.Ancestor)
	field("generation", strconv.Itoa(d.Generation))
	field("created", timestamp(d.Created))
	if !d.Expires.IsZero() {
		field("expires", timestamp(d.Expires))
	}
	field("image", d.Image)
	field("cpus", strconv.Itoa(d.CPUs))
	field("cpu baseline", d.CPUBaseline)
	field("memory", fmt.Sprintf("%s (%s shared, %s private, %s of page tables)",
		size(d.Memory), size(d.Usage.Shared), size(d.Usage.Private), size(d.Usage.PageTables)))
	field("disk", size(d.Disk))
	field("ip", d.IP)
	field("ports", mapped(d.Ports, portText)...)
	field("copied from", d.CopiedFrom)
	field("exclude", d.Exclude...)
	field("egress", d.Egress)
	field("egress allow", d.EgressAllow...)
	field("host ports", mapped(d.HostPorts, strconv.Itoa)...)
	field("env", mapped(d.Env, func(entry string) string { // values may be secrets, so only --json has them
		name, _, _ := strings.Cut(entry, "=")
		return name
	})...)
	field("secrets", d.Secrets...)
	field("checkpoints", strconv.Itoa(len(d.Checkpoints)))

	text := rows.String()
	if len(d.Refusals) > 0 {
		refusals := table{{"PROTOCOL", "TARGET", "NAME", "COUNT", "LAST", "REASON"}}
		for _, r := range d.Refusals {
			refusals.add(r.Protocol, r.Target, cmp.Or(r.Name, "-"), strconv.Itoa(r.Count), age(r.Last), r.Reason)
		}
		text += "refusals:\n" + indent(refusals.String())
	}
	if d.Reason != "" {
		text += "reason:\n" + indent(d.Reason)
	}
	if strings.TrimSpace(d.Console) != "" {
		text += "console:\n" + indent(lastLines(d.Console, consoleLines))
	}
	return text
}

func timestamp(t time.Time) string { return t.Local().Format(time.RFC3339) }

func mapped[T any](items []T, text func(T) string) (texts []string) {
	for _, item := range items {
		texts = append(texts, text(item))
	}
	return texts
}
