//go:build vm && linux

package kvm_test

// The example needs a hypervisor, so only this runs it.
func Example_inVM() {
	Example()
	// Output:
	// started and paused a machine
}
