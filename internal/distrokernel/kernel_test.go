package distrokernel

import (
	"bytes"
	"compress/gzip"
	"debug/elf"
	"encoding/binary"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/klauspost/compress/zstd"

	"github.com/kosa8-vmm/kosa8/internal/fault"
)

// module returns an x86-64 ELF file whose one section holds both its own name and the module's information.
func module(depends string) []byte {
	info := "\x00.modinfo\x00depends=" + depends + "\x00"
	header := elf.Header64{Machine: uint16(elf.EM_X86_64), Version: 1, Shoff: 64, Shentsize: 64, Shnum: 2, Shstrndx: 1}
	copy(header.Ident[:], "\x7fELF\x02\x01\x01")
	data, _ := binary.Append(nil, binary.LittleEndian, header)
	data, _ = binary.Append(data, binary.LittleEndian, []elf.Section64{{}, {Name: 1, Type: uint32(elf.SHT_STRTAB), Off: 192, Size: uint64(len(info))}})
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

var armImage = append(make([]byte, 56), "ARM\x64"...)

func TestUnpack(t *testing.T) {
	x86 := module("")
	for name, c := range map[string]struct {
		packed, want []byte
		arch         string
	}{
		"ELF":          {x86, x86, "amd64"},
		"bzImage gzip": {bzImage(gzipped(x86)), x86, "amd64"},
		"bzImage zstd": {bzImage(append(zstd.EncodeTo(nil, x86), "size"...)), x86, "amd64"},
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
	if !slices.Equal(names, []string{"base", "mid_dle", "top"}) || !bytes.Equal(modules[2].Data, module("mid-dle,built_in,base")) {
		t.Errorf("modules %q, %v", names, err)
	}
	if _, err := k.Modules("absent"); err == nil || !strings.Contains(err.Error(), "no module absent") {
		t.Errorf("a missing module: %v", err)
	}
}

func FuzzKernelAndModule(f *testing.F) {
	f.Add(bzImage(gzipped(module("a,b"))))
	f.Add(zboot(armImage))
	f.Add(module("a,b"))
	f.Fuzz(func(t *testing.T, data []byte) {
		if image, arch, err := unpack(data); err == nil && (len(image) == 0 || arch == "") {
			t.Error("accepted nothing as a kernel")
		}
		if plain, _, err := parseModule(data); err == nil && !hasAt(plain, 0, "\x7fELF") {
			t.Error("accepted a module that is not ELF")
		}
	})
}
