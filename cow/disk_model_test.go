package cow

import (
	"bytes"
	"errors"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"syscall"
	"testing"

	"pgregory.net/rapid"
)

// The model works on sectors that straddle two chunks and end in a partial cluster.
const (
	modelSectors  = 16*8 + 3
	modelOffset   = chunkSize - 8*clusterSize
	modelDiskSize = modelOffset + modelSectors*simSector
)

// A modelDisk is what a disk must hold. Each sector is filled with one stamp below 64.
type modelDisk struct {
	disk     *Disk // nil while closed
	name     string
	durable  bool // the name must survive power loss
	now      [modelSectors]byte
	possible [modelSectors]uint64 // after a crash: a bit for the stamp last flushed, and for each since
}

func (m *modelDisk) flushed() {
	m.durable = m.name != ""
	for i, stamp := range m.now {
		m.possible[i] = 1 << stamp
	}
}

type diskFailer interface {
	Helper()
	Fatalf(string, ...any)
}

type crashImage struct {
	host      *simHost
	powerLoss bool
}

// A diskWorld applies random steps to a store and to a model of it.
type diskWorld struct {
	t     diskFailer
	pick  func(n int) int
	host  *simHost
	store *DiskStore
	open  []*modelDisk
	named map[string]*modelDisk
	// changing is a name that a crash may or may not leave.
	changing string
	serial   int

	// Guarded by host.mu.
	crashes  []crashImage
	luck     *rand.Rand
	injected bool
}

func newDiskWorld(t diskFailer, pick func(int) int) *diskWorld {
	w := &diskWorld{
		t:     t,
		pick:  pick,
		host:  newSimHost(),
		named: map[string]*modelDisk{},
		luck:  rand.New(rand.NewPCG(1, 2)),
	}
	w.openStore()
	return w
}

// ok reports whether a call succeeded. It may fail only after an injected fault.
func (w *diskWorld) ok(err error) bool {
	w.t.Helper()
	var excused bool
	w.host.locked(func() { excused = w.injected })
	if err != nil && (!excused || !errors.Is(err, syscall.EIO)) {
		w.t.Fatalf("%v", err)
	}
	return err == nil
}

func (w *diskWorld) openStore() {
	for {
		s, err := openDiskStore(w.host)
		if !w.ok(err) {
			continue
		}
		// A fault while loading one disk is reported by that disk.
		if !slices.ContainsFunc(s.Names(), func(name string) bool { return !w.ok(s.names[name].damage) }) {
			w.store = s
			return
		}
		w.ok(s.Close())
	}
}

// readStamps fails unless each sector is uniform.
func readStamps(d *Disk) (stamps [modelSectors]byte, err error) {
	data := bytes.Repeat([]byte{0xff}, modelSectors*simSector)
	if _, err := d.ReadAt(data, modelOffset); err != nil {
		return stamps, err
	}
	for i := range stamps {
		sector := data[i*simSector:][:simSector]
		if stamps[i] = sector[0]; bytes.Count(sector, sector[:1]) != simSector {
			return stamps, fmt.Errorf("sector %d is mixed", i)
		}
	}
	return stamps, nil
}

func (w *diskWorld) stamps(d *Disk) [modelSectors]byte {
	for {
		if stamps, err := readStamps(d); w.ok(err) {
			return stamps
		}
	}
}

func (w *diskWorld) step() {
	if len(w.open) == 0 {
		d, err := w.store.New(modelDiskSize)
		w.ok(err)
		w.open = append(w.open, &modelDisk{disk: d})
		w.open[0].flushed()
	}
	i := w.pick(len(w.open))
	m := w.open[i]
	w.serial++
	switch n := w.pick(40); {
	case n < 12:
		w.write(m, byte(1+w.serial%63))
	case n < 15:
		w.write(m, 0)
	case n < 21:
		d, err := m.disk.Fork()
		w.ok(err)
		w.open = append(w.open, &modelDisk{disk: d, now: m.now, possible: m.possible})
	case n < 26:
		err := m.disk.Flush()
		w.checkCrashes()
		if w.ok(err) {
			m.flushed()
		}
	case n < 32:
		w.ok(m.disk.Close())
		m.disk, w.open = nil, slices.Delete(w.open, i, i+1)
	case n < 35:
		w.setName(m)
	case n < 39:
		if names := slices.Sorted(maps.Keys(w.named)); len(names) > 0 {
			w.openOrRemove(w.named[names[w.pick(len(names))]], n < 37)
		}
	default:
		w.reopenStore()
	}
	w.checkCrashes()
	for _, m := range w.open {
		if got := w.stamps(m.disk); got != m.now {
			w.t.Fatalf("step %d: the disk holds\n%v, want\n%v", w.serial, got, m.now)
		}
	}
}

// write discards if the stamp is 0.
func (w *diskWorld) write(m *modelDisk, stamp byte) {
	first := w.pick(modelSectors)
	count := 1 + w.pick(min(modelSectors-first, 64))
	off, n := int64(modelOffset+first*simSector), count*simSector
	old := m.now
	for i := first; i < first+count; i++ {
		m.now[i] = stamp
		m.possible[i] |= 1 << stamp
	}
	var err error
	if stamp == 0 {
		err = m.disk.Discard(off, int64(n))
	} else {
		_, err = m.disk.WriteAt(bytes.Repeat([]byte{stamp}, n), off)
	}
	if !w.ok(err) {
		for i, got := range w.stamps(m.disk) {
			if got == old[i] {
				m.now[i] = got
			}
		}
	}
}

func (w *diskWorld) setName(m *modelDisk) {
	if m.name != "" {
		return
	}
	w.changing = fmt.Sprint("disk-", w.serial)
	err := m.disk.SetName(w.changing)
	w.checkCrashes()
	if w.ok(err) {
		m.name, w.named[w.changing] = w.changing, m
	}
	w.changing = ""
}

func (w *diskWorld) openOrRemove(m *modelDisk, open bool) {
	if open && m.disk == nil {
		var err error
		m.disk, err = w.store.Open(m.name)
		w.ok(err)
		w.open = append(w.open, m)
	} else if !open {
		delete(w.named, m.name)
		w.changing = m.name
		for !w.ok(w.store.Remove(m.name)) {
			continue
		}
		w.checkCrashes()
		m.name, m.durable, w.changing = "", false, ""
	}
}

func (w *diskWorld) reopenStore() {
	clean := w.ok(w.store.Close())
	w.checkCrashes()
	w.open = nil
	for _, m := range w.named {
		if m.disk = nil; clean {
			m.flushed()
		}
	}
	w.openStore()
	for name, m := range w.named {
		if !clean {
			m.now = w.checkRecovered(w.store, name, m)
		}
	}
}

func (w *diskWorld) settle() {
	err := w.store.Settle()
	w.checkCrashes()
	if w.ok(err) {
		for _, m := range w.named {
			m.durable = true
		}
	}
}

// crash notes what a kill and a power loss would leave now. The caller holds host.mu.
func (w *diskWorld) crash() {
	w.crashes = append(w.crashes, crashImage{w.host.afterKill(), false},
		crashImage{w.host.afterPowerLoss(w.luck), true})
}

// checkCrashes recovers from each noted crash. It is called before the model's demands grow.
func (w *diskWorld) checkCrashes() {
	var crashes []crashImage
	w.host.locked(func() { crashes, w.crashes = w.crashes, nil })
	for _, c := range crashes {
		s, err := openDiskStore(c.host)
		if err != nil {
			w.t.Fatalf("after a crash: %v", err)
		}
		w.ok(s.Settle()) // recovery's own merging and collecting must harm nothing
		names := s.Names()
		for name, m := range w.named {
			if !slices.Contains(names, name) && (m.durable || !c.powerLoss) {
				w.t.Fatalf("step %d: %s is lost (power loss: %v)", w.serial, name, c.powerLoss)
			}
		}
		for _, name := range names {
			if w.named[name] == nil && name != w.changing && !c.powerLoss {
				w.t.Fatalf("step %d: %s is back", w.serial, name)
			}
			w.checkRecovered(s, name, w.named[name])
			w.ok(s.Remove(name))
		}
		w.ok(s.Close())
		w.checkEmpty(c.host)
	}
}

func (w *diskWorld) checkRecovered(s *DiskStore, name string, m *modelDisk) [modelSectors]byte {
	d, err := s.Open(name)
	if err != nil {
		w.t.Fatalf("step %d: after a crash: %v", w.serial, err)
	}
	defer d.Close()
	stamps := w.stamps(d)
	for i, stamp := range stamps {
		if m != nil && m.possible[i]>>stamp&1 == 0 {
			w.t.Fatalf(
				"step %d: after a crash, sector %d of %s holds %d, want one of %b",
				w.serial,
				i,
				name,
				stamp,
				m.possible[i],
			)
		}
	}
	return stamps
}

func (w *diskWorld) checkEmpty(h *simHost) {
	h.locked(func() {
		if len(h.files) > 0 || h.handles != 0 {
			w.t.Fatalf("%d descriptors and the files %v remain", h.handles, slices.Sorted(maps.Keys(h.files)))
		}
	})
}

// finish checks that removing everything returns everything.
func (w *diskWorld) finish() {
	w.settle()
	w.host.locked(func() { w.host.before = nil })
	w.checkCrashes()
	for _, m := range w.named {
		w.openOrRemove(m, false)
	}
	for _, m := range w.open {
		w.ok(m.disk.Close())
	}
	w.settle()
	w.checkEmpty(w.host)
	w.ok(w.store.Close())
}

func TestDiskTreesMatchModel(t *testing.T) {
	if seed := flag.Lookup("rapid.seed").Value; seed.String() == "0" {
		diskMust(t, seed.Set("8"))
	}
	rapid.Check(t, func(t *rapid.T) {
		// rapid prefers small numbers, and the steps are meant to be evenly mixed.
		pick := func(n int) int { return rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "choice"), 0)).IntN(n) }
		w := newDiskWorld(t, pick)
		w.store.files.limit = 2
		for range rapid.IntRange(20, 150).Draw(t, "steps") {
			w.step()
			switch pick(10) {
			case 0:
				w.settle()
			case 1:
				w.host.locked(w.crash)
				w.checkCrashes()
			}
		}
		w.finish()
	})
}

func TestDiskSurvivesCrashAtEveryOperation(t *testing.T) {
	for seed := range uint64(8) {
		w := newDiskWorld(t, rand.New(rand.NewPCG(seed, 0)).IntN)
		w.host.locked(func() {
			w.host.before = func(op string) error {
				if op != "read" && op != "stat" {
					w.crash()
				}
				return nil
			}
		})
		for range 100 {
			if w.step(); seed%2 == 0 {
				w.settle()
			}
		}
		w.finish()
	}
}

func TestDiskSurvivesFailureOfEveryOperation(t *testing.T) {
	for _, failing := range []string{
		"open", "write", "sync", "syncdir", "rename", "remove", "punch", "stat", "list", "read",
	} {
		for nth, reached := 0, true; reached; nth++ {
			w := newDiskWorld(t, rand.New(rand.NewPCG(3, 0)).IntN)
			count, stride := 0, 1
			if failing == "read" {
				stride = 13 // most are the model's own
			}
			w.host.locked(func() {
				w.host.before = func(op string) error {
					if op == failing {
						if count++; count == nth*stride+1 {
							w.injected = true
							return syscall.EIO
						}
					}
					return nil
				}
			})
			for i := range 60 {
				w.step()
				w.settle()
				w.host.locked(func() {
					if w.injected && i%10 == 9 {
						w.crash()
					}
				})
				w.checkCrashes()
			}
			w.reopenStore()
			w.finish()
			if reached = w.injected; !reached && nth == 0 {
				t.Errorf("the steps never %s", failing)
			}
		}
	}
}
