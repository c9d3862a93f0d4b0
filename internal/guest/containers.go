package guest

import (
	"context"
	"io"
	"slices"
	"syscall"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/guest/agentproto"
)

// StartContainer starts a container. If its Args cannot run, it exits with 126 or 127 and its log says why. What
// the main container's image has in Workspace becomes the first content and the baseline of that folder.
func (c *Client) StartContainer(ctx context.Context, container Container) error {
	return c.call(ctx, exchange{op: agentproto.OpStartContainer, request: &container})
}

// Containers lists the containers, oldest first. Very long Args are cut short.
func (c *Client) Containers(ctx context.Context) ([]ContainerStatus, error) {
	var list agentproto.ContainerList
	if err := c.call(ctx, exchange{op: agentproto.OpListContainers, reply: &list}); err != nil {
		return nil, err
	}
	if len(list.Containers) > agentproto.MaxContainers {
		return nil, violation("it lists %d containers", len(list.Containers))
	}
	for i, s := range list.Containers {
		if !agentproto.ValidID(s.ID) || s.Slot < 0 || s.Slot >= MaxImages || !validExitCode(s.ExitCode) {
			return nil, violation("it lists an impossible container")
		}
		list.Containers[i].Image = printable(s.Image)
	}
	return list.Containers, nil
}

// KillContainer sends a signal, in Linux's numbering, to a container other than the main one: to its main process,
// or to all if it has none. With SIGKILL it returns once the container has exited.
func (c *Client) KillContainer(ctx context.Context, id string, sig syscall.Signal) error {
	request := agentproto.Kill{Container: id, Signal: int(sig)}
	return c.call(ctx, exchange{op: agentproto.OpKillContainer, request: &request})
}

// RemoveContainer kills a container other than the main one, and deletes its files and its log.
func (c *Client) RemoveContainer(ctx context.Context, id string) error {
	return c.call(ctx, exchange{op: agentproto.OpRemoveContainer, request: &agentproto.Target{Container: id}})
}

// Logs writes the last 4 to 8 MiB of a container's output. With follow it goes on until the container exits.
func (c *Client) Logs(ctx context.Context, id string, follow bool, stdout, stderr io.Writer) error {
	request := agentproto.Logs{Container: id, Follow: follow}
	return c.call(ctx, exchange{op: agentproto.OpLogs, request: &request, data: stdout, stderr: stderr})
}

// Health says what harm the workloads have come to since a Wake that tracked changes. A container may be named besides
// the main one. An agent too old to say tells only whether they are running now.
func (c *Client) Health(ctx context.Context, container string) (health Health, _ error) {
	request := agentproto.Target{Container: container}
	err := c.call(ctx, exchange{op: agentproto.OpHealth, request: &request, reply: &health})
	if fault.CodeOf(err) != fault.Incompatible {
		return health, err
	}
	list, err := c.Containers(ctx)
	health.ContainerEnded = slices.ContainsFunc(list, func(s ContainerStatus) bool {
		return !s.Running && (s.ID == MainContainer || s.ID == container)
	})
	return health, err
}
