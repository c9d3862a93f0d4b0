// Package version says which release of kosa8 this program was built from. It holds no locks.
package version

import (
	"runtime/debug"
	"strings"
	"sync"
)

const module = "github.com/kosa8-vmm/kosa8"

// release is set with -ldflags "-X github.com/kosa8-vmm/kosa8/internal/base/version.release=VERSION".
var release string

var current = sync.OnceValue(func() string {
	info, _ := debug.ReadBuildInfo()
	return choose(release, info)
})

// String returns the release, without a leading v, or "devel" if the build does not record one.
func String() string { return current() }

func choose(release string, info *debug.BuildInfo) string {
	if release == "" && info != nil {
		// In a program that imports the client, kosa8 is a dependency.
		for _, m := range append([]*debug.Module{&info.Main}, info.Deps...) {
			if m.Path == module && m.Replace == nil {
				release = m.Version
			}
		}
	}
	if release == "" || release == "(devel)" {
		return "devel"
	}
	return strings.TrimPrefix(release, "v")
}
