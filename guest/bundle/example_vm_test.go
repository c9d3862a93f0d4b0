//go:build vm

package bundle_test

// The example needs a bundle, so only this runs it.
func Example_inVM() {
	Example()
	// Output:
	// boot kernel with initramfs
}
