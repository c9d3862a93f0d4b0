package distrokernel

import "testing"

func TestAMacNeedsARecentKernel(t *testing.T) {
	const old, recent = "6.1.0-40-cloud-arm64", "6.12.48+deb13-cloud-arm64"
	if CheckBootsOn("darwin", old) == nil || CheckBootsOn("darwin", recent) != nil ||
		CheckBootsOn("linux", old) != nil {
		t.Error("only the old kernel on a Mac should be refused")
	}
}
