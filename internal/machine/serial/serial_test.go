package serial

import "testing"

func FuzzSerial(f *testing.F) {
	f.Add([]byte{uartInterruptEnable, uartTransmitEmpty, uartData, 'x', uartLineControl, uartDivisorLatch, uartData, 1})
	f.Fuzz(func(t *testing.T, accesses []byte) {
		sent := 0
		port := New(State{}, func(byte) { sent++ }, func() {})
		for n := 0; 2*n+1 < len(accesses); n++ {
			port.Write(uint64(accesses[2*n]), accesses[2*n+1])
			port.Read(uint64(accesses[2*n+1]))
			if sent > n+1 {
				t.Fatalf("%d writes sent %d bytes", n+1, sent)
			}
		}
	})
}
