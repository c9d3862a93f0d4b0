package worker

import (
	"encoding/json"
	"errors"
	"os"
	"slices"
	"sync/atomic"

	"github.com/kosa8-vmm/kosa8/cow"
	"github.com/kosa8-vmm/kosa8/internal/machine/filemem"
	"github.com/kosa8-vmm/kosa8/internal/machine/hv"
)

// server is the worker's side. It trusts its caller, which has checked every range.
type server struct {
	conns      [socketCount]*conn
	hypervisor hv.Hypervisor
	memory     *cow.Memory
	view       atomic.Pointer[filemem.View]
	vm         hv.VM
	buffer     []byte // for the memory socket
}

// serve returns the worker's exit status, once the caller has gone.
func serve(open func() (hv.Hypervisor, error)) int {
	s := new(server)
	var err error
	for i := range s.conns {
		if s.conns[i], err = newConn(os.NewFile(uintptr(3+i), "caller")); err != nil {
			return 2
		}
	}
	nameProcess()
	s.hypervisor, err = open()
	// The first use of a type is slow, and a spare has time.
	_ = json.Unmarshal([]byte("{}"), new(description))
	if s.conns[vmSocket].reply(message{words: []uint64{protocolVersion}}, err) != nil {
		return 0
	}
	gone := make(chan error)
	go func() { gone <- s.serveVM(s.conns[vmSocket]) }()
	go func() { gone <- s.serveMemory(s.conns[memorySocket]) }()
	if err := <-gone; errors.Is(err, errProtocol) {
		return 2
	}
	return 0
}

func (s *server) serveVM(c *conn) error {
	for {
		request, err := c.receive(nil)
		var reply message
		switch {
		case err != nil:
			return err
		case request.op == opInterrupt:
			s.vm.Interrupt(int(request.word(0)))
			continue
		case request.op == opPause:
			// It waits for the bus, which may raise interrupts meanwhile. If the caller has
			// gone, this loop finds out.
			go func() { _ = c.reply(message{}, s.vm.Pause()) }()
			continue
		case request.op == opPrepare:
			err = s.prepare(int64(request.word(0)), int64(request.word(1)))
		case request.op == opCreate:
			err = s.create(request.halves())
		case request.op == opResume:
			err = s.vm.Resume(request.data)
		case request.op == opSave:
			reply.data, err = s.vm.Save()
		default:
			err = errProtocol
		}
		if err := c.reply(reply, err); err != nil {
			return err
		}
	}
}

// prepare makes empty memory, which the caller then remaps. It never forks, so it makes no file.
func (s *server) prepare(size, pageSize int64) (err error) {
	filemem.PageSize = pageSize
	config := cow.MemoryConfig{Size: size, Strategy: cow.Files, Dir: "/", Device: s.hypervisor.Device()}
	if s.memory, err = cow.NewMemory(config); err != nil {
		return err
	}
	view, err := filemem.Of(s.memory.Mapping()).View()
	s.view.Store(view)
	go func() {
		<-s.memory.Done()
		forwardingBus{s.conns[busSocket]}.Stopped(s.memory.Err())
	}()
	return err
}

func (s *server) create(described, state []byte) error {
	var d description
	err := json.Unmarshal(described, &d)
	if err != nil {
		return err
	}
	d.Board.Memory, d.Board.Bus = s.memory, forwardingBus{s.conns[busSocket]}
	if d.Entry != nil {
		s.vm, err = s.hypervisor.Boot(d.Board, *d.Entry)
	} else {
		s.vm, err = s.hypervisor.Load(d.Board, state)
	}
	return err
}

func (s *server) serveMemory(c *conn) error {
	s.buffer = make([]byte, partBytes)
	for {
		request, err := c.receive(s.buffer)
		if err != nil {
			return err
		}
		reply, err := s.access(s.view.Load(), request)
		request.closeFiles()
		if err := c.reply(reply, err); err != nil {
			return err
		}
	}
}

func (s *server) access(view *filemem.View, request message) (reply message, err error) {
	switch request.op {
	case opGather:
		extents, total := request.extents()
		reply.data = s.buffer[:total]
		err = view.Gather(reply.data, extents)
	case opScatter:
		extents, _ := request.extents()
		err = view.Scatter(request.data, extents)
	case opDiscard:
		err = view.Discard(filemem.Extent{Offset: int64(request.word(0)), Length: int64(request.word(1))})
	case opDirty:
		reply.words, err = view.Dirty()
	case opZeros:
		reply.words, err = view.Zeros(request.words)
	case opStore:
		err = view.Store(request.files[0], request.words)
	case opRemap:
		var pieces []filemem.Piece
		for w := range slices.Chunk(request.words, 3) {
			p := filemem.Piece{Keep: w[2] == sourceKeep}
			p.Offset, p.Length = int64(w[0]), int64(w[1])
			if w[2] >= sourceFirstFile {
				p.File = request.files[w[2]-sourceFirstFile]
			}
			pieces = append(pieces, p)
		}
		err = view.Remap(pieces)
	case opExpendable:
		err = setExpendable(request.word(0) != 0)
	default:
		err = errProtocol
	}
	return reply, err
}

// forwardingBus implements hv.Bus. A call fails only if the caller has gone, and the worker is
// then about to exit.
type forwardingBus struct{ caller *conn }

func (b forwardingBus) Read(address uint64, data []byte) {
	_, _ = b.caller.call(message{op: opRead, words: []uint64{address, uint64(len(data))}}, data)
}

func (b forwardingBus) Write(address uint64, data []byte) (park bool) {
	reply, err := b.caller.call(message{op: opWrite, words: []uint64{address}, data: data}, nil)
	return err != nil || reply.word(0) != 0
}

func (b forwardingBus) Stopped(cause error) {
	_, _ = b.caller.call(errorMessage(opStopped, cause), nil)
}
