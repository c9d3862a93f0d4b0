package hostmem

import "testing"

func TestABusyMacHasLittleToSpare(t *testing.T) {
	mac := map[string]uint32{
		"kern.memorystatus_level": 80, "vm.page_pageable_internal_count": 900_000,
		"vm.page_free_count": 100, "vm.page_purgeable_count": 20, "vm.page_pageable_external_count": 3,
	}
	if got, err := spareOnAMac(func(name string) (uint32, error) { return mac[name], nil }, 1<<14); got != 123<<14 {
		t.Errorf("got %d, %v", got, err)
	}
}
