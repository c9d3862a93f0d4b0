//go:build !linux

package confine

// Files does nothing.
func Files(Access) (landlockABI int, _ error) { return 0, nil }

// Calls does nothing.
func Calls() (inForce bool, _ error) { return false, nil }
