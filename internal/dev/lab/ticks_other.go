//go:build linux && !amd64

package lab

// clockArgs leaves the lab's kernel to calibrate its own clock.
func clockArgs(int) string { return "" }
