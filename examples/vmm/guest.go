//go:build linux

package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/mdlayher/vsock"
	"github.com/u-root/u-root/pkg/cpio"
	"golang.org/x/sys/unix"
)

// This program is also the guest's init, which is why it must be built without cgo.

const (
	port = 1024
	// The kernel hands init the settings that it does not know, as its environment.
	cmdline = "example_guest=1 cryptomgr.notests"
)

func isGuest() bool { return os.Getpid() == 1 && os.Getenv("example_guest") == "1" }

func writeInitramfs(modules []string) (path string, err error) {
	self, err := os.ReadFile("/proc/self/exe")
	if err != nil {
		return "", err
	}
	records := []cpio.Record{
		cpio.Directory("dev", 0o755), cpio.CharDev("dev/console", 0o600, 5, 1),
		cpio.StaticFile("init", string(self), 0o755),
	}
	for i, module := range modules {
		data, err := os.ReadFile(module)
		if err != nil {
			return "", err
		}
		records = append(records, cpio.StaticFile(fmt.Sprintf("%03d.ko", i), string(data), 0o644))
	}
	file, err := os.CreateTemp("", "initramfs")
	if err != nil {
		return "", err
	}
	archive := cpio.Newc.Writer(file)
	return file.Name(), errors.Join(cpio.WriteRecords(archive, records), cpio.WriteTrailer(archive), file.Close())
}

func runGuest() error {
	if err := errors.Join(unix.Mount("dev", "/dev", "devtmpfs", 0, ""), loadModules()); err != nil {
		return err
	}
	listener, err := vsock.Listen(port, nil)
	if err != nil {
		return err
	}
	fmt.Println("listening\a")
	for total := 0; ; {
		conn, err := listener.Accept()
		if err != nil {
			return err
		}
		var n int
		if _, err := fmt.Fscanln(conn, &n); err == nil {
			total += n
			fmt.Fprintln(conn, total)
		}
		conn.Close()
	}
}

func loadModules() error {
	modules, err := filepath.Glob("/*.ko")
	for _, module := range modules {
		data, err := os.ReadFile(module)
		if err == nil {
			err = unix.InitModule(data, "")
		}
		if err != nil {
			return fmt.Errorf("load %s: %w", module, err)
		}
	}
	return err
}
