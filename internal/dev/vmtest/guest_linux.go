package vmtest

import "github.com/kosa8-vmm/kosa8/internal/setup/initramfs"

// LoadModules loads the bundle's modules. It is for the /init that was given to Initramfs.
func LoadModules() error { return initramfs.LoadModules() }
