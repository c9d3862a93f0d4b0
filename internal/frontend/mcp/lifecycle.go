package mcp

import (
	"cmp"
	"context"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/units"
	"github.com/kosa8-vmm/kosa8/internal/network/netrule"
	"github.com/kosa8-vmm/kosa8/internal/storage/image/source"
)

type target struct {
	Name string `json:"name" jsonschema:"the sandbox's name"`
}

func (t target) sandbox() string { return t.Name }

type sandboxInfo struct {
	Name   string        `json:"name"`
	State  string        `json:"state" jsonschema:"running, paused, stopped or failed"`
	Reason string        `json:"reason,omitempty" jsonschema:"why it failed"`
	Parent string        `json:"parent,omitempty"`
	Label  string        `json:"label,omitempty" jsonschema:"of the variant that it was forked for"`
	Image  string        `json:"image"`
	Ports  []client.Port `json:"ports,omitempty"`
}

func describe(info client.Info) sandboxInfo {
	const maxReason = 200
	reason := shorten(info.Reason, maxReason)
	return sandboxInfo{info.Name, string(info.State), reason, info.Parent, info.Label, info.Image, info.Ports}
}

type createInput struct {
	Name        string            `json:"name,omitempty" jsonschema:"by default one is made up"`
	Image       string            `json:"image,omitempty"`
	Snapshot    string            `json:"snapshot,omitempty"`
	CPUs        int               `json:"cpus,omitempty" jsonschema:"default 2"`
	Memory      string            `json:"memory,omitempty" jsonschema:"default 2G"`
	Disk        string            `json:"disk,omitempty" jsonschema:"default 16G"`
	Env         map[string]string `json:"env,omitempty" jsonschema:"variables for every command"`
	Copy        string            `json:"copy,omitempty"`
	Exclude     []string          `json:"exclude,omitempty" jsonschema:"kept out of copy and syncs, as in .gitignore"`
	Egress      string            `json:"egress,omitempty"`
	EgressAllow []string          `json:"egress_allow,omitempty"`
	HostPorts   []int             `json:"host_ports,omitempty"`
	Secrets     []string          `json:"secrets,omitempty"`
	Docker      bool              `json:"docker,omitempty" jsonschema:"start the image's dockerd"`
	TTL         float64           `json:"ttl_seconds,omitempty" jsonschema:"delete the sandbox after this long"`
}

func (createInput) descriptions() map[string]string {
	return map[string]string{
		"image":    "an OCI image, such as python:3.13; by default the built-in one",
		"snapshot": "restore this snapshot instead; only name, host_ports, secrets and ttl_seconds can go with it",
		"secrets": "names of secrets, each a variable that works in HTTPS headers; " +
			"the server must have been given them",
		"copy":         "a host folder to copy to /workspace; the server must have been given it",
		"egress":       "any (the public internet, and the default) or deny",
		"egress_allow": "reach only these hosts, each NAME or *.NAME with an optional :PORT",
		"host_ports": "host ports that the guest may reach at host.kosa8.internal; " +
			"the server must have been given them",
	}
}

type createOutput struct {
	sandboxInfo
	Warnings []string `json:"warnings,omitempty"`
}

func (s *server) create(ctx context.Context, progress *reporter, in createInput) (createOutput, error) {
	if err := cmp.Or(
		s.checkHostPorts(in.HostPorts),
		s.checkSecrets(in.Secrets),
		s.checkEgress(in.Egress, in.EgressAllow),
	); err != nil {
		return createOutput{}, err
	}
	var box *client.Sandbox
	var warnings []string
	var err error
	if in.Snapshot != "" {
		box, err = s.fromSnapshot(ctx, in)
	} else {
		box, err = s.fromImage(ctx, progress, in, func(warning string) { warnings = append(warnings, warning) })
	}
	if err != nil {
		return createOutput{}, err
	}
	info, err := box.Info(ctx)
	return createOutput{describe(info), fitWarnings(warnings)}, err
}

func (s *server) fromSnapshot(ctx context.Context, in createInput) (*client.Sandbox, error) {
	bare := createInput{Name: in.Name, Snapshot: in.Snapshot, HostPorts: in.HostPorts, Secrets: in.Secrets, TTL: in.TTL}
	if !reflect.DeepEqual(in, bare) {
		return nil, fault.New(fault.Invalid,
			"a snapshot has its own settings; give only name, host_ports, secrets and ttl_seconds with it")
	}
	options := client.RestoreOptions{
		HostPorts:   in.HostPorts,
		TTL:         seconds(in.TTL),
		Egress:      s.Egress,
		EgressAllow: s.EgressAllow,
		Secrets:     in.Secrets,
	}
	return s.client.Restore(ctx, in.Snapshot, in.Name, options)
}

func (s *server) fromImage(ctx context.Context, progress *reporter, in createInput,
	warn func(string)) (*client.Sandbox, error) {
	memory, memoryErr := size(in.Memory)
	disk, diskErr := size(in.Disk)
	env, envErr := environment(in.Env)
	if err := cmp.Or(memoryErr, diskErr, envErr); err != nil {
		return nil, err
	}
	if s.Egress != "" {
		in.Egress, in.EgressAllow = s.Egress, s.EgressAllow
	}
	config := client.Config{
		Registry: client.RegistryOptions{
			Progress:    progress.transfer,
			PublicOnly:  s.guards(in.Image),
			KeepPulling: true,
		},
		Image:        in.Image,
		Docker:       in.Docker,
		Secrets:      in.Secrets,
		CPUs:         in.CPUs,
		Memory:       memory,
		Disk:         disk,
		Env:          env,
		Egress:       in.Egress,
		EgressAllow:  in.EgressAllow,
		HostPorts:    in.HostPorts,
		TTL:          seconds(in.TTL),
		Exclude:      in.Exclude,
		CopyProgress: progress.transfer,
		CopyWarning:  warn,
	}
	if in.Copy != "" || source.IsLocal(in.Image) {
		if err := s.pathLock.Acquire(ctx, 1); err != nil {
			return nil, err
		}
		defer s.pathLock.Release(1)
		var err error
		if config.Image, err = s.imageRef(in.Image); err != nil {
			return nil, err
		}
	}
	if in.Copy != "" {
		dir, err := s.hostPath(in.Copy)
		if err != nil {
			return nil, err
		}
		config.Copy = []client.Copy{{Dir: dir}}
	}
	box, err := s.client.Create(ctx, in.Name, config)
	if fault.CodeOf(err) == fault.Forbidden && strings.Contains(err.Error(), netrule.ErrNotPublic.Error()) {
		err = fmt.Errorf("%w; this server's user can allow it with kosa8 mcp serve --allow-registry HOST", err)
	}
	return box, err
}

func size(text string) (int64, error) {
	if text == "" {
		return 0, nil
	}
	return units.ParseSize(text)
}

type listInput struct {
	Prefix string `json:"prefix,omitempty" jsonschema:"list only the names that start with this"`
}

type listOutput struct {
	Sandboxes []sandboxInfo `json:"sandboxes" jsonschema:"oldest first"`
	Snapshots []string      `json:"snapshots"`
	Truncated bool          `json:"truncated" jsonschema:"only the newest 300 of each are listed"`
}

func (s *server) list(ctx context.Context, _ *reporter, in listInput) (listOutput, error) {
	out := listOutput{Sandboxes: []sandboxInfo{}, Snapshots: []string{}}
	sandboxes, err := s.client.List(ctx)
	if err != nil {
		return out, err
	}
	snapshots, err := s.client.Snapshots(ctx)
	sandboxes = slices.DeleteFunc(sandboxes, func(i client.Info) bool { return !strings.HasPrefix(i.Name, in.Prefix) })
	snapshots = slices.DeleteFunc(
		snapshots,
		func(s client.Snapshot) bool { return !strings.HasPrefix(s.Name, in.Prefix) },
	)
	for _, info := range sandboxes[max(0, len(sandboxes)-maxListed):] {
		out.Sandboxes = append(out.Sandboxes, describe(info))
	}
	for _, snapshot := range snapshots[max(0, len(snapshots)-maxListed):] {
		out.Snapshots = append(out.Snapshots, snapshot.Name)
	}
	out.Truncated = max(len(sandboxes), len(snapshots)) > maxListed
	return out, err
}

type forkInput struct {
	target
	Count  int     `json:"count,omitempty" jsonschema:"from 1, the default, to 256"`
	Prefix string  `json:"prefix,omitempty" jsonschema:"names the copies PREFIX1, PREFIX2 and so on"`
	TTL    float64 `json:"ttl_seconds,omitempty" jsonschema:"delete the copies after this long"`
}

type forkOutput struct {
	Sandboxes  []string `json:"sandboxes" jsonschema:"the names of the copies"`
	DurationMS float64  `json:"duration_ms"`
	Warning    string   `json:"warning,omitempty"`
}

func (s *server) fork(ctx context.Context, _ *reporter, in forkInput) (forkOutput, error) {
	options := client.ForkOptions{Count: in.Count, Prefix: in.Prefix, TTL: seconds(in.TTL)}
	result, err := s.client.Sandbox(in.Name).Fork(ctx, options)
	if err != nil {
		return forkOutput{}, err
	}
	out := forkOutput{DurationMS: result.DurationMS, Warning: result.Warning}
	for _, child := range result.Sandboxes {
		out.Sandboxes = append(out.Sandboxes, child.Name)
	}
	return out, nil
}

type checkpointInput struct {
	target
	Label string `json:"label,omitempty" jsonschema:"a name to rewind to"`
}

type checkpointOutput struct {
	ID      string `json:"id"`
	Label   string `json:"label"`
	Warning string `json:"warning,omitempty"`

	Displaced string `json:"displaced,omitempty" jsonschema:"the id of the older checkpoint that made way"`
}

func (s *server) checkpoint(ctx context.Context, _ *reporter, in checkpointInput) (checkpointOutput, error) {
	point, err := s.client.Sandbox(in.Name).Checkpoint(ctx, client.CheckpointOptions{Label: in.Label})
	return checkpointOutput{point.ID, point.Label, point.Warning, point.Displaced}, err
}

type listedCheckpoint struct {
	ID        string `json:"id"`
	Label     string `json:"label"`
	Created   string `json:"created"`
	Automatic bool   `json:"automatic" jsonschema:"a promotion took it"`
}

type checkpointsOutput struct {
	Checkpoints []listedCheckpoint `json:"checkpoints" jsonschema:"oldest first"`
}

func (s *server) checkpoints(ctx context.Context, _ *reporter, in target) (checkpointsOutput, error) {
	points, err := s.client.Sandbox(in.Name).Checkpoints(ctx)
	list := []listedCheckpoint{}
	for _, p := range points {
		list = append(list, listedCheckpoint{p.ID, p.Label, p.Created.Format(time.RFC3339), p.Automatic})
	}
	return checkpointsOutput{list}, err
}

func (s *server) start(ctx context.Context, _ *reporter, in target) (sandboxInfo, error) {
	box := s.client.Sandbox(in.Name)
	if err := box.Start(ctx); err != nil {
		return sandboxInfo{}, err
	}
	info, err := box.Info(ctx)
	return describe(info), err
}

type rewindInput struct {
	target
	To string `json:"to,omitempty" jsonschema:"a checkpoint's id or label; by default the latest"`
}

func (s *server) rewind(ctx context.Context, _ *reporter, in rewindInput) (checkpointOutput, error) {
	point, err := s.client.Sandbox(in.Name).Rewind(ctx, in.To)
	return checkpointOutput{point.ID, point.Label, point.Warning, ""}, err
}

type snapshotInput struct {
	target
	Snapshot string `json:"snapshot" jsonschema:"the name to store it under"`
}

type snapshotOutput struct {
	Snapshot string `json:"snapshot"`
	Size     int64  `json:"size_bytes"`
	Warning  string `json:"warning,omitempty"`
}

func (s *server) snapshot(ctx context.Context, _ *reporter, in snapshotInput) (snapshotOutput, error) {
	stored, err := s.client.Sandbox(in.Name).Snapshot(ctx, in.Snapshot)
	return snapshotOutput{stored.Name, stored.Size, stored.Warning}, err
}

type portInput struct {
	target
	Guest int `json:"guest_port,omitempty" jsonschema:"the port to publish; without it, the tool only lists"`
	Host  int `json:"host_port,omitempty" jsonschema:"by default any free one"`
}

type portOutput struct {
	Ports []client.Port `json:"ports" jsonschema:"all that the sandbox has published"`
}

func (s *server) port(ctx context.Context, _ *reporter, in portInput) (portOutput, error) {
	box := s.client.Sandbox(in.Name)
	if in.Guest != 0 || in.Host != 0 {
		if err := cmp.Or(netrule.CheckPorts(in.Guest), s.checkPublish(in.Host)); err != nil {
			return portOutput{}, err
		}
		if _, err := box.Publish(ctx, client.Port{Host: in.Host, Guest: in.Guest}); err != nil {
			return portOutput{}, err
		}
	}
	info, err := box.Info(ctx)
	return portOutput{info.Ports}, err
}

type deleteOutput struct {
	Deleted string `json:"deleted"`
}

func (s *server) delete(ctx context.Context, _ *reporter, in target) (deleteOutput, error) {
	return deleteOutput{in.Name}, s.client.Sandbox(in.Name).Remove(ctx)
}
