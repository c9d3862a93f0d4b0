//go:build vm

package snapshot_test

// The example needs a hypervisor, so only this runs it.
func Example_inVM() {
	Example_checkpoint()
	// Output:
	// before-the-save
}
