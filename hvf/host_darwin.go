package hvf

import (
	"runtime"

	"github.com/ebitengine/purego"
	"golang.org/x/sys/unix"
)

func thisHost() host {
	// A name that this Mac does not know reads as zero, which means no.
	version, _ := unix.Sysctl("kern.osproductversion")
	supported, _ := unix.SysctlUint32("kern.hv_support")
	translated, _ := unix.SysctlUint32("sysctl.proc_translated")
	return host{
		os: runtime.GOOS, arch: runtime.GOARCH, version: version, withVector: withVectorAddress,
		supported: supported != 0, translated: translated != 0,
		lookup: func(path, name string) (uintptr, error) {
			library, err := purego.Dlopen(path, purego.RTLD_NOW|purego.RTLD_LOCAL)
			if err != nil {
				return 0, err
			}
			return purego.Dlsym(library, name)
		},
		invoke: func(function uintptr, args ...uintptr) uintptr {
			result, _, _ := purego.SyscallN(function, args...)
			return result
		},
	}
}
