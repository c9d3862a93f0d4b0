package vmm

import "github.com/kosa8-vmm/kosa8/kvm"

var native = kvm.Backend()
