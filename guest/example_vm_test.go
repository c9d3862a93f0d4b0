//go:build vm

package guest_test

// The example needs a hypervisor, so only this runs it.
func Example_inVM() {
	Example()
	// Output:
	// exit 0
	// before the fork
	// exit 1
	// before the fork
	// exit 0
}
