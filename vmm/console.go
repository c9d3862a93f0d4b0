package vmm

import (
	"bytes"
	"io"
	"sync"
)

const consoleTailSize = 16 << 10

// console keeps the end of the serial output, and passes all of it on.
type console struct {
	mu     sync.Mutex
	tail   []byte
	output io.Writer
}

func (c *console) put(b byte) {
	c.mu.Lock()
	if len(c.tail) == 2*consoleTailSize {
		c.tail = append(c.tail[:0], c.tail[consoleTailSize:]...)
	}
	c.tail = append(c.tail, b)
	output := c.output
	c.mu.Unlock()
	if output != nil {
		_, _ = output.Write([]byte{b}) // a broken log must not stop the guest
	}
}

// ConsoleTail returns up to the last 16 KiB that this copy of the guest wrote to its serial port.
// The guest chose the text, so it is not safe to print as it is.
func (m *Machine) ConsoleTail() string {
	m.console.mu.Lock()
	defer m.console.mu.Unlock()
	tail := m.console.tail[max(len(m.console.tail)-consoleTailSize, 0):]
	return string(bytes.ReplaceAll(tail, []byte("\r\n"), []byte("\n")))
}

// SetConsole says where the serial port's output goes from now on. Forks start with none.
func (m *Machine) SetConsole(output io.Writer) {
	m.console.mu.Lock()
	defer m.console.mu.Unlock()
	m.console.output = output
}
