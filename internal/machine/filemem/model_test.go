package filemem

import (
	"bytes"
	"flag"
	"hash/crc32"
	"io"
	"slices"
	"testing"

	"pgregory.net/rapid"
)

// modelled is a memory and what it must hold.
type modelled struct {
	*Memory
	guest *guest // nil until it has run
	want  []byte
}

func (c *modelled) check(t *rapid.T) {
	expect(t, c.Memory, 0, c.want)
	extents, err := c.Extents()
	check(t, err)
	var end int64
	for _, e := range append(extents, Extent{Offset: c.size, Length: 0}) {
		if gap := c.want[end:e.Offset]; bytes.Count(gap, []byte{0}) != len(gap) {
			t.Fatalf("there is data before %v that no extent lists", e)
		}
		end = e.Offset + e.Length
	}
}

func checksum(t *rapid.T, l *layer) uint32 {
	sum := crc32.NewIEEE()
	_, err := io.Copy(sum, io.NewSectionReader(l.file, 0, 1<<40))
	check(t, err)
	return sum.Sum32()
}

func TestForksMatchAModelAndNoLayerChanges(t *testing.T) {
	for name, value := range map[string]string{"rapid.seed": "1", "rapid.checks": "8"} {
		if f := flag.Lookup(name); f.Value.String() == f.DefValue {
			check(t, f.Value.Set(value))
		}
	}
	atEachPageSize(t, func(t *testing.T, page int64) {
		dir, files, mapped := t.TempDir(), openFiles(t), mappings.Load()
		rapid.Check(t, func(t *rapid.T) {
			others := rapid.SampledFrom([]int64{0, int64(spareMappings() - 400)}).Draw(t, "other mappings")
			mappings.Add(others)
			defer mappings.Add(-others)
			runModel(t, dir, page)
		})
		if openFiles(t) != files || mappings.Load() != mapped {
			t.Errorf("%d files and %d mappings were left", openFiles(t)-files, mappings.Load()-mapped)
		}
	})
}

func runModel(t *rapid.T, dir string, page int64) {
	const size = 6 << 20
	whole := t // a copy outlives the step that made it
	root := newMemory(t, size, dir)
	root.dir.inRAM = hostTracksPages && rapid.Bool().Draw(t, "in RAM")
	if !root.dir.inRAM && rapid.Bool().Draw(t, "clones") {
		root.dir.clone = cloneByCopying
	}
	copies, sums := []*modelled{{Memory: root, want: make([]byte, size)}}, map[*layer]uint32{}
	pick := func(t *rapid.T) *modelled { return copies[rapid.IntRange(0, len(copies)-1).Draw(t, "copy")] }
	extent := func(t *rapid.T) Extent {
		offset := rapid.Int64Range(0, size/page-1).
			Draw(t, "page")*
			page + rapid.SampledFrom([]int64{0, 1, page - 1}).
			Draw(t, "within")
		return Extent{
			Offset: offset,
			Length: min(size-offset, rapid.SampledFrom([]int64{1, 2, page, 5 * page, 3 << 20}).Draw(t, "length")),
		}
	}
	value := rapid.SampledFrom([]byte{0, 1, 2, 3, 4, 5})
	running := func(t *rapid.T) *modelled {
		c := pick(t)
		if c.guest == nil {
			c.guest = newGuest(t, c.Memory, rapid.Bool().Draw(t, "protects"))
		}
		return c
	}
	remove := func(n int) {
		copies[n].check(t)
		copies[n].Close()
		copies = slices.Delete(copies, n, n+1)
	}
	forkOne := func(t *rapid.T) {
		c := pick(t)
		child := &modelled{Memory: fork(whole, c.Memory), want: slices.Clone(c.want)}
		if len(child.base.runs) > maxRuns || len(child.base.layers) > maxLayers {
			t.Fatalf("an image has %d runs in %d layers", len(child.base.runs), len(child.base.layers))
		}
		for _, l := range child.base.layers {
			if _, known := sums[l]; !known {
				sums[l] = checksum(t, l)
			}
		}
		child.check(t)
		if copies = append(copies, child); len(copies) > 4 {
			remove(rapid.IntRange(0, 4).Draw(t, "closed"))
		}
	}
	t.Repeat(map[string]func(*rapid.T){
		"fork": forkOne, "fork again": forkOne,
		"device write": func(t *rapid.T) {
			c, e := pick(t), extent(t)
			data := bytes.Repeat([]byte{value.Draw(t, "value")}, int(e.Length))
			write(t, c.Memory, e.Offset, data)
			copy(c.want[e.Offset:], data)
		},
		"guest write": func(t *rapid.T) {
			c, e := running(t), extent(t)
			data := bytes.Repeat([]byte{value.Draw(t, "value")}, int(e.Length))
			c.guest.write(e.Offset, data)
			copy(c.want[e.Offset:], data)
		},
		"scattered guest writes": func(t *rapid.T) {
			c, data := running(t), []byte{value.Draw(t, "value")}
			at, stride := extent(t).Offset, page*rapid.Int64Range(2, 40).Draw(t, "stride")
			for ; at < size; at += stride {
				c.guest.write(at, data)
				c.want[at] = data[0]
			}
		},
		"discard": func(t *rapid.T) {
			c, e := pick(t), extent(t)
			e = c.extent(c.touched(e))
			check(t, c.Discard(e))
			// The pages may hold anything now, but every later fork must agree with it.
			check(t, c.Gather(c.want[e.Offset:][:e.Length], []Extent{e}))
		},
		"read": func(t *rapid.T) { pick(t).check(t) },
	})
	for l, sum := range sums {
		if l.holders.Load() > 0 && checksum(t, l) != sum {
			t.Fatalf("a layer was written after it was mapped")
		}
	}
	for len(copies) > 0 {
		remove(0)
	}
}
