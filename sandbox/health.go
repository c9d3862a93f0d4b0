package sandbox

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/guest"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/explore"
)

const (
	restartedWarning = "the main container had ended and was started again: its files are kept, its servers are gone"
	endedWarning     = "the main container ended, as it does on reboot, and all its processes with it"
)

func memoryWarning(kills int) string {
	return fmt.Sprintf("the guest ran out of memory and killed %d of its processes; give the sandbox more", kills)
}

// diskRefusals counts the I/O errors that a full host has given the guest, and explains them.
func (i *instance) diskRefusals() (count int, _ error) {
	count, last := i.vm.DiskRefusals(dataDisk)
	if count == 0 {
		return 0, nil
	}
	return count, fmt.Errorf("the host's disk was full, so the guest got I/O errors (%w); "+
		"free some room, then rewind the sandbox, or stop and start it", last)
}

// warning is for a command that started when the disk had made so many refusals.
func (i *instance) warning(result guest.Result, refusedBefore int) string {
	var all []string
	if result.Restarted {
		all = append(all, restartedWarning)
	}
	if result.During.ContainerEnded {
		all = append(all, endedWarning)
	}
	if kills := result.During.MemoryKills; kills > 0 {
		all = append(all, memoryWarning(kills))
	}
	// The guest's file system goes on failing after the host has room again.
	if refused, err := i.diskRefusals(); refused > refusedBefore || err != nil && result.ExitCode != 0 {
		all = append(all, err.Error())
	}
	return strings.Join(all, "; ")
}

// refusedSince names the latest traffic that the egress rules have stopped.
func (i *instance) refusedSince(start time.Time) string {
	const shown = 3
	var all []string
	for _, r := range i.net.Refusals() {
		if !r.Last.Before(start) {
			all = append(all, fmt.Sprintf("%s (%s)", strings.TrimSpace(r.Protocol+" "+r.Target+" "+r.Name), r.Reason))
		}
	}
	if len(all) == 0 {
		return ""
	}
	return "egress was refused: " + strings.Join(all[max(0, len(all)-shown):], ", ")
}

func branchHarm(ctx context.Context, branch *Sandbox, container string) explore.Harm {
	s := inner(branch)
	var health guest.Health
	// A branch that its function has paused or stopped cannot say, and has come to no harm by that.
	_ = s.ask(ctx, func(ctx context.Context, agent *guest.Client) (err error) {
		health, err = agent.Health(ctx, container)
		return err
	})
	r, inst := s.view()
	if r.State == Failed {
		return explore.Harm{Cause: explore.Crashed, Text: r.Reason, Fatal: true}
	}
	if inst != nil {
		if _, err := inst.diskRefusals(); err != nil {
			return explore.Harm{Cause: explore.HostDiskFull, Text: err.Error(), Fatal: true}
		}
	}
	switch {
	case health.ContainerEnded:
		return explore.Harm{Cause: explore.ContainerLost, Text: endedWarning, Fatal: true}
	case health.MemoryKills > 0:
		return explore.Harm{Cause: explore.OutOfMemory, Text: memoryWarning(health.MemoryKills)}
	}
	return explore.Harm{}
}
