package vmm

import (
	"crypto/sha256"
	"fmt"
	"runtime"

	"github.com/kosa8-vmm/kosa8/internal/machine/serial"
)

// Fingerprint is a digest of the machine that this version of the package boots for c: its whole command line, memory
// map and device models. A program that keeps a booted checkpoint, to spare later boots, should put it in the key,
// beside digests of the kernel and initramfs. The contents of files and disks are not covered.
func (c Config) Fingerprint() (string, error) {
	s, err := c.shape()
	if err != nil {
		return "", err
	}
	return fmt.Sprintf("%x", sha256.Sum256([]byte(c.blueprint(s)))), nil
}

func (c Config) blueprint(s shape) string {
	b := newBoard(s, serial.State{}, sockets{})
	text := fmt.Sprintf("%s %d %q %+v %v %v %d %d\n",
		runtime.GOARCH, stateVersion, baseCmdline+" "+c.Cmdline, s, ramRegions(s.Memory), mirrorRegion, uint64(serialBase), serialLine)
	for i, device := range b.virtio {
		text += fmt.Sprintln(virtioAddress(i), virtioLine(i), device.Model())
	}
	return text
}
