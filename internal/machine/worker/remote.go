package worker

import (
	"encoding/json"
	"os"
	"slices"
	"sync"

	"github.com/kosa8-vmm/kosa8/internal/machine/filemem"
	"github.com/kosa8-vmm/kosa8/internal/machine/hv"
)

// create has a worker take over the board's memory and make a VM on it.
func (w *pool) create(board hv.Board, entry *hv.Entry, state []byte) (hv.VM, error) {
	memory, size, bus := filemem.Of(board.Memory.Mapping()), board.Memory.Size(), board.Bus
	board.Memory, board.Bus = nil, nil
	described, err := json.Marshal(description{board, entry})
	if err != nil {
		return nil, err
	}
	p, err := w.take(message{op: opPrepare, words: []uint64{uint64(size), uint64(memory.PageSize())}})
	if err != nil {
		return nil, err
	}
	holder := remoteMemory{p, int((size/memory.PageSize() + 63) / 64), sync.OnceFunc(w.release)}
	if err = memory.MoveTo(holder); err == nil {
		p.job.Store(&job{bus, memory})
		err = p.do(vmSocket, joined(opCreate, described, state))
	}
	if err != nil {
		holder.Close()
		return nil, err
	}
	return remoteVM{p, w}, nil
}

// remoteVM implements hv.VM.
type remoteVM struct {
	*process
	workers *pool
}

func (v remoteVM) Resume(clocksFrom []byte) error {
	defer v.workers.refill() // not sooner, or it would take a core from the fork that it follows
	return v.do(vmSocket, message{op: opResume, data: clocksFrom})
}

func (v remoteVM) Pause() error { return v.do(vmSocket, message{op: opPause}) }

func (v remoteVM) Save() ([]byte, error) {
	reply, err := v.call(vmSocket, message{op: opSave}, nil)
	return reply.data, err
}

// Interrupt does not wait. The socket keeps it ahead of any later Save.
func (v remoteVM) Interrupt(line int) {
	if err := v.conns[vmSocket].send(message{op: opInterrupt, words: []uint64{uint64(line)}}); err != nil {
		_ = v.end(broken{err}) // the memory's owner sees that
	}
}

func (v remoteVM) Close() { v.stop() }

// remoteMemory implements filemem.Holder.
type remoteMemory struct {
	*process
	setWords int // the length of a set of pages
	release  func()
}

// inParts calls move for the extents that cover data, a bounded part at a time and in order.
func inParts(data []byte, extents []filemem.Extent, move func(words []uint64, part []byte) error) error {
	var words []uint64
	size := 0
	for _, e := range extents {
		for e.Length > 0 && len(data) > 0 {
			n := int(min(e.Length, int64(min(len(data), partBytes)-size)))
			words, size = append(words, uint64(e.Offset), uint64(n)), size+n
			e.Offset, e.Length = e.Offset+int64(n), e.Length-int64(n)
			if size == min(len(data), partBytes) || len(words) == 2*partExtents {
				if err := move(words, data[:size]); err != nil {
					return err
				}
				data, words, size = data[size:], words[:0], 0
			}
		}
	}
	return nil
}

func (m remoteMemory) Gather(data []byte, from []filemem.Extent) error {
	return inParts(data, from, func(words []uint64, part []byte) error {
		reply, err := m.call(memorySocket, message{op: opGather, words: words}, part)
		if err == nil && len(reply.data) != len(part) {
			return m.end(errProtocol)
		}
		return err
	})
}

func (m remoteMemory) Scatter(data []byte, to []filemem.Extent) error {
	return inParts(data, to, func(words []uint64, part []byte) error {
		return m.do(memorySocket, message{op: opScatter, words: words, data: part})
	})
}

func (m remoteMemory) Discard(e filemem.Extent) error {
	return m.do(memorySocket, message{op: opDiscard, words: []uint64{uint64(e.Offset), uint64(e.Length)}})
}

func (m remoteMemory) pages(request message) (filemem.Pages, error) {
	reply, err := m.call(memorySocket, request, nil)
	if err == nil && len(reply.words) != m.setWords {
		return nil, m.end(errProtocol)
	}
	return reply.words, err
}

func (m remoteMemory) Dirty() (filemem.Pages, error) { return m.pages(message{op: opDirty}) }

func (m remoteMemory) Zeros(among filemem.Pages) (filemem.Pages, error) {
	return m.pages(message{op: opZeros, words: among})
}

func (m remoteMemory) Store(file *os.File, pages filemem.Pages) error {
	return m.do(memorySocket, message{op: opStore, words: pages, files: []*os.File{file}})
}

func (m remoteMemory) Remap(pieces []filemem.Piece) error {
	request := message{op: opRemap}
	for _, p := range pieces {
		source := sourceZeros
		if p.Keep {
			source = sourceKeep
		} else if p.File != nil {
			if !slices.Contains(request.files, p.File) {
				request.files = append(request.files, p.File)
			}
			source = sourceFirstFile + slices.Index(request.files, p.File)
		}
		request.words = append(request.words, uint64(p.Offset), uint64(p.Length), uint64(source))
	}
	return m.do(memorySocket, request)
}

func (m remoteMemory) SetExpendable(expendable bool) error {
	return m.do(memorySocket, message{op: opExpendable, words: flag(expendable)})
}

func (m remoteMemory) Close() {
	_ = m.end(errClosed)
	m.release()
}
