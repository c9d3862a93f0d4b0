package assemble

import (
	"bytes"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/setup/debs"
	"github.com/kosa8-vmm/kosa8/internal/setup/debs/debtest"
)

// program is the smallest static x86-64 ELF file.
var program = "\x7fELF\x02\x01\x01" + strings.Repeat("\x00", 9) + "\x02\x00\x3e\x00\x01" + strings.Repeat("\x00", 43)

const appletTable = "[\x00[[\x00busybox\x00cat\x00sh\x00awk is not in order\x00"

func systemPackage(t *testing.T, release string) []byte {
	return debtest.Build(t, "Package: system\nVersion: 1\n", map[string]string{
		"boot/vmlinuz-" + release:                     program,
		"lib/modules/" + release + "/modules.builtin": strings.ReplaceAll(strings.Join(guestModules, "\n"), "?", ""),
		"usr/bin/busybox":                             program + appletTable,
		"usr/share/doc/system/copyright":              "its licence",
	})
}

func put(t *testing.T, name string, data []byte) string {
	path := filepath.Join(t.TempDir(), name)
	if err := os.WriteFile(path, data, 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

// withoutApt leaves only what a test supplies.
func withoutApt(t *testing.T) Options {
	t.Setenv("PATH", "")
	t.Setenv("KOSA8_MIRROR", "")
	t.Setenv("HOME", t.TempDir())
	t.Setenv("XDG_CACHE_HOME", t.TempDir())
	installed = t.TempDir()
	t.Cleanup(func() { installed = "/" })
	return Options{Arch: "amd64", Agent: put(t, "agent", []byte(program))}
}

func TestEverySourceGivesTheSameBundle(t *testing.T) {
	base := withoutApt(t)
	deb := systemPackage(t, "6.12.0")
	file := put(t, "system.deb", deb)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(deb) }))
	defer server.Close()
	if err := debs.Unpack(bytes.NewReader(deb), installed); err != nil {
		t.Fatal(err)
	}
	digests := map[string]bool{}
	for _, source := range []Options{
		{Kernel: []string{file}, Busybox: file},
		{Kernel: []string{server.URL}, Busybox: server.URL},
		{Kernel: []string{installed}, Busybox: installed + "/usr/bin/busybox"},
		{},
	} {
		o := base
		o.Kernel, o.Busybox = source.Kernel, source.Busybox
		b, err := Bundle(t.Context(), t.TempDir()+"/share/guest", o)
		if err != nil {
			t.Fatalf("%+v: %v", source, err)
		}
		digests[b.Digest] = true
		licence, _ := os.ReadFile(b.Dir + "/licenses/system.copyright")
		readme, _ := os.ReadFile(b.Dir + "/licenses/README")
		if err := b.Verify(); err != nil || b.KernelRelease != "6.12.0" || string(licence) != "its licence" ||
			!bytes.Contains(readme, []byte("apt-get source system=1")) {
			t.Errorf("%+v: %v, %+v, %q\n%s", source, err, b, licence, readme)
		}
	}
	if len(digests) != 1 {
		t.Errorf("digests: %v", digests)
	}
}

func TestOnlySuccessReplacesABundle(t *testing.T) {
	good := withoutApt(t)
	deb := systemPackage(t, "6.12.0")
	good.Busybox = put(t, "system.deb", deb)
	good.Kernel = []string{good.Busybox}
	dir := t.TempDir() + "/guest"
	first, err := Bundle(t.Context(), dir, good)
	if err != nil {
		t.Fatal(err)
	}
	server := httptest.NewServer(http.NotFoundHandler())
	defer server.Close()
	for says, change := range map[string]func(*Options){
		"--kernel":             func(o *Options) { o.Kernel = nil },
		"--busybox":            func(o *Options) { o.Busybox = "" },
		"no such package":      func(o *Options) { o.Kernel = []string{"/no/such.deb"} },
		"not a Debian package": func(o *Options) { o.Kernel = []string{o.Agent} },
		"truncated":            func(o *Options) { o.Kernel = []string{put(t, "cut.deb", deb[:len(deb)-20])} },
		"older than 6.1":       func(o *Options) { o.Kernel = []string{put(t, "old.deb", systemPackage(t, "5.10.0"))} },
		"k.deb: 404":           func(o *Options) { o.Kernel = []string{server.URL + "/k.deb?token=secret"} },
		"has no sh":            func(o *Options) { o.Busybox = o.Agent },
		"linux/arm64":          func(o *Options) { o.Arch = "arm64" },
		"kosa8-guest":          func(o *Options) { o.Agent = "" },
	} {
		o := good
		change(&o)
		if _, err := Bundle(t.Context(), dir, o); err == nil || !strings.Contains(err.Error(), says) ||
			fault.CodeOf(err) == fault.Internal {
			t.Errorf("want %q, got %v", says, err)
		}
		if left, _ := os.ReadDir(filepath.Dir(dir)); len(left) != 1 || first.Verify() != nil {
			t.Errorf("%s: left %v, %v", says, left, first.Verify())
		}
	}
	if _, err := Bundle(t.Context(), filepath.Dir(good.Agent), good); fault.CodeOf(err) != fault.Exists {
		t.Errorf("over other files: %v", err)
	}
	good.Agent = put(t, "agent", []byte(program+"newer"))
	if second, err := Bundle(t.Context(), dir, good); err != nil || second.Digest == first.Digest {
		t.Errorf("with a new agent: %+v, %v", second, err)
	}
}

func TestApplets(t *testing.T) {
	if got := applets([]byte(program + appletTable)); !slices.Equal(got, []string{"[", "[[", "busybox", "cat", "sh"}) {
		t.Errorf("got %q", got)
	}
}

func FuzzApplets(f *testing.F) {
	f.Add([]byte(appletTable))
	f.Fuzz(func(t *testing.T, data []byte) {
		for _, name := range applets(data) {
			if filepath.Dir("bin/"+name) != "bin" {
				t.Errorf("%q is not a plain name", name)
			}
		}
	})
}
