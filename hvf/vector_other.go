//go:build !arm64

package hvf

const withVectorAddress = 0
