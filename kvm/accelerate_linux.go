package kvm

import (
	"os"

	"golang.org/x/sys/unix"

	"github.com/kosa8-vmm/kosa8/internal/machine/space"
)

// A new VM's devices work through exits, which cost nothing to set up. After this many, it gets
// ioeventfds, irqfds and the register mirror, which a fork should not have to wait for.
const accelerateAfter = 64

type doorbell struct {
	address uint64
	fd      int // owned by file
	file    *os.File
}

func (v *vm) countDeviceExit() {
	if len(v.board.Doorbells) > 0 && v.deviceExits.Load() < accelerateAfter && v.deviceExits.Add(1) == accelerateAfter {
		// Every step leaves the VM correct, so after a failure it is only slower.
		v.accelerating.Go(func() { _ = v.accelerate() })
	}
}

func (v *vm) accelerate() error {
	v.irqMu.Lock()
	defer v.irqMu.Unlock()
	b := new(space.Batch)
	if v.board.Mirror.Size > 0 {
		v.addSlot(b, v.fd, len(v.board.RAM), memReadOnly, v.board.Mirror)
	}
	v.route(b)
	eventFDs := make([]space.Result, 1+len(v.board.Doorbells)+len(v.board.Lines))
	for i := range eventFDs {
		eventFDs[i] = space.AddEventFD(b)
	}
	if err := v.host.Run(b); err != nil {
		return err
	}
	sink, bells, lines := eventFDs[0], eventFDs[1:][:len(v.board.Doorbells)], eventFDs[1+len(v.board.Doorbells):]

	wire := new(space.Batch)
	onWrite := func(address uint64, fd space.Result) {
		setIOEventFD.write(wire, v.fd, 0, address, pair(4, uint32(b.Value(fd))))
	}
	for _, address := range v.board.Sinks {
		onWrite(address, sink)
	}
	for i, address := range v.board.Doorbells {
		if err := v.listen(address, b.Value(bells[i])); err != nil {
			return err
		}
		onWrite(address, bells[i])
	}
	for i, line := range v.board.Lines {
		setIRQFD.write(wire, v.fd, pair(uint32(b.Value(lines[i])), uint32(line)))
	}
	if err := v.host.Run(wire); err != nil {
		return err
	}
	v.irqFDs = map[int]*os.File{}
	for i, line := range v.board.Lines {
		fd, err := v.host.Take(b.Value(lines[i]))
		if err != nil {
			return err
		}
		// Blocking keeps it out of Go's poller, which every write would wake.
		if err := unix.SetNonblock(fd, false); err != nil {
			unix.Close(fd)
			return err
		}
		v.irqFDs[line] = os.NewFile(uintptr(fd), "irqfd")
	}
	return nil
}

func (v *vm) listen(address uint64, eventFD space.Int) error {
	fd, err := v.host.Take(eventFD)
	if err != nil {
		return err
	}
	bell := doorbell{address, fd, os.NewFile(uintptr(fd), "ioeventfd")}
	v.bellMu.Lock()
	defer v.bellMu.Unlock()
	v.bells = append(v.bells, bell)
	conn, err := bell.file.SyscallConn()
	if err != nil {
		return err
	}
	go func() {
		_ = conn.Read(func(uintptr) bool { // ends when the file is closed
			v.bellMu.Lock()
			defer v.bellMu.Unlock()
			v.answer(bell)
			return false
		})
	}()
	return nil
}

// answer passes a ring of the doorbell, if there was one, to the Bus. Needs bellMu.
func (v *vm) answer(bell doorbell) {
	var count [8]byte
	if _, err := unix.Read(bell.fd, count[:]); err == nil {
		v.board.Bus.Write(bell.address, make([]byte, 4))
	}
}
