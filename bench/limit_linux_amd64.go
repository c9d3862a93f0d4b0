package main

import (
	"encoding/binary"
	"errors"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/kosa8-vmm/kosa8/cow"
	"github.com/kosa8-vmm/kosa8/internal/dev/bare"
	"github.com/kosa8-vmm/kosa8/internal/machine/space"
)

// The limit is the least that the host kernel must do for a fork: a clone of the same memory, a
// new VM, and one vCPU run to its first exit. It has no interrupt controller, no vCPU thread and
// no parent to stop, and copies only general and segment registers. It shares nothing with kvm.

const (
	kvmCreateVM, kvmCreateVCPU, kvmSetMemory, kvmRun = 0xae01, 0xae41, 0x4020ae46, 0xae80
	kvmGetRegs, kvmSetRegs, kvmGetSregs, kvmSetSregs = 0x8090ae81, 0x4090ae82, 0x8138ae83, 0x4138ae84
	kvmSupportedCPUID, kvmSetCPUID                   = 0xc008ae05, 0x4008ae90

	regsSize, sregsSize, ripOffset = 144, 312, 128
	limitTables                    = 0x10000
)

var le = binary.LittleEndian

type limitGuest struct {
	ram   *cow.Memory
	host  space.Host
	vcpu  space.Int
	cpuid []byte
}

func ioctl(b *space.Batch, fd space.Arg, request space.Int, arg space.Arg) space.Result {
	return b.Call("a KVM call of the limit", unix.SYS_IOCTL, fd, request, arg)
}

func bootLimit(size int64) (bareGuest, error) {
	device, err := os.OpenFile("/dev/kvm", os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	defer device.Close()
	ram, err := cow.NewMemory(cow.MemoryConfig{Size: size, Strategy: cow.Spaces, Device: device})
	if err != nil {
		return nil, err
	}
	g := &limitGuest{ram: ram}
	g.host, _ = space.Locate(ram.Mapping())
	b := new(space.Batch)
	supported := b.Put(append([]byte{0, 1}, make([]byte, 6+256*40)...))
	ioctl(b, g.host.Device(), kvmSupportedCPUID, supported)
	_, wroteCode := ram.WriteAt(bare.Code, bare.CodeAddress)
	_, wroteTables := ram.WriteAt(limitPageTables(size), limitTables)
	if err = errors.Join(wroteCode, wroteTables, g.host.Run(b)); err == nil {
		g.cpuid = b.Bytes(supported)[:8+40*le.Uint32(b.Bytes(supported))]
		regs := make([]byte, regsSize)
		regs[ripOffset+8], regs[ripOffset+9] = 2, 3<<4 // RFLAGS, with access to ports
		_, err = g.start(regs, userSregs())
	}
	if err != nil {
		g.Close()
		return nil, err
	}
	return g, nil
}

// limitAddress is where a byte of memory is in the guest: KVM wants the APIC's page left out.
func limitAddress(offset uint64) uint64 { return offset + offset/(3<<30)*(1<<30) }

func limitPageTables(size int64) []byte {
	const table, leaf = 0x27, 0xe7
	tables := make([]byte, 2*page, 2*page+size/hugePage*8)
	le.PutUint64(tables, limitTables+page|table)
	for n := range uint64(size / hugePage) {
		le.PutUint64(tables[page+n/512*8:], limitTables+(2+n/512)*page|table)
		tables = le.AppendUint64(tables, limitAddress(n*hugePage)|leaf)
	}
	return tables
}

// userSregs is a struct kvm_sregs for 64-bit code in ring 3.
func userSregs() []byte {
	sregs := make([]byte, sregsSize)
	for n := range 6 {
		copy(sregs[24*n+8:], []byte{0xff, 0xff, 0xff, 0xff, 0x2b, 0, 3, 1, 3, 1, 1, 0, 1})
	}
	copy(sregs[12:], []byte{0x33, 0, 0xb, 1, 3, 0, 1, 1})        // CS
	copy(sregs[24*6+8:], []byte{0xff, 0xff, 0, 0, 0, 0, 0xb, 1}) // TR
	sregs[24*7+22] = 1                                           // no LDT
	const cr0, cr3, cr4, efer = 224, 240, 248, 264
	for offset, value := range map[int]uint64{cr0: 0x80010033, cr3: limitTables, cr4: 0x20, efer: 0x500} {
		le.PutUint64(sregs[offset:], value)
	}
	return sregs
}

// start makes the VM and runs the program from its top to its first exit.
func (g *limitGuest) start(regs, sregs []byte) (made time.Time, err error) {
	var base uint64
	g.host, base = space.Locate(g.ram.Mapping())
	b := new(space.Batch)
	vm := ioctl(b, g.host.Device(), kvmCreateVM, space.Int(0))
	const slotSize = 3 << 30
	for offset, size := uint64(0), uint64(g.ram.Size()); offset < size; offset += slotSize {
		slot := b.Words(offset/slotSize, limitAddress(offset), min(size-offset, slotSize), base+offset)
		ioctl(b, vm, kvmSetMemory, slot)
	}
	vcpu := ioctl(b, vm, kvmCreateVCPU, space.Int(0))
	ioctl(b, vcpu, kvmSetCPUID, b.Put(g.cpuid))
	ioctl(b, vcpu, kvmSetSregs, b.Put(sregs))
	le.PutUint64(regs[ripOffset:], bare.CodeAddress)
	ioctl(b, vcpu, kvmSetRegs, b.Put(regs))
	if err := g.host.Run(b); err != nil {
		return made, err
	}
	g.vcpu = b.Value(vcpu)
	return time.Now(), g.work(1, 0)
}

func (g *limitGuest) work(count, stride uint64) error {
	b := new(space.Batch)
	ioctl(b, g.vcpu, kvmRun, space.Int(0))
	return errors.Join(bare.Order(g.ram, bare.DataAddress, count, stride), g.host.Run(b))
}

func (g *limitGuest) fork(count int) (f bareFork, err error) {
	start := time.Now()
	b := new(space.Batch)
	regs, sregs := b.Reserve(regsSize), b.Reserve(sregsSize)
	ioctl(b, g.vcpu, kvmGetRegs, regs)
	ioctl(b, g.vcpu, kvmGetSregs, sregs)
	if err := g.host.Run(b); err != nil {
		return f, err
	}
	for range count {
		child := &limitGuest{cpuid: g.cpuid}
		if child.ram, err = g.ram.Fork(); err != nil {
			return f, err
		}
		if f.children = append(f.children, child); f.pause == 0 {
			f.pause = time.Since(start)
		}
		made, err := child.start(b.Bytes(regs), b.Bytes(sregs))
		if err != nil {
			return f, err
		}
		f.made, f.ran = made.Sub(start), time.Since(start)
	}
	return f, nil
}

func (g *limitGuest) Memory() cow.RAM { return g.ram }
func (g *limitGuest) Close() error    { return g.ram.Close() }
