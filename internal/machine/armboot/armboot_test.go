package armboot

import (
	"bytes"
	"compress/gzip"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/klauspost/compress/zstd"
)

// plainImage is a kernel built for EFI, whose one section ends with the file.
func plainImage(change func([]byte)) []byte {
	data := make([]byte, 4096)
	copy(data, "MZ")
	le.PutUint64(data[0x08:], 0x80000)
	le.PutUint64(data[0x10:], 1<<20)
	copy(data[0x38:], "ARMd\x40\x00\x00\x00PE\x00\x00\x64\xaa\x01")
	le.PutUint32(data[0x58+16:], 3072)
	le.PutUint32(data[0x58+20:], 1024)
	if change != nil {
		change(data)
	}
	return data
}

func gzipped(data []byte) []byte {
	var packed bytes.Buffer
	w := gzip.NewWriter(&packed)
	_, _ = w.Write(data) // a buffer takes everything
	w.Close()
	return packed.Bytes()
}

func zboot(payload []byte) []byte {
	header := le.AppendUint32(le.AppendUint32([]byte("MZ\x00\x00zimg"), 128), uint32(len(payload)))
	return slices.Concat(header, make([]byte, 128-len(header)), payload, []byte("the unpacker's own code"))
}

func packings() map[string][]byte {
	plain := plainImage(nil)
	return map[string][]byte{
		"plain":           plain,
		"gzip":            gzipped(plain),
		"zboot with gzip": zboot(gzipped(plain)),
		"zboot with zstd": zboot(zstd.EncodeTo(nil, plain)),
	}
}

func TestEveryPackingGivesTheSameImage(t *testing.T) {
	for name, file := range packings() {
		image, err := ParseImage(file)
		if err != nil || !bytes.Equal(image.Data, plainImage(nil)) || image.Offset != 0x80000 || image.Size != 1<<20 {
			t.Errorf("%s: %d bytes, offset %#x, size %#x, %v", name, len(image.Data), image.Offset, image.Size, err)
		}
	}
}

func TestBadImagesAreNamed(t *testing.T) {
	packed := gzipped(plainImage(nil))
	for _, c := range []struct {
		reason string
		file   []byte
	}{
		{"not an arm64 Image", nil},
		{"not an arm64 Image", gzipped([]byte("\x7fELF"))},
		{"big-endian", plainImage(func(d []byte) { d[0x18] = 1 })},
		{"does not state its size", plainImage(func(d []byte) { clear(d[0x10:0x18]) })},
		{"where a kernel cannot go", plainImage(func(d []byte) { d[0x17] = 0xff })},
		{"where a kernel cannot go", plainImage(func(d []byte) { d[0x0f] = 0xff })},
		{"Image is truncated", plainImage(nil)[:4095]},
		{"Image is truncated", plainImage(nil)[:64]},
		{"cannot be unpacked", packed[:len(packed)-9]},
		{"file is truncated", zboot(packed)[:140]},
	} {
		if _, err := ParseImage(c.file); err == nil || !strings.Contains(err.Error(), c.reason) {
			t.Errorf("want %q, got %v", c.reason, err)
		}
	}
}

func FuzzParseImage(f *testing.F) {
	for _, file := range packings() {
		f.Add(file)
	}
	f.Fuzz(func(t *testing.T, file []byte) {
		image, err := ParseImage(file)
		if err == nil &&
			(image.Size < uint64(len(image.Data)) || image.Size > max(maxImageSize, uint64(len(file))) ||
				image.Offset >= 2<<20) {
			t.Fatalf("%d bytes, offset %#x, size %#x", len(image.Data), image.Offset, image.Size)
		}
	})
}

func TestDeviceTreeCompilerReadsTheTreeWithoutWarnings(t *testing.T) {
	machine := Machine{
		CPUs:      17,
		RAM:       Range{0x80010000, 5 << 30},
		Initramfs: Range{0x84000000, 0x123},
		Cmdline:   "quiet a=b",
		Serial: Device{
			0xc000000,
			0,
		},
		Generation: Device{0x80000000, 1},
		Virtio:     []Device{{0xc010000, 2}, {0xc010200, 3}},
	}
	tree, err := machine.Tree()
	if err != nil {
		t.Fatal(err)
	}
	if again, _ := machine.Tree(); bytes.Equal(tree, again) {
		t.Error("two machines got the same seed")
	}
	var warnings bytes.Buffer
	dtc := exec.Command("dtc", "-I", "dtb", "-O", "dts")
	dtc.Stdin, dtc.Stderr = bytes.NewReader(tree), &warnings
	source, err := dtc.Output()
	if err != nil || warnings.Len() > 0 {
		t.Fatalf("dtc, which scripts/deps installs: %v\n%s", err, &warnings)
	}
	for _, want := range []string{
		"cpu@f {", "cpu@100 {", `bootargs = "quiet a=b"`, "linux,initrd-end = <0x00 0x84000123>",
		"reg = <0x00 0x80010000 0x01 0x40000000>",
		"0xa000000 0x00 0x220000>", "virtio@c010200 {", "interrupts = <0x00 0x03 0x01>",
		`stdout-path = "/serial@c000000"`,
	} {
		if !bytes.Contains(source, []byte(want)) {
			t.Errorf("the tree lacks %s:\n%s", want, source)
		}
	}
}
