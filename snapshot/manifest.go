package snapshot

import (
	"encoding/binary"
	"io"
	"maps"
	"slices"
	"time"
)

// A manifest describes one snapshot. That of an export has no packs, and its runs have no places.
type manifest struct {
	created time.Time
	added   int64 // bytes of packs that the save wrote
	packs   []packID
	blobs   map[string][]byte
	streams map[string]layout
}

func sortedNames[V any](m map[string]V) []string { return slices.Sorted(maps.Keys(m)) }

func (m *manifest) logicalSize() (size int64) {
	for _, blob := range m.blobs {
		size += int64(len(blob))
	}
	for _, l := range m.streams {
		for _, r := range l.runs {
			size += l.extent(r).Length
		}
	}
	return size
}

func (m *manifest) encode(magic string) ([]byte, error) {
	body := le.AppendUint64(nil, uint64(m.created.UnixNano()))
	number := func(n int64) { body = binary.AppendUvarint(body, uint64(n)) }
	text := func(b []byte) {
		number(int64(len(b)))
		body = append(body, b...)
	}
	placed := magic == manifestMagic
	if placed {
		number(m.added)
		number(int64(len(m.packs)))
		for _, id := range m.packs {
			body = append(body, id[:]...)
		}
	}
	number(int64(len(m.blobs)))
	for _, name := range sortedNames(m.blobs) {
		text([]byte(name))
		text(m.blobs[name])
	}
	number(int64(len(m.streams)))
	for _, name := range sortedNames(m.streams) {
		l := m.streams[name]
		text([]byte(name))
		number(l.size)
		number(int64(len(l.runs)))
		var end int64
		for _, r := range l.runs {
			number(r.at - end)
			number(r.count)
			end = r.end()
			if placed {
				place := int64(r.page) * 2
				if r.repeat {
					place++
				}
				number(int64(r.pack))
				number(place)
			}
		}
	}
	return sealRecord(magic, body)
}

func readManifest(r io.Reader, magic string) (*manifest, error) {
	body, err := readRecord(r, magic)
	if err != nil {
		return nil, err
	}
	return parseManifest(body, magic == manifestMagic)
}

func parseManifest(body []byte, placed bool) (*manifest, error) {
	p := &parser{rest: body, placed: placed}
	m := &manifest{blobs: map[string][]byte{}, streams: map[string]layout{}}
	if created := p.bytes(8); p.err == nil {
		m.created = time.Unix(0, int64(le.Uint64(created)))
	}
	if placed {
		m.added = p.number("stored size", 1<<62)
		for n := p.limited("packs", maxPacks); n > 0; n-- {
			if id := p.bytes(int64(len(packID{}))); p.err == nil {
				m.packs = append(m.packs, packID(id))
			}
		}
	}
	name, room := "", int64(maxBlobBytes)
	for n := p.limited("blobs", maxNames); n > 0; n-- {
		name = p.nameAfter(name)
		m.blobs[name] = slices.Clone(p.bytes(p.limited("bytes in a blob", room)))
		room -= int64(len(m.blobs[name]))
	}
	name, room = "", maxRuns
	for n := p.limited("streams", maxNames); n > 0; n-- {
		name = p.nameAfter(name)
		m.streams[name] = p.layout(room, len(m.packs))
		room -= int64(len(m.streams[name].runs))
	}
	if len(p.rest) > 0 {
		p.fail(corrupt("its description has %d bytes too many", len(p.rest)))
	}
	if p.err != nil {
		return nil, p.err
	}
	return m, nil
}

// parser reads a body that nobody vouches for. After its first error it returns zeros.
type parser struct {
	rest   []byte
	placed bool
	err    error
}

func (p *parser) fail(err error) {
	if p.err == nil {
		p.err, p.rest = err, nil
	}
}

func (p *parser) bytes(n int64) []byte {
	if n > int64(len(p.rest)) {
		p.fail(corrupt("its description ends early"))
		return nil
	}
	b := p.rest[:n]
	p.rest = p.rest[n:]
	return b
}

func (p *parser) number(what string, most int64) int64 {
	v, n := binary.Uvarint(p.rest)
	if n <= 0 || most < 0 || v > uint64(most) {
		p.fail(corrupt("bad %s", what))
		return 0
	}
	p.rest = p.rest[n:]
	return int64(v)
}

// limited reads a number that is bounded by a stated limit rather than by consistency.
func (p *parser) limited(what string, limit int64) int64 {
	if v, _ := binary.Uvarint(p.rest); v > uint64(limit) && !p.placed {
		p.fail(oversized("%d %s, with room for %d", v, what, limit))
	}
	return p.number("number of "+what, limit)
}

func (p *parser) nameAfter(previous string) string {
	name := string(p.bytes(p.number("name length", 255)))
	if !validName.MatchString(name) || name <= previous {
		p.fail(corrupt("bad or repeated name %q", name))
	}
	return name
}

func (p *parser) layout(room int64, packs int) layout {
	l := layout{size: p.limited("bytes in a stream", maxStreamSize)}
	n := p.limited("runs of pages", room)
	l.runs = make([]run, 0, min(n, int64(len(p.rest)/2)))
	pages, end := pagesIn(l.size), int64(0)
	for ; n > 0 && p.err == nil; n-- {
		r := run{at: end + p.number("run offset", pages-end)}
		r.count = p.number("run length", pages-r.at)
		if p.placed {
			r.pack = uint32(p.number("pack number", int64(packs)-1))
			place := p.number("page number", 2*maxPackPages-1)
			r.page, r.repeat = uint32(place/2), place%2 == 1
		}
		if r.count == 0 || p.placed && int64(r.page)+r.storedPages() > maxPackPages {
			p.fail(corrupt("bad run length"))
		}
		l.runs, end = append(l.runs, r), r.end()
	}
	return l
}
