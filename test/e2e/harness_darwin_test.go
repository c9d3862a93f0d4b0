//go:build vm

package e2e

import "os/exec"

// dieWithParent has no equivalent on macOS, where only a test run that ends in order stops its daemon.
func dieWithParent(*exec.Cmd) {}
