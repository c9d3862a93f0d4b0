package agent

import (
	"bytes"
	"strconv"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/kosa8-vmm/kosa8/internal/guest/agentproto"
)

// A tally counts the harm that workloads have come to since the boot.
type tally struct{ mainEndings, memoryKills int }

func (a *agent) tally() tally {
	t := tally{memoryKills: memoryKills()}
	if c, err := a.registry.find(agentproto.MainContainer); err == nil {
		t.mainEndings = c.endings()
	}
	return t
}

func (a *agent) health(c *call, target *agentproto.Target) error {
	now, before := a.tally(), a.atWake.Load()
	if before == nil {
		before = &now
	}
	h := agentproto.Health{
		ContainerEnded: now.mainEndings > before.mainEndings, MemoryKills: now.memoryKills - before.memoryKills,
	}
	if target.Container != "" {
		other, err := a.registry.find(target.Container)
		h.ContainerEnded = h.ContainerEnded || err != nil || other.endings() > 0
	}
	c.answer(&h, nil)
	return nil
}

var memoryEvents = sync.OnceValue(func() int {
	fd, _ := unix.Open(workloadsCgroup+"/memory.events", unix.O_RDONLY|unix.O_CLOEXEC, 0) // if not, no read succeeds
	return fd
})

// memoryKills counts the workloads that the kernel has killed for want of memory.
func memoryKills() int {
	var text [256]byte
	n, _ := unix.Pread(memoryEvents(), text[:], 0)
	_, rest, _ := bytes.Cut(text[:max(n, 0)], []byte("\noom_kill "))
	number, _, _ := bytes.Cut(rest, []byte("\n"))
	kills, _ := strconv.Atoi(string(number))
	return kills
}

// dying reports whether the init has been killed. A command that calls reboot exits before the init has acted on that,
// and only this call tells: it refuses a process that is to live on.
func (in *instance) dying() bool {
	err := control(in.init.pidfd, func(fd int) error {
		_, _, errno := unix.Syscall(unix.SYS_PROCESS_MRELEASE, uintptr(fd), 0, 0)
		if errno == unix.EINVAL || errno == unix.ENOSYS {
			return nil
		}
		return errExited
	})
	return err != nil // as it also is once the init has been reaped
}

// endings counts the container's runs that have ended, or are about to.
func (c *container) endings() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.instance != nil && !c.instance.dying() {
		return c.runs - 1
	}
	return c.runs
}
