package sandbox

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"time"

	"github.com/kosa8-vmm/kosa8/guest/bundle"
	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/phase"
	"github.com/kosa8-vmm/kosa8/internal/base/termtext"
	"github.com/kosa8-vmm/kosa8/internal/base/version"
	"github.com/kosa8-vmm/kosa8/internal/guest"
	"github.com/kosa8-vmm/kosa8/internal/network"
	"github.com/kosa8-vmm/kosa8/internal/network/netrule"
	"github.com/kosa8-vmm/kosa8/internal/storage/ext4"
	"github.com/kosa8-vmm/kosa8/snapshot"
	"github.com/kosa8-vmm/kosa8/vmm"
)

// templateKey names one of two levels of template. With only a shape it is a booted kernel with nothing mounted,
// which is also stored. With an image it is a fork of that, with a disk mounted and the main container started.
type templateKey struct {
	shape
	diskSize        int64
	image           string // digest
	stopSignal      string // the image's, which its digest leaves out
	user, workspace string // as in Config
}

// host checks that machines can run here, and returns the guest bundle.
func (m *Manager) host() (*bundle.Bundle, error) {
	if found := m.bundle.Load(); found != nil {
		return found, nil
	}
	if err := vmm.Check(); err != nil {
		return nil, err
	}
	found, err := m.findBundle()
	m.bundle.CompareAndSwap(nil, found)
	return found, err
}

func (m *Manager) findBundle() (*bundle.Bundle, error) {
	if m.options.Bundle != "" {
		return bundle.Open(m.options.Bundle)
	}
	return bundle.Find(m.options.Home)
}

// template returns a memSnapshot to copy, which the caller must release.
func (m *Manager) template(ctx context.Context, key templateKey) (*memSnapshot, error) {
	prepare := m.prepareKernel
	if key.image != "" {
		prepare = m.prepareContainer
	}
	return m.templates.Get(ctx, key, func() (*memSnapshot, error) {
		snap, err := prepare(phase.Carry(m.ctx, ctx), key)
		return snap, fault.Explain(m.ctx, err)
	})
}

func templateMachine(b *bundle.Bundle, s shape) vmm.Config {
	return vmm.Config{
		Kernel: b.Kernel(), Initramfs: b.Initramfs(), Cmdline: guest.Cmdline, CPUBaseline: s.Baseline,
		CPUs: s.CPUs, Memory: s.Memory, Disks: machineDisks(nil, nil), Network: true, FreePageReporting: true,
	}
}

// templatePrefix starts the name of every template that this program stores for a bundle. The version stands for what
// shapes one through code alone, such as the CPU's features, the firmware tables and the rehearsal.
func templatePrefix(b *bundle.Bundle) string {
	machine, _ := templateMachine(b, shape{}).Fingerprint() // the default shape is valid
	sum := sha256.Sum256([]byte(b.Digest + " " + machine + " " + version.String()))
	return fmt.Sprintf("%x-", sum[:8])
}

func storedTemplate(b *bundle.Bundle, s shape) snapshot.Key {
	name := fmt.Sprintf("%s%d-%d%s", templatePrefix(b), s.CPUs, s.Memory, s.Baseline)
	return snapshot.Key{Namespace: snapshot.Templates, Name: name}
}

// prepareKernel loads a booted machine, or else boots one and stores it in the background.
func (m *Manager) prepareKernel(ctx context.Context, key templateKey) (*memSnapshot, error) {
	b, err := m.host()
	if err != nil {
		return nil, err
	}
	stored := storedTemplate(b, key.shape)
	if from, err := m.chunks.Get(stored); err == nil {
		snap, err := m.load(ctx, from, nil, nil)
		m.logErr("close a stored template", from.Close())
		if err == nil || ctx.Err() != nil {
			return snap, err
		}
		m.logErr("load a stored template, so a new one is booted", err)
	}
	snap, err := m.boot(ctx, b, key.shape)
	if err != nil {
		return nil, err
	}
	snap.Retain()
	m.saves.Go(func() {
		defer snap.Release()
		m.logErr("store a template", snap.store(context.WithoutCancel(ctx), stored))
	})
	return snap, nil
}

func (m *Manager) boot(ctx context.Context, b *bundle.Bundle, shape shape) (*memSnapshot, error) {
	start := time.Now()
	phase.Begin(ctx, "booting Linux, once for this size of machine")
	config := templateMachine(b, shape)
	config.Dir = m.path(scratchDir)
	vm, err := vmm.Boot(ctx, config)
	if err != nil {
		return nil, err
	}
	inst := m.newInstance(vm, nil, offline, network.State{})
	inst.paused, inst.unstarted = false, false
	defer m.cleanups.Go(inst.close)
	err = inst.ask(ctx, func(ctx context.Context) error {
		_, err := inst.agent.Ready(ctx)
		return err
	})
	if errors.Is(err, types.ErrNoAnswer) {
		err = fault.New(fault.GuestFailed, "%w; its console ends:\n%s", err, termtext.Block(vm.ConsoleTail()))
	}
	if err != nil {
		return nil, fmt.Errorf("the guest did not boot: %w", err)
	}
	if err := vm.FinishReporting(ctx); err != nil {
		return nil, err
	}
	m.log.Info("booted a template", "cpus", shape.CPUs, "memory", shape.Memory, "duration", time.Since(start))
	return inst.captureTemplate(ctx, func(context.Context, *guest.Client) {})
}

// offline is the policy of templates, which belong to no sandbox. The rules are constant and valid.
var offline, _ = netrule.Rules{Egress: "deny"}.Compile()

func (m *Manager) prepareContainer(ctx context.Context, key templateKey) (*memSnapshot, error) {
	defer m.imagePool.Pin(key.image)()
	img, err := m.images.Lookup(key.image)
	if err != nil {
		return nil, err
	}
	inst, err := m.copyKernel(ctx, key.shape, offline)
	if err != nil {
		return nil, err
	}
	defer m.cleanups.Go(inst.close)
	phase.Begin(ctx, "starting the image, once for all its sandboxes")
	disk, err := m.disks.New(key.diskSize)
	if err != nil {
		return nil, err
	}
	if err := inst.setData(disk); err != nil {
		return nil, err
	}
	if err := ext4.Format(disk, key.diskSize); err != nil {
		return nil, err
	}
	if err := inst.mount(ctx, []string{key.image}, guest.Identity{Name: "template"}); err != nil {
		return nil, err
	}
	err = inst.ask(ctx, func(ctx context.Context) error {
		main := containerOf(img, guest.MainContainer, 0)
		main.User, main.WorkspaceAlias, main.StopSignal = cmp.Or(key.user, main.User), key.workspace, key.stopSignal
		if err := inst.agent.StartContainer(ctx, main); err != nil {
			return err
		}
		tryShell(ctx, inst.agent)
		// A fork that crashes before its own first sync is left with what was synced here.
		return inst.agent.Sync(ctx)
	})
	if err != nil {
		return nil, err
	}
	return inst.captureTemplate(ctx, tryShell)
}

// copyKernel returns an unstarted machine with no disks.
func (m *Manager) copyKernel(ctx context.Context, shape shape, policy *netrule.Policy) (*instance, error) {
	kernel, err := m.template(ctx, templateKey{shape: shape})
	if err != nil {
		return nil, err
	}
	defer kernel.Release()
	return kernel.copy(policy)
}

// mount wakes a copy of a booted kernel on its data disk, which brings back any containers that the disk has.
func (i *instance) mount(ctx context.Context, slots []string, id guest.Identity) error {
	if err := i.setImages(slots); err != nil {
		return err
	}
	if err := i.wake(ctx, id); err != nil {
		return err
	}
	return i.ask(ctx, i.agent.Mount)
}

// shellTimeout is how long an image's shell may delay a template.
const shellTimeout = 2 * time.Second

// tryShell does what most sandboxes do first. In a template, it leaves the shell in the guest's caches for every
// copy. An image need not have a shell, so how the command ends does not matter.
func tryShell(ctx context.Context, agent *guest.Client) {
	_, _ = agent.Exec(ctx, guest.Command{Args: []string{"sh", "-c", "echo"}, Timeout: shellTimeout})
}

// captureTemplate copies a machine, and rehearses the copy.
func (i *instance) captureTemplate(ctx context.Context,
	first func(context.Context, *guest.Client)) (*memSnapshot, error) {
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
