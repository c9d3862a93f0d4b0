package distrokernel

import "github.com/kosa8-vmm/kosa8/internal/base/fault"

// CheckBootsOn refuses a guest's kernel, by its release, on a host where it may hang without a word.
func CheckBootsOn(hostOS, release string) error {
	if k := (Kernel{Release: release}); hostOS == "darwin" && !k.AtLeast(6, 10) {
		return fault.New(fault.Incompatible, "Linux %s does not boot on recent Apple chips, which have SME without "+
			"SVE; make the bundle from 6.10 or later, such as Debian 13's", release)
	}
	return nil
}
