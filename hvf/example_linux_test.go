package hvf_test

// What the example prints depends on the host, so only this runs it.
func Example_onLinux() {
	Example()
	// Output:
	// Hypervisor.framework is part of macOS, and this is linux
}
