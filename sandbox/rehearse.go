package sandbox

import (
	"context"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/guest"
	"github.com/kosa8-vmm/kosa8/vmm"
)

// shellPatience is how long an image's shell may delay a template.
const shellPatience = 2 * time.Second

// tryShell does what most sandboxes do first. In a template, it leaves the shell in the guest's caches for every
// copy. An image need not have a shell, so how the command ends does not matter.
func tryShell(ctx context.Context, agent *guest.Client) {
	_, _ = agent.Exec(ctx, guest.Command{Args: []string{"sh", "-c", "echo"}, Timeout: shellPatience})
}

// captureTemplate copies a machine, and rehearses the copy.
func (i *instance) captureTemplate(ctx context.Context, first func(context.Context, *guest.Client)) (*still, error) {
	st, err := i.capture(ctx, guestPatience, nil)
	if err == nil {
		st.rehearse(ctx, first)
	}
	return st, err
}

// rehearse wakes a throwaway copy of a template and has it do first, so that all the template's descendants get
// the memory for that ready in one go. Without it they are only slower.
func (st *still) rehearse(ctx context.Context, first func(context.Context, *guest.Client)) {
	var inst *instance
	err := st.vm.Rehearse(func(vm *vmm.Machine) error {
		inst = st.m.newInstance(vm, st.Slots, offline, st.Network)
		if err := inst.wake(ctx, guest.Identity{Name: "rehearsal", Hostname: "rehearsal"}); err != nil {
			return err
		}
		return inst.ask(ctx, func(ctx context.Context, agent *guest.Client) error {
			first(ctx, agent)
			return agent.Awake(ctx)
		})
	})
	if inst != nil {
		inst.close()
	}
	if ctx.Err() == nil {
		st.m.note("rehearse a template's forks", err)
	}
}
