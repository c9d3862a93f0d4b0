package snapshot

import (
	"bytes"
	"errors"
	"io"
	"slices"
	"testing"
	"testing/iotest"

	"github.com/kosa8-vmm/kosa8/cow"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

func importBytes(s *Store, b []byte) error {
	_, err := s.Import(ctx, named("in"), bytes.NewReader(b), ImportOptions{MaxSize: 8 << 20})
	return err
}

func TestExportMovesEverythingToAnotherStore(t *testing.T) {
	from, to := open(t, t.TempDir()), open(t, t.TempDir())
	ram, disk := noise(1, 700), noise(2, 3)[:9000]
	save(t, from, "base", everyOther(ram, 3))
	contents := holding(dense(ram))
	contents.Streams["disk"], contents.Streams["empty"] = dense(disk), counted{size: 1 << 44}
	saved, err := from.Save(ctx, named("a"), contents)
	must(t, err)
	info, err := to.Import(ctx, named("b"), iotest.HalfReader(bytes.NewReader(exported(t, from, "a"))), ImportOptions{
		Vet: func(blobs map[string][]byte, sizes map[string]int64) error {
			if sizes["disk"] != 9000 || sizes["empty"] != 1<<44 {
				t.Errorf("sizes are %v", sizes)
			}
			blobs["state"] = append(blobs["state"], '!')
			return nil
		},
	})
	must(t, err)
	wantStored(t, to, "b", ram)
	n, w := get(t, to, "b"), &target{data: make([]byte, len(disk))}
	must(t, n.Load(ctx, "disk", w, nil))
	if !bytes.Equal(w.data, disk) || string(n.Blob("state")) != "registers!" ||
		!slices.Equal(n.Streams(), []string{"disk", "empty", "ram"}) {
		t.Errorf("the copy differs: blob %q, streams %v", n.Blob("state"), n.Streams())
	}
	if info.Size != saved.Size+1 || !info.Created.Equal(saved.Created) {
		t.Errorf("imported %+v from %+v", info, saved)
	}
}

func TestDifferenceSkipsEqualPagesStoredTwice(t *testing.T) {
	here, there := open(t, t.TempDir()), open(t, t.TempDir())
	a := noise(1, 40)
	b := everyOther(a, 2)
	save(t, here, "a", a)
	save(t, there, "b", b)
	wantLoad(t, get(t, there, "b"), get(t, here, "a"), a, b)
}

func TestEveryTruncationAndFlipIsRefused(t *testing.T) {
	from, s := open(t, t.TempDir()), open(t, t.TempDir())
	save(t, from, "a", v1Stream)
	export := exported(t, from, "a")
	for at := range export {
		wantCode(t, importBytes(s, export[:at]), fault.Corrupt, "truncated")
		flipped := slices.Clone(export)
		flipped[at] ^= 0x10
		if err := importBytes(s, flipped); err == nil { // zstd has bits that mean nothing
			wantStored(t, s, "in", v1Stream)
			removeAll(t, s)
		} else if fault.CodeOf(err) == fault.Internal {
			t.Fatalf("byte %d: %v has no cause", at, err)
		}
		wantEmpty(t, s)
	}
}

func TestHostileExportsAreRefusedByCause(t *testing.T) {
	stream := func(fields ...int) []byte { return cat(v1Created, nums(0, 1), str("ram"), nums(fields...)) }
	good, record := v1Export(v1ExportBody, v1ExportData), v1Record("kosa8exp", v1ExportBody)
	bomb := frame(make([]byte, 32<<20))
	bombRecord := cat([]byte("kosa8exp"), u32(1), u32(100), u32(len(bomb)), bomb)
	skippable := cat(u32(0x184d2a50), u32(0))
	for name, c := range map[string]struct {
		export []byte
		code   fault.Code
		words  string
	}{
		"another file":     {[]byte("\x1f\x8b"), fault.Invalid, "not an exported"},
		"newer":            {cat([]byte("kosa8exp"), u32(2)), fault.Incompatible, "version 2 is newer"},
		"huge description": {cat([]byte("kosa8exp"), u32(1), u32(1<<31), u32(9)), fault.Exhausted, "too large"},
		"description bomb": {cat(bombRecord, sha(bombRecord)), fault.Corrupt, "corrupt"},
		"huge data":        {v1Export(stream(1<<40, 1, 0, 1<<28), nil), fault.Exhausted, "the limit is"},
		"huge stream":      {v1Export(stream(1<<62, 0), nil), fault.Exhausted, "too large"},
		"huge blob": {
			v1Export(cat(v1Created, nums(1), str("a"), nums(1<<40)), nil), fault.Exhausted, "too large",
		},
		"many runs":        {v1Export(stream(1<<40, 1<<30), nil), fault.Exhausted, "too large"},
		"run past the end": {v1Export(stream(4096, 1, 1, 1), pageA), fault.Corrupt, "run length"},
		"path as a name":   {v1Export(cat(v1Created, nums(1), str("../a"), nums(0, 0)), nil), fault.Corrupt, "name"},
		"repeated name": {
			v1Export(cat(v1Created, nums(2), str("a"), nums(0), str("a"), nums(0, 0)), nil), fault.Corrupt, "name",
		},
		"other pages": {
			cat(record, frame(cat(bytes.ToLower(v1ExportData), sha(cat(record, v1ExportData))))), fault.Corrupt,
			"checksum",
		},
		"data bomb":       {cat(good, frame(make([]byte, 4<<20))), fault.Corrupt, "more than"},
		"huge window":     {cat(record, u32(0xfd2fb528), []byte{0, 0xa0, 1, 0, 0}), fault.Corrupt, "exceeded"},
		"endless padding": {cat(good, bytes.Repeat(skippable, 1<<18)), fault.Corrupt, "far longer"},
		"trailing bytes":  {cat(good, []byte("and more")), fault.Corrupt, "corrupt"},
	} {
		t.Run(name, func(t *testing.T) {
			s := open(t, t.TempDir())
			wantCode(t, importBytes(s, c.export), c.code, c.words)
			wantEmpty(t, s)
		})
	}
}

func TestImportKeepsTheCallersErrors(t *testing.T) {
	s := open(t, t.TempDir())
	export := v1Export(v1ExportBody, v1ExportData)
	r, wrongCPU := bytes.NewReader(export), fault.New(fault.Incompatible, "no AVX-512 here")
	_, err := s.Import(ctx, named("a"), r,
		ImportOptions{Vet: func(map[string][]byte, map[string]int64) error { return wrongCPU }})
	if read := len(export) - r.Len(); !errors.Is(err, wrongCPU) || read != len(v1Record("kosa8exp", v1ExportBody)) {
		t.Errorf("got %v after %d bytes", err, read)
	}
	for at := range len(export) + 1 {
		broken := io.MultiReader(bytes.NewReader(export[:at]),
			iotest.ErrReader(fault.New(fault.Unavailable, "line down")))
		_, err := s.Import(ctx, named("a"), broken, ImportOptions{})
		wantCode(t, err, fault.Unavailable, "line down")
	}
	wantEmpty(t, s)
}

// onRead runs a function when it is reached in a MultiReader.
type onRead func()

func (f onRead) Read([]byte) (int, error) { f(); return 0, io.EOF }

func TestSlowImportHoldsUpNoSaveAndOverwritesNone(t *testing.T) {
	s := open(t, t.TempDir())
	mine := noise(1, 2)
	slow := io.MultiReader(bytes.NewReader(v1Export(v1ExportBody, v1ExportData)), onRead(func() {
		_, err := s.Save(ctx, named("a"), Contents{Streams: map[string]cow.Sparse{"ram": dense(mine)}})
		must(t, err)
	}))
	_, err := s.Import(ctx, named("a"), slow, ImportOptions{})
	wantCode(t, err, fault.Exists, "already exists")
	wantStored(t, s, "a", mine)
	removeAll(t, s)
}
