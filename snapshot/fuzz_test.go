package snapshot

import (
	"bytes"
	"io"
	"reflect"
	"testing"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

func fuzzImport(t *testing.T, s *Store, export []byte) {
	if err := importBytes(s, export); err == nil {
		n := get(t, s, "in")
		must(t, n.Export(ctx, io.Discard))
		must(t, n.Close())
		must(t, s.Remove(named("in")))
	} else if fault.CodeOf(err) == fault.Internal {
		t.Fatalf("%v has no cause", err)
	}
	wantEmpty(t, s)
}

func FuzzImport(f *testing.F) {
	s := open(f, f.TempDir())
	f.Add(v1Export(v1ExportBody, v1ExportData))
	f.Fuzz(func(t *testing.T, export []byte) { fuzzImport(t, s, export) })
}

// FuzzImportSealed gets past the checksums, as an attacker would.
func FuzzImportSealed(f *testing.F) {
	s := open(f, f.TempDir())
	f.Add(v1ExportBody, v1ExportData)
	f.Add(cat(v1Created, nums(0, 1), str("a"), nums(3, 1, 0, 1)), []byte("abc"))
	f.Fuzz(func(t *testing.T, body, data []byte) { fuzzImport(t, s, v1Export(body, data)) })
}

func FuzzManifest(f *testing.F) {
	f.Add(v1ManifestBody)
	f.Fuzz(func(t *testing.T, body []byte) {
		m, err := parseManifest(body, true)
		if err != nil {
			wantCode(t, err, fault.Corrupt, "")
			return
		}
		record, err := m.encode(manifestMagic)
		must(t, err)
		again, err := readManifest(bytes.NewReader(record), manifestMagic)
		must(t, err)
		if !reflect.DeepEqual(m, again) {
			t.Fatalf("%+v became %+v", m, again)
		}
		for _, l := range m.streams {
			for _, r := range l.runs {
				(&census{}).mark(r)
				if e := l.extent(
					r,
				); int(r.pack) >= len(m.packs) || e.Offset < 0 || e.Length <= 0 ||
					e.Offset+e.Length > l.size {
					t.Fatalf("accepted %+v", r)
				}
			}
		}
	})
}

func FuzzPack(f *testing.F) {
	f.Add(v1Pack(), false)
	f.Add(v1Pack(), true)
	f.Fuzz(func(t *testing.T, data []byte, reseal bool) {
		if end := len(data) - packTrailerSize; reseal && end >= 0 {
			if start := end - int(le.Uint32(data[end:]))*tableEntrySize; start >= 0 {
				data = cat(data[:end+4], sha(data[start:end]))
			}
		}
		file, err := parsePack(bytes.NewReader(data), int64(len(data)))
		if err != nil {
			return
		}
		p := &pack{file: file}
		(&pageIndex{places: map[uint64]indexedPlace{}, seen: map[*pack]int{}}).add(p)
		var reader pageReader
		for page := range uint32(64) {
			hashCache{}.of(p, page)
			if _, err := reader.page(p, page); err != nil {
				wantCode(t, err, fault.Corrupt, "")
			}
		}
	})
}
