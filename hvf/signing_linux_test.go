package hvf

import (
	"encoding/xml"
	"os"
	"os/exec"
	"strings"
	"testing"
)

func TestMakeSignsWithTheEntitlementOnlyOnAMac(t *testing.T) {
	const signing = "./cmd/kosa8\ncodesign --force --sign - --entitlements packaging/entitlements.plist " +
		"build/bin/kosa8\n"
	for system, signs := range map[string]bool{"darwin": true, "linux": false} {
		dryRun := exec.Command("make", "-n", "-C", "..", "HOST_OS="+system)
		dryRun.Env = append(os.Environ(), "MAKEFLAGS=")
		if commands := string(must(dryRun.CombinedOutput())(t)); strings.Contains(commands, signing) != signs {
			t.Errorf("on %s, make runs:\n%s", system, commands)
		}
	}
	var list struct {
		Key     string    `xml:"dict>key"`
		Granted *struct{} `xml:"dict>true"`
	}
	check(t, xml.Unmarshal(must(os.ReadFile("../packaging/entitlements.plist"))(t), &list))
	if list.Key != "com.apple.security.hypervisor" || list.Granted == nil {
		t.Errorf("got %+v", list)
	}
}
