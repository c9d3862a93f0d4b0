package kvm

import "time"

func (h *hypervisor) SkipTime(data []byte, _ int, by time.Duration) ([]byte, error) {
	r := sectionReader{rest: data}
	counters := r.registers()
	for i, counter := range counters {
		if len(counter.value) != 8 {
			return nil, errDamagedState
		}
		counters[i].value = encodeWords(le.Uint64(counter.value) + uint64(by.Milliseconds())*h.cpu.counterHz/1000)
	}
	if r.damaged {
		return nil, errDamagedState
	}
	return append(appendSection(nil, encodeRegisters(counters)), r.rest...), nil
}
