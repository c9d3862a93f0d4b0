// Command mkbundle assembles a guest bundle for the Makefile, for any architecture.
package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"

	"github.com/spf13/pflag"

	"github.com/kosa8-vmm/kosa8/internal/setup/assemble"
)

func main() {
	var o assemble.Options
	o.Progress = func(message string) { fmt.Fprintln(os.Stderr, "bundle:", message) }
	out := pflag.String("out", "build/share/kosa8/guest", "the bundle's folder")
	pflag.StringVar(&o.Arch, "arch", "", "amd64 or arm64")
	pflag.StringVar(&o.Agent, "agent", "build/bin/kosa8-guest", "the guest agent")
	pflag.StringArrayVar(&o.Kernel, "kernel", nil, "a kernel package, as a file or URL (repeatable)")
	pflag.StringVar(&o.Busybox, "busybox", "", "a static BusyBox, or its package as a file or URL")
	pflag.BoolVar(&o.Refresh, "refresh", false, "ask again, even if packages are cached")
	pflag.Parse()

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	b, err := assemble.Bundle(ctx, *out, o)
	if err != nil {
		o.Progress(err.Error())
		os.Exit(1)
	}
	o.Progress(fmt.Sprintf("Linux %s in %s", b.KernelRelease, *out))
}
