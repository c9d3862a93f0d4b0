package vmm

import (
	"bytes"
	"debug/elf"
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/bobuhiro11/gokvm/bootparam"

	"github.com/kosa8-vmm/kosa8/internal/machine/hv"
)

var le = binary.LittleEndian

// kernel is an x86-64 kernel, ready for Linux's 64-bit boot protocol (Documentation/arch/x86/boot.rst).
type kernel struct {
	segments   []segment
	entry, end uint64
	header     bootparam.SetupHeader
	standalone bool
}

func parseKernel(data []byte) (kernel, error) {
	if bytes.HasPrefix(data, []byte(elf.ELFMAG)) {
		return parseELF(data)
	}
	params, err := bootparam.New(bytes.NewReader(data))
	if err != nil {
		return kernel{}, errors.New("it is neither a bzImage nor an ELF file")
	}
	const has64BitEntry, entryOffset = 1, 0x200
	header := params.Hdr
	start := (int(header.SetupSects) + 1) * 512
	switch {
	case header.Version < 0x20c || header.XloadFlags&has64BitEntry == 0:
		return kernel{}, errors.New("it has no 64-bit entry point; use an x86-64 Linux 5.0 or later")
	case len(data)-start < max(int(header.SysSize)*16-15, entryOffset):
		return kernel{}, errors.New("the bzImage is truncated")
	case header.PrefAddress < kernelFloor || header.PrefAddress >= holeStart:
		return kernel{}, fmt.Errorf("it asks to be loaded at %#x", header.PrefAddress)
	}
	code := segment{header.PrefAddress, data[start:]}
	end := code.address + max(uint64(header.InitSize), uint64(len(code.data)))
	return kernel{segments: []segment{code}, entry: code.address + entryOffset, end: end, header: header}, nil
}

// parseELF reads only the program headers, so nothing in the file can make it allocate.
func parseELF(data []byte) (kernel, error) {
	truncated := errors.New("the ELF file is truncated")
	var header elf.Header64
	if _, err := binary.Decode(data, le, &header); err != nil {
		return kernel{}, truncated
	}
	if elf.Class(header.Ident[elf.EI_CLASS]) != elf.ELFCLASS64 || elf.Machine(header.Machine) != elf.EM_X86_64 ||
		elf.Type(header.Type) != elf.ET_EXEC {
		return kernel{}, errors.New("it is not an x86-64 ELF executable")
	}
	k := kernel{entry: header.Entry, standalone: elf.OSABI(header.Ident[elf.EI_OSABI]) == elf.ELFOSABI_STANDALONE}
	k.header = bootparam.SetupHeader{
		BootFlag: 0xaa55, Header: bootparam.MagicSignature, Version: 0x20c, KernelAlignment: 2 << 20,
	}
	size, entered := uint64(len(data)), false
	for i := range uint64(header.Phnum) {
		var program elf.Prog64
		at := min(min(header.Phoff, size)+i*uint64(header.Phentsize), size)
		if _, err := binary.Decode(data[at:], le, &program); err != nil {
			return kernel{}, truncated
		}
		switch {
		case elf.ProgType(program.Type) != elf.PT_LOAD:
			continue
		case program.Off > size || program.Filesz > size-program.Off:
			return kernel{}, truncated
		case program.Paddr < max(kernelFloor, k.end) || program.Paddr >= holeStart ||
			program.Memsz > holeStart || program.Filesz > program.Memsz:
			return kernel{}, fmt.Errorf("it asks for %d bytes at %#x, where a kernel cannot go",
				program.Memsz, program.Paddr)
		}
		k.segments = append(k.segments, segment{program.Paddr, data[program.Off:][:program.Filesz]})
		k.end = program.Paddr + program.Memsz
		entered = entered || k.entry-program.Paddr < program.Filesz
	}
	if !entered {
		return kernel{}, errors.New("its entry point is in none of its segments")
	}
	return k, nil
}

func (i *bootImage) load(b *board) (hv.Entry, error) {
	const flatCode, flatData = 0x00af9b000000ffff, 0x00cf93000000ffff
	zeroPage, err := i.zeroPage(b.memory.regions)
	if err != nil {
		return hv.Entry{}, err
	}
	entry := hv.Entry{PC: i.entry, Arg: zeroPageAddress, PageTable: pageTableAddress, GDT: gdtAddress}
	entry.User = i.standalone
	return entry, b.writeAll(append([]segment{
		{gdtAddress + hv.CodeSelector, le.AppendUint64(le.AppendUint64(nil, flatCode), flatData)},
		{zeroPageAddress, zeroPage},
		{cmdlineAddress, []byte(i.cmdline)},
		{pageTableAddress, pageTables(b.shape.Memory, i.standalone)},
		{acpiAddress, b.acpiTables()},
		{i.initramfsAddress(), i.initramfs},
	}, i.segments...)...)
}

func (i *bootImage) zeroPage(ram []hv.Region) ([]byte, error) {
	const unknownLoader, rootPointerField = 0xff, 0x70
	params := bootparam.BootParam{Hdr: i.header}
	params.Hdr.TypeOfLoader = unknownLoader
	params.Hdr.CmdlinePtr = cmdlineAddress
	if len(i.initramfs) > 0 {
		params.Hdr.RamdiskImage, params.Hdr.RamdiskSize = uint32(i.initramfsAddress()), uint32(len(i.initramfs))
	}
	le.PutUint64(params.Padding[rootPointerField:], acpiAddress)
	params.AddE820Entry(0, lowRAMEnd, bootparam.E820Ram)
	params.AddE820Entry(lowRAMEnd, kernelFloor-lowRAMEnd, bootparam.E820Reserved)
	for _, r := range ram {
		start := max(r.Address, kernelFloor)
		params.AddE820Entry(start, r.Address+uint64(r.Size)-start, bootparam.E820Ram)
	}
	return params.Bytes()
}

// pageTables map the first 64 GiB of RAM from virtual address 0, leaving out the hole.
func pageTables(size int64, user bool) []byte {
	const page, hugePage, presentWritableAccessed, userBit, dirtyHuge = 4096, 2 << 20, 0x23, 4, 0xc0
	flags := uint64(presentWritableAccessed)
	if user {
		flags |= userBit
	}
	hugePages := uint64(min(size, 64<<30) / hugePage)
	tables := make([]byte, 2*page+8*hugePages)
	le.PutUint64(tables, pageTableAddress+page|flags)
	for n := range hugePages {
		le.PutUint64(tables[page+8*(n/512):], pageTableAddress+(2+n/512)*page|flags)
		address := n * hugePage
		if address >= holeStart {
			address += holeEnd - holeStart
		}
		le.PutUint64(tables[2*page+8*n:], address|flags|dirtyHuge)
	}
	return tables
}
