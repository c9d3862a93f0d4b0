// Package bare is a guest of a few ring-3 instructions for x86-64. It runs on hosts whose KVM
// cannot boot Linux, and times the host's side of a fork with nothing else in the way.
//
// Each time it is resumed it does its order, writes a byte to the console, and waits.
// It holds no locks.
package bare

import (
	"debug/elf"
	"encoding/binary"
	"io"
	"os"
	"path/filepath"
)

const (
	// CodeAddress is where Code runs, and OrderAddress where it finds its order.
	CodeAddress  = 1 << 20
	OrderAddress = CodeAddress + 0x1000
	// DataAddress is the first byte that an order touches.
	DataAddress = 2 << 20
)

// Code is the whole program. An order is done once: the count is cleared.
var Code = []byte{
	0xbb, 0x00, 0x10, 0x10, 0x00, // again: mov ebx, OrderAddress
	0x48, 0x8b, 0x0b, //                    mov rcx, [rbx]       ; count
	0xe3, 0x1c, //                          jrcxz report
	0x48, 0x29, 0x0b, //                    sub [rbx], rcx
	0x48, 0x8b, 0x7b, 0x08, //              mov rdi, [rbx+8]     ; start
	0x48, 0x8b, 0x73, 0x10, //              mov rsi, [rbx+16]    ; stride
	0xc6, 0x47, 0x01, 0x01, //       touch: mov byte [rdi+1], 1  ; write before any read, or old hosts map the zero page
	0xfe, 0x07, //                          inc byte [rdi]
	0x48, 0x01, 0xf7, //                    add rdi, rsi
	0x48, 0xff, 0xc9, //                    dec rcx
	0x75, 0xf2, //                          jnz touch
	0x49, 0xff, 0xc0, //                    inc r8               ; orders done, kept in a register alone
	0x44, 0x89, 0xc0, //            report: mov eax, r8d
	0x66, 0xba, 0x02, 0x06, //              mov dx, 0x602
	0xee,       //                                out dx, al           ; report, and wait for the next resume
	0xeb, 0xd0, //                          jmp again
}

// WriteKernel stores the program in dir as a standalone ELF file, and returns its path.
func WriteKernel(dir string) (string, error) {
	const headerSize, segmentSize = 64, 56
	const codeOffset = headerSize + segmentSize
	const class, order, abi = byte(elf.ELFCLASS64), byte(elf.ELFDATA2LSB), byte(elf.ELFOSABI_STANDALONE)
	ident := [elf.EI_NIDENT]byte{0x7f, 'E', 'L', 'F', class, order, 1, abi}
	size := uint64(len(Code))
	image, err := binary.Append(nil, binary.LittleEndian, struct {
		elf.Header64
		elf.Prog64
	}{
		elf.Header64{
			Ident: ident, Type: uint16(elf.ET_EXEC), Machine: uint16(elf.EM_X86_64), Entry: CodeAddress,
			Phoff: headerSize, Phentsize: segmentSize, Phnum: 1,
		},
		elf.Prog64{Type: uint32(elf.PT_LOAD), Off: codeOffset, Paddr: CodeAddress, Filesz: size, Memsz: size},
	})
	if err != nil {
		return "", err
	}
	path := filepath.Join(dir, "bare.elf")
	return path, os.WriteFile(path, append(image, Code...), 0o600)
}

// Order has the program add one to count bytes, stride apart from start, when it is next resumed.
// The byte that it then reports is the number of orders that it has ever done.
func Order(ram io.WriterAt, start, count, stride uint64) error {
	return binary.Write(io.NewOffsetWriter(ram, OrderAddress), binary.LittleEndian, [3]uint64{count, start, stride})
}
