package initramfs

import (
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// LoadModules loads the modules of the archive that this machine booted from.
func LoadModules() error {
	order, err := os.ReadFile(orderFile)
	if err != nil {
		return err
	}
	for _, name := range strings.Fields(string(order)) {
		module, err := os.Open(moduleDir + name)
		if err != nil {
			return err
		}
		err = unix.FinitModule(int(module.Fd()), "", 0)
		module.Close()
		if err != nil {
			return fmt.Errorf("load module %s: %w", name, err)
		}
	}
	return nil
}
