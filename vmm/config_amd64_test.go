package vmm

import (
	"bytes"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"syscall"
	"testing"

	"github.com/kosa8-vmm/kosa8/cow"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/dev/bare"
	"github.com/kosa8-vmm/kosa8/internal/machine/hv"
)

// smallBzImage has a bzImage's header, and one sector of code.
func smallBzImage() []byte {
	image := make([]byte, 3*512)
	image[0x1f1], image[0x236] = 1, 1 // setup sectors, 64-bit entry
	copy(image[0x202:], "HdrS\x0f\x02")
	le.PutUint32(image[0x1f4:], 512/16)
	le.PutUint64(image[0x258:], 16<<20)
	le.PutUint32(image[0x260:], 8<<20)
	return image
}

func TestBadConfigIsNamedBeforeAnythingStarts(t *testing.T) {
	dir := t.TempDir()
	file := func(name string, data []byte) string {
		check(t, os.WriteFile(filepath.Join(dir, name), data, 0o600))
		return filepath.Join(dir, name)
	}
	good, fifo := must(bare.WriteKernel(dir))(t), filepath.Join(dir, "fifo")
	check(t, syscall.Mkfifo(fifo, 0o600))
	for want, config := range map[string]Config{
		"65 CPUs":                   {Kernel: good, CPUs: 65},
		"1000 bytes of memory":      {Kernel: good, Memory: 1000},
		"disk 0 cannot have":        {Kernel: good, Disks: []Disk{{ReadOnly: bytes.NewReader(nil)}}},
		"command line":              {Kernel: good, Cmdline: strings.Repeat("x", 3000)},
		"cannot read the kernel":    {Kernel: filepath.Join(dir, "missing")},
		"cannot read the initramfs": {Kernel: good, Initramfs: filepath.Join(dir, "missing")},
		"not a regular file":        {Kernel: fifo},
		"neither a bzImage":         {Kernel: file("text", []byte("hello"))},
		"ELF file is truncated":     {Kernel: file("cut", must(os.ReadFile(good))(t)[:130])},
		"bzImage is truncated":      {Kernel: file("short", smallBzImage()[:1200])},
		"more memory":               {Kernel: file("bzImage", smallBzImage()), Memory: 16 << 20},
	} {
		if _, err := Boot(t.Context(), config); fault.CodeOf(err) != fault.Invalid ||
			!strings.Contains(err.Error(), want) {
			t.Errorf("want %q, got %v", want, err)
		}
	}
}

func TestBadStateIsRefusedByCause(t *testing.T) {
	for state, want := range map[string]fault.Code{
		``:                               fault.Corrupt,
		`{"version":1,"arch":"amd`:       fault.Corrupt,
		`{"version":3,"shape":"new"}`:    fault.Incompatible,
		`{"version":1,"arch":"riscv64"}`: fault.Incompatible,
		`{"version":1,"arch":"amd64","shape":{"cpus":-1}}`:                 fault.Corrupt,
		`{"version":1,"arch":"amd64","shape":{"cpus":1,"memory":2097152}}`: fault.Corrupt, // its devices are missing
	} {
		if err := CheckState([]byte(state)); fault.CodeOf(err) != want {
			t.Errorf("%s: want %s, got %v", state, want, err)
		}
	}
}

func TestStoredHotPagesAreBounded(t *testing.T) {
	const memory = 64 << 20
	good := hv.HotPages{
		Written: []cow.Extent{{Offset: memory - 4096, Length: 4096}},
		Used:    []cow.Extent{{Length: hv.MaxHotUsed}},
	}
	if got := must(storePages(good).load(memory))(t); !reflect.DeepEqual(got, good) {
		t.Errorf("stored %v, and loaded %v", good, got)
	}
	for _, bad := range []string{
		`"written":[[-4096,4096]]`, `"written":[[0,0]]`, `"written":[[0,4194304],[0,4096]]`,
		`"used":[[67108864,4096]]`, `"used":[[9223372036854775807,4096]]`, `"used":[[0,33554432]]`,
	} {
		err := CheckState(
			[]byte(`{"version":1,"arch":"amd64","shape":{"cpus":1,"memory":67108864},"hot":{` + bad + `}}`),
		)
		if fault.CodeOf(err) != fault.Corrupt || !strings.Contains(err.Error(), "hot pages") {
			t.Errorf("%s: got %v", bad, err)
		}
	}
}

func FuzzKernel(f *testing.F) {
	path, err := bare.WriteKernel(f.TempDir())
	if err != nil {
		f.Fatal(err)
	}
	program, _ := os.ReadFile(path)
	f.Add(program)
	f.Add(smallBzImage())
	f.Fuzz(func(t *testing.T, data []byte) {
		k, err := parseKernel(data)
		if err != nil {
			return
		}
		for _, s := range k.segments {
			if s.address < kernelFloor || s.address+uint64(len(s.data)) > k.end {
				t.Fatalf("%d bytes go to %#x, and the kernel ends at %#x", len(s.data), s.address, k.end)
			}
		}
	})
}
