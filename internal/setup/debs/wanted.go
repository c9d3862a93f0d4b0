package debs

import (
	"os"
	"path/filepath"
	"strings"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/setup/distrokernel"
)

// HostKernel asks for a full kernel, with KVM and 9p. The candidates are those of Debian 12, Debian 13 and Ubuntu.
func HostKernel(arch string) Request {
	return kernel("host-kernel", arch, "linux-image-6.12-"+arch, "linux-image-"+arch)
}

// GuestKernel asks for the smallest kernel that has what a guest needs.
func GuestKernel(arch string) Request {
	return kernel("guest-kernel", arch, "linux-image-6.12-cloud-"+arch, "linux-image-cloud-"+arch, "linux-image-"+arch)
}

func kernel(name, arch string, debian ...string) Request {
	return Request{
		Name: name, Arch: arch,
		// The plain kernel of Ubuntu 22.04 is too old for VMGenID.
		Candidates: append(debian, "linux-image-generic-hwe-22.04", "linux-image-generic"),
		Follow: func(pkg string) bool {
			return strings.HasPrefix(pkg, "linux-image-") || strings.HasPrefix(pkg, "linux-modules-") ||
				strings.HasPrefix(pkg, "linux-binary-")
		},
		Check: func(tree string) (bool, error) {
			found, err := distrokernel.Find(tree)
			if err == nil {
				_, err = found.Image(arch)
			}
			return true, err
		},
	}
}

// Busybox asks for a static BusyBox.
func Busybox(arch string) Request {
	check := func(tree string) (bool, error) {
		_, err := FindBusybox(tree)
		return true, err
	}
	return Request{Name: "busybox", Arch: arch, Candidates: []string{"busybox-static"}, Check: check}
}

// FindBusybox returns the path of BusyBox in a tree laid out as / is.
func FindBusybox(root string) (string, error) {
	for _, dir := range []string{"usr/bin", "bin", "usr/sbin", "sbin"} {
		program := filepath.Join(root, dir, "busybox")
		if _, err := os.Stat(program); err == nil {
			return program, nil
		}
	}
	return "", fault.New(fault.NotFound, "no busybox under %s", root)
}
