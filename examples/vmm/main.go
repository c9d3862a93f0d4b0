//go:build linux

// Vmm boots a kernel with an initramfs that it makes, forks the machine, and talks to each copy.
//
//	CGO_ENABLED=0 go run ./examples/vmm KERNEL [MODULE.ko...]
//
// The modules are those that the kernel needs for virtio-mmio and vsock, uncompressed and in load order.
package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"sync"

	"github.com/kosa8-vmm/kosa8/vmm"
)

func main() {
	if isGuest() {
		log.Fatal(runGuest())
	}
	if len(os.Args) < 2 {
		log.Fatal("usage: vmm KERNEL [MODULE.ko...]")
	}
	if err := run(context.Background(), os.Args[1], os.Args[2:], os.Stdout); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, kernel string, modules []string, out io.Writer) error {
	initramfs, err := writeInitramfs(modules)
	if err != nil {
		return err
	}
	defer os.Remove(initramfs)

	ready := make(chan struct{})
	console := &bellWatch{ring: sync.OnceFunc(func() { close(ready) })}
	parent, err := vmm.Boot(ctx, vmm.Config{Kernel: kernel, Initramfs: initramfs, Cmdline: cmdline, Console: console})
	if err != nil {
		return err
	}
	defer parent.Close()
	select {
	case <-ready:
	case <-parent.Done():
		return parent.Err()
	case <-ctx.Done():
		return ctx.Err()
	}
	if err := add(ctx, parent, 100, out); err != nil {
		return err
	}

	children, err := parent.Fork(2)
	if err != nil {
		return err
	}
	defer children[0].Close()
	defer children[1].Close()
	// Each copy starts from 100, and none sees what another adds.
	return errors.Join(add(ctx, children[0], 1, out), add(ctx, children[1], 2, out), add(ctx, parent, 3, out))
}

// add has the guest add n to a total in its memory, and prints the new total.
func add(ctx context.Context, machine *vmm.Machine, n int, out io.Writer) error {
	conn, err := machine.Dial(ctx, port)
	if err != nil {
		return err
	}
	defer conn.Close()
	if _, err := fmt.Fprintln(conn, n); err != nil {
		return err
	}
	var total int
	if _, err := fmt.Fscanln(conn, &total); err != nil {
		return err
	}
	_, err = fmt.Fprintln(out, "total:", total)
	return err
}

// A bellWatch is a console that waits for the guest to ring the terminal's bell.
type bellWatch struct{ ring func() }

func (w *bellWatch) Write(text []byte) (int, error) {
	if bytes.ContainsRune(text, '\a') {
		w.ring()
	}
	return len(text), nil
}
