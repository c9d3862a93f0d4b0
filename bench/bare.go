package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/kosa8-vmm/kosa8/cow"
	"github.com/kosa8-vmm/kosa8/internal/dev/bare"
	"github.com/kosa8-vmm/kosa8/vmm"
)

const (
	page     = 4 << 10
	hugePage = 2 << 20
)

// bareGuest is a machine that runs package bare's program. It is one of ours, or the limit's.
type bareGuest interface {
	// work has it add one to count bytes, stride apart, and returns once it has.
	work(count, stride uint64) error
	// fork makes children that have each added one to the first byte.
	fork(count int) (bareFork, error)
	Memory() cow.RAM
	Close() error
}

// bareFork has times from the request.
type bareFork struct {
	children         []bareGuest
	pause, made, ran time.Duration
}

// vmmGuest goes through vmm's public API. Between orders it is running, and idle.
type vmmGuest struct {
	*vmm.Machine
	reports chan time.Time
}

func newVMMGuest(m *vmm.Machine) *vmmGuest { return &vmmGuest{m, make(chan time.Time, 1)} }

func bootBare(ctx context.Context, kernel string, size int64, strategy cow.Strategy) (bareGuest, error) {
	g := newVMMGuest(nil)
	m, err := vmm.Boot(ctx, vmm.Config{Kernel: kernel, Memory: size, Strategy: strategy, Console: g})
	if err != nil {
		return nil, err
	}
	g.Machine = m
	_, err = g.await()
	return g, err
}

func (g *vmmGuest) Write(data []byte) (int, error) {
	g.reports <- time.Now()
	return len(data), nil
}

func (g *vmmGuest) await() (time.Time, error) {
	select {
	case at := <-g.reports:
		return at, nil
	case <-g.Done():
		return time.Time{}, g.Err()
	}
}

func (g *vmmGuest) order(count, stride uint64) error {
	return errors.Join(g.Pause(), bare.Order(g.Memory(), bare.DataAddress, count, stride), g.Resume())
}

func (g *vmmGuest) work(count, stride uint64) error {
	if err := g.order(count, stride); err != nil {
		return err
	}
	_, err := g.await()
	return err
}

func (g *vmmGuest) fork(count int) (f bareFork, err error) {
	start := time.Now()
	checkpoint, err := g.Checkpoint(nil)
	if err != nil {
		return f, err
	}
	machines, err := checkpoint.Become(count)
	if err != nil {
		return f, err
	}
	f.pause, f.made = checkpoint.Paused(), time.Since(start)
	children := make([]*vmmGuest, count)
	for i, m := range machines {
		children[i] = newVMMGuest(m)
		m.SetConsole(children[i])
		f.children, err = append(f.children, children[i]), errors.Join(err, children[i].order(1, 0))
	}
	for _, child := range children {
		if err == nil {
			var at time.Time
			at, err = child.await()
			f.ran = max(f.ran, at.Sub(start))
		}
	}
	_, resumed := g.await()
	return f, errors.Join(err, resumed)
}

func firstByte(g bareGuest) (byte, error) {
	data := []byte{0}
	_, err := g.Memory().ReadAt(data, bare.DataAddress)
	return data[0], err
}

// checkedFork forks, and checks that each child's write reached it alone.
func checkedFork(parent bareGuest, count int) (f bareFork, err error) {
	before, err := firstByte(parent)
	if err != nil {
		return f, err
	}
	if f, err = parent.fork(count); err != nil {
		return f, err
	}
	for i, g := range append([]bareGuest{parent}, f.children...) {
		got, err := firstByte(g)
		if want := before + byte(min(i, 1)); err != nil || got != want {
			return f, errors.Join(err, fmt.Errorf("copy %d holds %d, and should hold %d", i, got, want))
		}
	}
	return f, nil
}

func (f bareFork) close() {
	for _, child := range f.children {
		child.Close()
	}
}
