//go:build vm

package devices_test

// The example needs a hypervisor, so only this runs it.
func Example_inVM() {
	Example()
	// Output:
	// sectors 2048, MTU 65520
	// the host expects MTU 65520
}
