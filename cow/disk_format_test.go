package cow

import (
	"encoding/binary"
	"hash/crc32"
	"slices"
	"strings"
	"testing"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

func TestDamageTouchesOnlyThatDisk(t *testing.T) {
	flip := func(at int) func([]byte) []byte { return func(b []byte) []byte { b[at] ^= 2; return b } }
	cut := func(n int) func([]byte) []byte { return func(b []byte) []byte { return b[:len(b)-n] } }
	loop := func(b []byte) []byte {
		h, _, _ := decodeLayerMap("", b)
		h.parent = h.id
		return append(h.encode(), b[layerHeaderSize:]...)
	}
	for _, c := range []struct {
		suffix string
		damage func([]byte) []byte // nil removes the file
		code   fault.Code
		cause  string
	}{
		{recordSuffix, flip(0), fault.Corrupt, "not in kosa8's disk format"},
		{recordSuffix, flip(8), fault.Incompatible, "version 3"},
		{recordSuffix, flip(20), fault.Corrupt, "checksum"},
		{recordSuffix, cut(diskRecordSize), fault.Corrupt, "truncated"},
		{mapSuffix, flip(8), fault.Incompatible, "version 3"},
		{mapSuffix, flip(20), fault.Corrupt, "checksum"},
		{mapSuffix, flip(layerHeaderSize + mapEntrySize + 9), fault.Corrupt, "damaged entry"},
		{mapSuffix, cut(mapEntrySize), fault.Corrupt, "truncated"},
		{mapSuffix, loop, fault.Corrupt, "its own ancestor"},
		{mapSuffix, nil, fault.Corrupt, "missing"},
		{dataSuffix, cut(1), fault.Corrupt, "truncated"},
		{dataSuffix, nil, fault.Corrupt, "missing"},
	} {
		t.Run(c.suffix+" "+c.cause, func(t *testing.T) {
			host := newSimHost()
			s := simDiskStore(t, host)
			good := newTestDisk(t, s, 1<<20)
			diskMust(t, good.SetName("good"), fillDisk(good, 0, 4096, 1))
			bad := forkTestDisk(t, good)
			diskMust(t, bad.SetName("bad"), fillDisk(bad, 4096, 4096, 2), bad.Flush(), fillDisk(bad, 8192, 4096, 2))
			file := layerFileName(bad.head.id, c.suffix)
			if c.suffix == recordSuffix {
				file = "bad" + recordSuffix
			}
			diskMust(t, s.Close())
			folder := &diskFolder{hostFolder: host}
			intact, err := folder.readFile(file, 1<<20)
			diskMust(t, err, folder.remove(file))
			if c.damage != nil {
				diskMust(t, folder.writeFile(file, c.damage(slices.Clone(intact)), true))
			}

			s = simDiskStore(t, host)
			if _, err := s.Open("bad"); fault.CodeOf(err) != c.code || !strings.Contains(err.Error(), c.cause) {
				t.Errorf("got %v, want code %s and %q", err, c.code, c.cause)
			}
			// This hides all of the shared layer, which looks unneeded while the bad disk cannot be read.
			good = openTestDisk(t, s, "good")
			diskMust(t, checkDiskFill(good, 0, 4096, 1), fillDisk(good, 0, 4096, 3), good.Flush(), good.Close(),
				s.Settle())

			repaired := &diskFolder{hostFolder: host.afterKill()}
			diskMust(t, repaired.writeFile(file, intact, true))
			bad = openTestDisk(t, simDiskStore(t, repaired.hostFolder.(*simHost)), "bad")
			diskMust(t, checkDiskFill(bad, 0, 4096, 1), checkDiskFill(bad, 4096, 8192, 2))

			diskMust(t, s.Remove("bad"), s.Remove("good"), s.Settle())
			if len(host.files) > 0 {
				t.Errorf("files remain: %v", host.files)
			}
		})
	}
}

// repairChecksums lets the fuzzer past the checksums of a header and the entries after it.
func repairChecksums(data []byte, headerSize int) []byte {
	data = slices.Clone(data)
	for rest, n := data, headerSize; len(rest) >= n; rest, n = rest[n:], mapEntrySize {
		binary.LittleEndian.PutUint32(rest[n-4:], crc32.Checksum(rest[:n-4], diskChecksumTable))
	}
	return data
}

func FuzzDiskFormat(f *testing.F) {
	entry := appendMapEntry(nil, 0, &chunkMap{data: clusterRange(0, 2), zero: clusterRange(2, 5)})
	root := append(layerHeader{id: 1, file: 1, entries: 1}.encode(), entry...)
	top := slices.Concat(layerHeader{id: 2, parent: 1, file: 2, entries: 1}.encode(), entry, entry[:70])
	f.Add(diskRecord{1 << 20, 2}.encode(), root, top, false)
	f.Add(diskRecord{5000, 2}.encode(), root, top, true)
	f.Add(diskRecord{1, 1}.encode(), top, root, true)
	f.Add([]byte{}, []byte(mapMagic), []byte{}, false)
	f.Fuzz(func(t *testing.T, record, root, top []byte, repair bool) {
		if repair {
			record = repairChecksums(record, diskRecordSize)
			root, top = repairChecksums(root, layerHeaderSize), repairChecksums(top, layerHeaderSize)
		}
		host := newSimHost()
		folder, data := &diskFolder{hostFolder: host}, make([]byte, 4*clusterSize)
		for name, contents := range map[string][]byte{
			"d" + recordSuffix: record, layerFileName(1, mapSuffix): root, layerFileName(2, mapSuffix): top,
			layerFileName(1, dataSuffix): data, layerFileName(2, dataSuffix): data,
		} {
			diskMust(t, folder.writeFile(name, contents, false))
		}
		s := simDiskStore(t, host)
		if d, err := s.Open("d"); err == nil {
			extents, err := d.Extents()
			diskMust(t, err)
			for _, e := range extents {
				if e.Length <= 0 || e.Offset+e.Length > d.Size() {
					t.Fatalf("extent %v lies outside %d bytes", e, d.Size())
				}
				diskMust(t, checkDiskFill(d, e.Offset, e.Length, 0))
			}
			diskMust(t, fillDisk(d, d.Size()-1, 1, 1), d.Flush(), s.Settle(), checkDiskFill(d, d.Size()-1, 1, 1),
				d.Close())
		} else if code := fault.CodeOf(err); code != fault.Corrupt && code != fault.Incompatible {
			t.Fatalf("%v has code %s", err, code)
		}
		diskMust(t, s.Remove("d"), s.Settle())
		if len(host.files) > 0 {
			t.Errorf("files remain: %v", host.files)
		}
	})
}
