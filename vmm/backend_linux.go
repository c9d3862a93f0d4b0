package vmm

import "github.com/kosa8-vmm/kosa8/kvm"

var nativeName, native = "kvm", kvm.Backend()
