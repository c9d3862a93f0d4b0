package space

import (
	"encoding/binary"
	"fmt"
	"slices"
	"syscall"
)

// Arg is an argument of a system call: an Int, a Buffer or a Result.
type Arg interface{ isArg() }

// Int is passed as it is.
type Int uint64

// Buffer is memory of a batch, passed by address.
type Buffer struct{ offset, length int }

// Result stands for what an earlier call of the same batch returned. A call can take one.
type Result int

func (Int) isArg()    {}
func (Buffer) isArg() {}
func (Result) isArg() {}

type call struct {
	name    string
	number  uintptr
	args    [6]uint64
	kinds   [6]argKind
	mayFail bool
	result  int64
}

// argKind says what an argument's value is. Keeping no Arg spares an allocation for each.
type argKind uint8

const (
	plainValue argKind = iota
	bufferOffset
	callIndex
)

type pointer struct{ at, to int }

// Batch is a list of system calls that cost one round trip together. It can be run many times.
type Batch struct {
	calls    []call
	data     []byte
	pointers []pointer
}

// Call appends a call whose failure stops the batch. It is made again if it is interrupted.
func (b *Batch) Call(name string, number uintptr, args ...Arg) Result {
	c := call{name: name, number: number}
	for n, arg := range args {
		switch arg := arg.(type) {
		case Int:
			c.args[n] = uint64(arg)
		case Buffer:
			c.args[n], c.kinds[n] = uint64(arg.offset), bufferOffset
		case Result:
			c.args[n], c.kinds[n] = uint64(arg), callIndex
		}
	}
	b.calls = append(b.calls, c)
	return Result(len(b.calls) - 1)
}

// Grow makes room for more calls, and for more bytes of buffers.
func (b *Batch) Grow(calls, bytes int) {
	b.calls, b.data = slices.Grow(b.calls, calls), slices.Grow(b.data, bytes)
}

// Try appends a call whose failure the caller reads from Err.
func (b *Batch) Try(name string, number uintptr, args ...Arg) Result {
	r := b.Call(name, number, args...)
	b.calls[r].mayFail = true
	return r
}

// Reserve adds a buffer of zeros.
func (b *Batch) Reserve(length int) Buffer {
	buffer := Buffer{len(b.data), length}
	b.data = append(b.data, make([]byte, (length+7)&^7)...)
	return buffer
}

// Put adds a buffer that holds a copy of data.
func (b *Batch) Put(data []byte) Buffer {
	buffer := b.Reserve(len(data))
	copy(b.Bytes(buffer), data)
	return buffer
}

// Words adds a buffer of 64-bit values.
func (b *Batch) Words(words ...uint64) Buffer {
	buffer := b.Reserve(8 * len(words))
	for i, word := range words {
		binary.LittleEndian.PutUint64(b.Bytes(buffer)[8*i:], word)
	}
	return buffer
}

// Point stores the address of target at an offset of buffer.
func (b *Batch) Point(buffer Buffer, offset int, target Buffer) {
	b.pointers = append(b.pointers, pointer{buffer.offset + offset, target.offset})
}

// Bytes returns a buffer's contents. The slice is valid until the next buffer is added.
func (b *Batch) Bytes(buffer Buffer) []byte {
	return b.data[buffer.offset:][:buffer.length:buffer.length]
}

// Value returns what a successful call returned.
func (b *Batch) Value(r Result) Int { return Int(b.calls[r].result) }

// Err returns a call's failure, which wraps a syscall.Errno, or nil.
func (b *Batch) Err(r Result) error {
	if c := &b.calls[r]; c.result < 0 {
		return fmt.Errorf("%s: %w", c.name, syscall.Errno(-c.result))
	}
	return nil
}
