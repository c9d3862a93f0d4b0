package vmm

import "github.com/kosa8-vmm/kosa8/hvf"

var nativeName, native = "hvf", hvf.Backend()
