package kvm

import "time"

func (*hypervisor) SkipTime(data []byte, cpus int, by time.Duration) ([]byte, error) {
	s, err := decodeState(data, cpus)
	if err != nil {
		return nil, err
	}
	s.tsc += uint64(by.Milliseconds()) * uint64(s.tscKHz)
	s.clock += uint64(by.Truncate(time.Millisecond))
	return s.encode()
}
