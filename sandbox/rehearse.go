package sandbox

import (
	"context"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/guest"
	"github.com/kosa8-vmm/kosa8/vmm"
)

// shellTimeout is how long an image's shell may delay a template.
const shellTimeout = 2 * time.Second

// tryShell does what most sandboxes do first. In a template, it leaves the shell in the guest's caches for every
// copy. An image need not have a shell, so how the command ends does not matter.
func tryShell(ctx context.Context, agent *guest.Client) {
	_, _ = agent.Exec(ctx, guest.Command{Args: []string{"sh", "-c", "echo"}, Timeout: shellTimeout})
}

// captureTemplate copies a machine, and rehearses the copy.
func (i *instance) captureTemplate(ctx context.Context, first func(context.Context, *guest.Client)) (*memSnapshot, error) {
	snap, err := i.capture(ctx, guestTimeout, nil)
	if err == nil {
		snap.rehearse(ctx, first)
	}
	return snap, err
}

// rehearse wakes a throwaway copy of a template and has it do first, so that all the template's descendants get
// the memory for that ready in one go. Without it they are only slower.
func (snap *memSnapshot) rehearse(ctx context.Context, first func(context.Context, *guest.Client)) {
	var inst *instance
	err := snap.vm.Rehearse(func(vm *vmm.Machine) error {
		inst = snap.m.newInstance(vm, snap.Slots, offline, snap.Network)
		if err := inst.wake(ctx, guest.Identity{Name: "rehearsal", Hostname: "rehearsal"}); err != nil {
			return err
		}
		return inst.ask(ctx, func(ctx context.Context) error {
			first(ctx, inst.agent)
			return inst.agent.Awake(ctx)
		})
	})
	if inst != nil {
		inst.close()
	}
	if ctx.Err() == nil {
		snap.m.logErr("rehearse a template's forks", err)
	}
}
