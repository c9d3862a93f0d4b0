// Package worker runs each VM of a hypervisor in a process of its own.
//
// A worker is the calling program, started again. It holds only the vCPUs and the mapping of
// their memory; devices stay in the caller. Three sockets join the two, so that no kind of call
// waits for another: one for the VM, one for its memory, and one on which the worker calls the bus.
// A worker exits when any of them closes, so it cannot outlive its caller.
//
// Lock order: conn.calling, then conn.sending. pool.mu is never held with either.
package worker

import (
	"os"

	"github.com/kosa8-vmm/kosa8/cow"
	"github.com/kosa8-vmm/kosa8/internal/machine/hv"
)

// processName is a worker's first argument. Its second is the name of its back end.
const processName = "kosa8-worker"

// Register wraps a back end, so that a VM whose memory has the strategy cow.Workers runs in a
// worker. Call it to initialise a package variable: in a worker that was started for this name
// it serves and never returns, which is why the program needs no special main.
//
// open is called in the caller and in each worker, and must not use up the process's one VM.
func Register(name string, open func() (hv.Hypervisor, error)) func() (hv.Hypervisor, error) {
	if len(os.Args) == 2 && os.Args[0] == processName && os.Args[1] == name {
		os.Exit(serve(open))
	}
	workers := &pool{backend: name}
	return func() (hv.Hypervisor, error) {
		direct, err := open()
		if err != nil {
			return nil, err
		}
		return hypervisor{direct, workers}, nil
	}
}

type hypervisor struct {
	hv.Hypervisor
	workers *pool
}

func (h hypervisor) Boot(board hv.Board, entry hv.Entry) (hv.VM, error) {
	if board.Memory.Strategy() != cow.Workers {
		return h.Hypervisor.Boot(board, entry)
	}
	return h.workers.create(board, &entry, nil)
}

func (h hypervisor) Load(board hv.Board, state []byte) (hv.VM, error) {
	if board.Memory.Strategy() != cow.Workers {
		return h.Hypervisor.Load(board, state)
	}
	return h.workers.create(board, nil, state)
}
