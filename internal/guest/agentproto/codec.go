package agentproto

import (
	"encoding/binary"
	"errors"
)

// maxElements bounds all the lists of one message together, since an element takes more room decoded than encoded.
const maxElements = 1 << 17

var errMalformed = errors.New("malformed message")

// Message is a record of numbered fields. Each is encoded as its number, its length and its bytes, and is left out
// when zero. This is used in place of reflection because every page that a new fork touches costs it a fault.
type Message interface {
	// fields shows each field to c, which either writes it or fills it.
	fields(c *codec)
}

type codec struct {
	out []byte

	decoding bool
	tag      uint64 // with value, the field being decoded
	value    []byte
	elements int
	err      error
}

// Marshal appends m's encoding to out. A nil m has no fields.
func Marshal(out []byte, m Message) []byte {
	if m == nil {
		return out
	}
	c := codec{out: out}
	m.fields(&c)
	return c.out
}

// Unmarshal fills m from data, and keeps no reference to data. A nil m takes anything.
func Unmarshal(data []byte, m Message) error {
	if m == nil {
		return nil
	}
	c := codec{decoding: true}
	c.decode(data, m)
	return c.err
}

func (c *codec) decode(data []byte, m Message) {
	for len(data) > 0 && c.err == nil {
		tag, n := binary.Uvarint(data)
		if n <= 0 {
			c.err = errMalformed
			return
		}
		data = data[n:]
		size, n := binary.Uvarint(data)
		if n <= 0 || size > uint64(len(data)-n) {
			c.err = errMalformed
			return
		}
		data = data[n:]
		c.tag, c.value = tag, data[:size]
		data = data[size:]
		m.fields(c)
	}
	c.tag = 0 // no field has this number, so the rest of an enclosing message's fields stay as they are
}

func put[T string | []byte](c *codec, tag uint64, value T) {
	c.out = binary.AppendUvarint(c.out, tag)
	c.out = binary.AppendUvarint(c.out, uint64(len(value)))
	c.out = append(c.out, value...)
}

// element reports whether the field being decoded is one more element of the list with this tag.
func (c *codec) element(tag uint64) bool {
	if c.tag != tag {
		return false
	}
	if c.elements++; c.elements > maxElements {
		c.err = errors.New("message has too many elements")
	}
	return c.err == nil
}

func number[T ~int | ~int64 | ~uint16 | ~uint32 | ~uint64](c *codec, tag uint64, p *T) {
	switch {
	case !c.decoding && *p != 0:
		var buf [binary.MaxVarintLen64]byte
		put(c, tag, binary.AppendUvarint(buf[:0], uint64(*p)))
	case c.decoding && c.tag == tag:
		v, n := binary.Uvarint(c.value)
		if *p = T(v); n <= 0 || n != len(c.value) || uint64(*p) != v {
			c.err = errMalformed
		}
	}
}

func (c *codec) flag(tag uint64, p *bool) {
	switch {
	case !c.decoding && *p:
		put(c, tag, "")
	case c.decoding && c.tag == tag:
		*p = true
	}
}

func (c *codec) text(tag uint64, p *string) {
	switch {
	case !c.decoding && *p != "":
		put(c, tag, *p)
	case c.decoding && c.tag == tag:
		*p = string(c.value)
	}
}

func (c *codec) texts(tag uint64, p *[]string) {
	if !c.decoding {
		for _, s := range *p {
			put(c, tag, s)
		}
	} else if c.element(tag) {
		*p = append(*p, string(c.value))
	}
}

func (c *codec) message(tag uint64, m Message) {
	if !c.decoding {
		put(c, tag, Marshal(nil, m))
	} else if c.tag == tag {
		c.decode(c.value, m)
	}
}

func list[T any, P interface {
	*T
	Message
}](c *codec, tag uint64, p *[]T) {
	if !c.decoding {
		for i := range *p {
			c.message(tag, P(&(*p)[i]))
		}
	} else if c.element(tag) {
		*p = append(*p, *new(T))
		c.message(tag, P(&(*p)[len(*p)-1]))
	}
}
