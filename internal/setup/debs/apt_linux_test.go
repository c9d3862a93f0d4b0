package debs

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/setup/debs/debtest"
)

// TestFetch gives the real apt a system of its own, which has never been updated and whose only source is a folder.
func TestFetch(t *testing.T) {
	system := t.TempDir()
	put := func(name, contents string) {
		path := filepath.Join(system, name)
		if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(path, []byte(contents), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	var index string
	for name, depends := range map[string]string{
		"linux-image-generic": "linux-image-6 (= 1), firmware", "linux-image-6": "kmod | other, linux-modules-6",
		"linux-modules-6": "kmod",
	} {
		control := fmt.Sprintf("Package: %s\nVersion: 1\nArchitecture: all\nDepends: %s\n", name, depends)
		deb := debtest.Build(t, control, map[string]string{name: "from " + name})
		put("mirror/"+name+".deb", string(deb))
		index += fmt.Sprintf(
			"%sFilename: ./%s.deb\nSize: %d\nSHA256: %x\n\n",
			control,
			name,
			len(deb),
			sha256.Sum256(deb),
		)
	}
	put("mirror/Packages", index)
	put("etc/apt/sources.list", "deb [trusted=yes] copy:"+system+"/mirror ./\n")
	put("var/lib/dpkg/status", "")
	put("var/lib/apt/lists/partial/.keep", "")
	put("apt.conf", fmt.Sprintf("Dir %q;\nAPT::Update::Post-Invoke {\"touch %s/hook-ran\";};\n", system, system))
	t.Setenv("APT_CONFIG", system+"/apt.conf")
	t.Setenv("XDG_CACHE_HOME", t.TempDir())
	t.Setenv("KOSA8_MIRROR", "")

	request := GuestKernel(runtime.GOARCH)
	if _, err := Fetch(t.Context(), request); err == nil || !strings.Contains(err.Error(), "no kernel found") {
		t.Errorf("packages that hold no kernel: %v", err)
	}
	request.Check = func(string) (bool, error) { return true, nil }
	tree, err := Fetch(t.Context(), request)
	if err != nil {
		t.Fatal(err)
	}
	expectFile(t, tree+"/linux-modules-6", "from linux-modules-6")
	if lists, _ := os.ReadDir(system + "/var/lib/apt/lists"); len(lists) != 1 {
		t.Errorf("the system's lists changed: %v", lists)
	}
	if _, err := os.Stat(system + "/hook-ran"); err == nil {
		t.Error("the system's update hook ran")
	}
	if _, err := Fetch(t.Context(), Busybox(runtime.GOARCH)); fault.CodeOf(err) != fault.Unavailable ||
		!strings.Contains(err.Error(), "busybox-static") {
		t.Errorf("an unknown package: %v", err)
	}

	// The source changes, which leaves every list stale.
	control := "Package: busybox-static\nVersion: 1\nArchitecture: all\n"
	deb := debtest.Build(t, control, map[string]string{"bin/busybox": "new"})
	put("mirror/busybox.deb", string(deb))
	put("mirror/Packages", fmt.Sprintf("%sFilename: ./busybox.deb\nSize: %d\nSHA256: %x\n",
		control, len(deb), sha256.Sum256(deb)))
	busybox, err := Fetch(t.Context(), Busybox(runtime.GOARCH))
	if err != nil {
		t.Fatalf("with stale lists: %v", err)
	}
	expectFile(t, busybox+"/bin/busybox", "new")

	t.Setenv("PATH", "")
	request.Refresh = true
	if _, err := Fetch(t.Context(), request); fault.CodeOf(err) != fault.Unavailable {
		t.Errorf("a refresh without apt: %v", err)
	}
	request.Refresh = false
	if again, err := Fetch(t.Context(), request); again != tree || err != nil {
		t.Errorf("the cache was not used: %q, %v", again, err)
	}
}
