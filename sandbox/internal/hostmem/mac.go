package hostmem

import "fmt"

// spareOnAMac adds up the pages that are free, purgeable or a file's. kern.memorystatus_level would count those of
// running programs too.
func spareOnAMac(sysctl func(name string) (uint32, error), pageSize int64) (spare int64, _ error) {
	for _, name := range []string{"vm.page_free_count", "vm.page_purgeable_count", "vm.page_pageable_external_count"} {
		pages, err := sysctl(name)
		if err != nil {
			return 0, fmt.Errorf("read %s: %w", name, err)
		}
		spare += int64(pages) * pageSize
	}
	return spare, nil
}
