// Package serial emulates the serial port that carries a machine's console. Port.mu is held while it sends.
package serial

import "sync"

// Registers and bits of a 16550A.
const (
	uartData            = 0
	uartInterruptEnable = 1
	uartInterruptID     = 2 // FIFO control when written
	uartLineControl     = 3
	uartLineStatus      = 5
	uartModemStatus     = 6
	uartScratch         = 7

	uartDivisorLatch   = 0x80 // in line control
	uartTransmitEmpty  = 0x02 // in interrupt enable and interrupt ID
	uartNoInterrupt    = 0x01
	uartFIFOsOn        = 0xc0
	uartAlwaysReady    = 0x60 // line status: nothing left to send
	uartCarrierPresent = 0xb0
)

// State is a serial port as plain data.
type State struct {
	Registers    [8]byte `json:"registers"`
	Divisor      [2]byte `json:"divisor"`
	Interrupting bool    `json:"interrupting"`
}

// Port is a 16550A that only sends.
type Port struct {
	output    func(byte)
	interrupt func()

	mu    sync.Mutex
	state State
}

// New makes a serial port in a saved state, or with the zero state a new one.
func New(state State, output func(byte), interrupt func()) *Port {
	return &Port{output: output, interrupt: interrupt, state: state}
}

// Save reads the port.
func (s *Port) Save() State {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.state
}

func (s *Port) divisorAt(register uint64) bool {
	return register < 2 && s.state.Registers[uartLineControl]&uartDivisorLatch != 0
}

// Read handles a guest's read of a register.
func (s *Port) Read(register uint64) byte {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.divisorAt(register):
		return s.state.Divisor[register]
	case register == uartInterruptID:
		id := byte(uartNoInterrupt)
		if s.state.Interrupting {
			id, s.state.Interrupting = uartTransmitEmpty, false
		}
		if s.state.Registers[uartInterruptID]&1 != 0 {
			id |= uartFIFOsOn
		}
		return id
	case register == uartLineStatus:
		return uartAlwaysReady
	case register == uartModemStatus:
		return uartCarrierPresent
	case register <= uartScratch:
		return s.state.Registers[register]
	}
	return 0
}

// Write handles a guest's write of a register.
func (s *Port) Write(register uint64, value byte) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.divisorAt(register):
		s.state.Divisor[register] = value
	case register == uartData:
		s.output(value)
		s.updateInterrupt()
	case register == uartInterruptEnable:
		s.state.Registers[register] = value & 0x0f
		s.updateInterrupt()
	case register <= uartScratch:
		s.state.Registers[register] = value
	}
}

// updateInterrupt raises an edge when the transmitter, which is always empty, is newly wanted.
func (s *Port) updateInterrupt() {
	wanted := s.state.Registers[uartInterruptEnable]&uartTransmitEmpty != 0
	if wanted && !s.state.Interrupting {
		s.interrupt()
	}
	s.state.Interrupting = wanted
}
