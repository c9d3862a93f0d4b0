//go:build !darwin

package hvf

import "runtime"

func thisHost() host {
	return host{os: runtime.GOOS, arch: runtime.GOARCH, withVector: withVectorAddress}
}
