//go:build !linux

package agent

// Run refuses to run, since every guest is Linux.
func Run([]string) error { return errNotAGuest }
