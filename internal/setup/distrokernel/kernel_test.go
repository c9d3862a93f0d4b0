package distrokernel

import (
	"bytes"
	"compress/gzip"
	"debug/elf"
	"debug/pe"
	"encoding/binary"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/klauspost/compress/zstd"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// module returns an x86-64 ELF file whose one section holds both its own name and the module's information.
func module(depends string) []byte {
	info := "\x00.modinfo\x00depends=" + depends + "\x00"
	header := elf.Header64{Machine: uint16(elf.EM_X86_64), Version: 1, Shoff: 64, Shentsize: 64, Shnum: 2, Shstrndx: 1}
	copy(header.Ident[:], "\x7fELF\x02\x01\x01")
	data, _ := binary.Append(nil, binary.LittleEndian, header)
	data, _ = binary.Append(data, binary.LittleEndian,
		[]elf.Section64{{}, {Name: 1, Type: uint32(elf.SHT_STRTAB), Off: 192, Size: uint64(len(info))}})
	return append(data, info...)
}

func gzipped(data []byte) []byte {
	var out bytes.Buffer
	w := gzip.NewWriter(&out)
	_, _ = w.Write(data)
	w.Close()
	return out.Bytes()
}

func bzImage(payload []byte) []byte {
	setup := make([]byte, 1024+16)
	setup[0x1f1] = 1
	copy(setup[0x202:], "HdrS")
	binary.LittleEndian.PutUint32(setup[0x248:], 16)
	binary.LittleEndian.PutUint32(setup[0x24c:], uint32(len(payload)))
	return slices.Concat(setup, payload, []byte("the decompressor"))
}

func zboot(payload []byte) []byte {
	header := make([]byte, 1024)
	copy(header[4:], "zimg")
	binary.LittleEndian.PutUint32(header[8:], 1024)
	binary.LittleEndian.PutUint32(header[12:], uint32(len(payload)))
	return append(header, payload...)
}

// uki returns an arm64 EFI program with a kernel among its sections, padded as a linker would.
func uki(linux []byte) []byte {
	file := make([]byte, 128)
	copy(file, "MZ")
	file[0x3c] = 128
	file, _ = binary.Append(append(file, "PE\x00\x00"...), binary.LittleEndian,
		pe.FileHeader{Machine: pe.IMAGE_FILE_MACHINE_ARM64, NumberOfSections: 2})
	size := uint32(len(linux))
	file, _ = binary.Append(file, binary.LittleEndian, []pe.SectionHeader32{
		{Name: [8]byte([]byte(".dtbauto")), PointerToRawData: 512, VirtualSize: 8, SizeOfRawData: 512},
		{Name: [8]byte([]byte(".linux\x00\x00")), PointerToRawData: 1024, VirtualSize: size, SizeOfRawData: size + 99},
	})
	return slices.Concat(file, make([]byte, 1024-len(file)), linux, make([]byte, 99))
}

// built compresses data with the command that the kernel's build uses, and appends its size as that does.
func built(t *testing.T, data []byte, command ...string) []byte {
	cmd := exec.Command(command[0], command[1:]...)
	cmd.Stdin = bytes.NewReader(data)
	packed, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s, which scripts/deps installs: %v", command[0], err)
	}
	return binary.LittleEndian.AppendUint32(packed, uint32(len(data)))
}

var armImage = append(make([]byte, 56), "ARM\x64"...)

func TestUnpack(t *testing.T) {
	// The calls are what the x86 filter rewrites, and the long kernel fills more than one of LZ4's blocks.
	x86 := append(module(""), bytes.Repeat([]byte("\xe8\x10\x00\x00\x00\x90"), 2000)...)
	long := append(x86, make([]byte, 9<<20)...)
	xz := built(t, x86, "xz", "--check=crc32", "--x86", "--lzma2=dict=128MiB,mf=hc3")
	for name, c := range map[string]struct {
		packed, want []byte
		arch         string
	}{
		"ELF":          {x86, x86, "amd64"},
		"bzImage gzip": {bzImage(gzipped(x86)), x86, "amd64"},
		"bzImage zstd": {bzImage(append(zstd.EncodeTo(nil, x86), "size"...)), x86, "amd64"},
		"bzImage LZ4":  {bzImage(built(t, long, "lz4", "-l")), long, "amd64"},
		"bzImage xz":   {bzImage(xz), x86, "amd64"},
		"UKI of Image": {uki(armImage), armImage, "arm64"},
		"UKI of gzip":  {uki(gzipped(armImage)), armImage, "arm64"},
		"UKI of zboot": {uki(zboot(zstd.EncodeTo(nil, armImage))), armImage, "arm64"},
		"cut UKI":      {packed: uki(armImage)[:1050]},
		"cut xz":       {packed: bzImage(xz[:len(xz)-20])},
		"Image.gz":     {gzipped(armImage), armImage, "arm64"},
		"zboot":        {zboot(gzipped(armImage)), armImage, "arm64"},
		"truncated":    {packed: bzImage(gzipped(x86))[:1050]},
		"text":         {packed: []byte("hello")},
	} {
		image, arch, err := unpack(c.packed)
		if !bytes.Equal(image, c.want) || arch != c.arch || (err == nil) != (c.want != nil) {
			t.Errorf("%s: %d bytes for %q, %v", name, len(image), arch, err)
		}
	}
}

func TestNewestKernelAndItsModules(t *testing.T) {
	root := t.TempDir()
	for name, data := range map[string][]byte{
		"boot/vmlinuz-6.9.0": armImage, "lib/modules/6.9.0/modules.builtin": nil,
		"lib/modules/7.0.0/modules.builtin":    nil, // has no image
		"boot/vmlinuz-6.12.1":                  armImage,
		"lib/modules/6.12.1/modules.builtin":   []byte("kernel/drivers/built-in.ko\n"),
		"lib/modules/6.12.1/kernel/top.ko.gz":  gzipped(module("mid-dle,built_in,base")),
		"lib/modules/6.12.1/kernel/mid-dle.ko": module("base"),
		"lib/modules/6.12.1/kernel/base.ko":    module(""),
	} {
		path := filepath.Join(root, name)
		if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(path, data, 0o600); err != nil {
			t.Fatal(err)
		}
	}
	k, err := Find(root)
	if err != nil || k.Release != "6.12.1" || !k.AtLeast(6, 12) || k.AtLeast(6, 13) {
		t.Fatalf("found %+v, %v", k, err)
	}
	if _, err := k.Image("amd64"); fault.CodeOf(err) != fault.Incompatible {
		t.Errorf("another architecture: %v", err)
	}
	modules, err := k.Modules("absent?", "top", "base", "built-in")
	var names []string
	for _, m := range modules {
		names = append(names, m.Name)
	}
	if !slices.Equal(names, []string{"base", "mid_dle", "top"}) ||
		!bytes.Equal(modules[2].Data, module("mid-dle,built_in,base")) {
		t.Errorf("modules %q, %v", names, err)
	}
	if _, err := k.Modules("absent"); err == nil || !strings.Contains(err.Error(), "no module absent") {
		t.Errorf("a missing module: %v", err)
	}
}

func FuzzKernelAndModule(f *testing.F) {
	f.Add(bzImage(gzipped(module("a,b"))))
	f.Add(zboot(armImage))
	f.Add(uki(armImage))
	f.Add(module("a,b"))
	f.Fuzz(func(t *testing.T, data []byte) {
		if image, arch, err := unpack(data); err == nil && (len(image) == 0 || arch == "") {
			t.Error("accepted nothing as a kernel")
		}
		if m, err := parseModule(data); err == nil && !bytes.HasPrefix(m.Data, []byte(elf.ELFMAG)) {
			t.Error("accepted a module that is not ELF")
		}
	})
}
