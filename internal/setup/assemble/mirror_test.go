package assemble

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/ProtonMail/go-crypto/openpgp"
	"github.com/ProtonMail/go-crypto/openpgp/clearsign"
	"github.com/ProtonMail/go-crypto/openpgp/packet"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/setup/debs"
	"github.com/kosa8-vmm/kosa8/internal/setup/debs/debtest"
)

const (
	cloud, generic = "linux-image-cloud-amd64", "linux-image-amd64"

	releaseFile = "dists/trixie/InRelease"
	indexFile   = "dists/trixie/main/binary-amd64/Packages.xz"
	kernelFile  = "pool/" + cloud + "-real.deb"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// A mirror is a Debian archive on loopback. Its keyring has a pinned key and a stranger's.
type mirror struct {
	suite, header    string
	signer, stranger *openpgp.Entity
	keyring          bytes.Buffer
	kernels          map[string]map[string]string // the files behind each meta package
	tamper           func(files map[string][]byte)
	hangUpOn         string

	said []string
}

func newMirror(t *testing.T) *mirror {
	m := &mirror{suite: "trixie", header: "Codename: trixie\nValid-Until: Thu, 1 Jan 2099 00:00:00 UTC\n"}
	m.kernels = map[string]map[string]string{cloud: kernelFiles("6.12.0-cloud", "")}
	for _, key := range []**openpgp.Entity{&m.stranger, &m.signer} {
		var err error
		*key, err = openpgp.NewEntity("archive", "", "", &packet.Config{Algorithm: packet.PubKeyAlgoEdDSA})
		must(t, err)
		must(t, (*key).Serialize(&m.keyring))
	}
	pinned := debs.Pinned
	debs.Pinned = []string{fmt.Sprintf("%X", m.signer.PrimaryKey.Fingerprint)}
	t.Cleanup(func() { debs.Pinned = pinned })
	return m
}

func kernelFiles(release, without string) map[string]string {
	builtin := strings.Fields(strings.ReplaceAll(strings.Join(guestModules, " "), "?", ""))
	builtin = slices.DeleteFunc(builtin, func(name string) bool { return name == without })
	return map[string]string{
		"boot/vmlinuz-" + release:                     program,
		"lib/modules/" + release + "/modules.builtin": strings.Join(builtin, "\n"),
	}
}

func (m *mirror) files(t *testing.T) map[string][]byte {
	files := map[string][]byte{}
	var index []byte // the reader goes by contents, so this need not be compressed
	add := func(name, depends string, contents map[string]string) {
		control := fmt.Sprintf("Package: %s\nVersion: 1\nDepends: %s\n", name, depends)
		file := "pool/" + name + ".deb"
		files[file] = debtest.Build(t, control, contents)
		index = fmt.Appendf(index, "%sFilename: %s\nSHA256: %x\n\n", control, file, sha256.Sum256(files[file]))
	}
	add("busybox-static", "", map[string]string{"usr/bin/busybox": program + appletTable})
	add("debian-archive-keyring", "", map[string]string{
		"usr/share/keyrings/debian-archive-keyring.pgp": m.keyring.String(),
	})
	for name, contents := range m.kernels {
		add(name, name+"-real (= 1), kmod", nil)
		add(name+"-real", "", contents)
	}
	var signed bytes.Buffer
	w, err := clearsign.Encode(&signed, m.signer.PrivateKey, nil)
	must(t, err)
	const name = "main/binary-amd64/Packages.xz"
	fmt.Fprintf(w, "%sMD5Sum:\n %032d 1 %s\nSHA256:\n %x %d %[3]s\n",
		m.header, 0, name, sha256.Sum256(index), len(index))
	must(t, w.Close())
	files["dists/"+m.suite+"/InRelease"], files["dists/"+m.suite+"/"+name] = signed.Bytes(), index
	if m.tamper != nil {
		m.tamper(files)
	}
	return files
}

// assemble returns the release of the kernel that was chosen.
func (m *mirror) assemble(t *testing.T, o Options) (string, error) {
	files := m.files(t)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		name := strings.TrimPrefix(r.URL.Path, "/debian/")
		data, found := files[name]
		if !found {
			http.NotFound(w, r)
			return
		}
		w.Header().Set("Content-Length", fmt.Sprint(len(data)))
		if name == m.hangUpOn {
			data = data[:len(data)/2]
		}
		_, _ = w.Write(data)
	}))
	defer server.Close()
	o.Mirror = strings.Replace(server.URL, "//", "//user:secret@", 1) + "/debian/"
	o.Progress = func(step string) { m.said = append(m.said, step) }
	b, err := Bundle(t.Context(), t.TempDir()+"/guest", o)
	if all := fmt.Sprint(m.said, err); strings.Contains(all, "secret") {
		t.Errorf("the password was shown: %s", all)
	}
	if err != nil {
		return "", err
	}
	return b.KernelRelease, b.Verify()
}

func cachedFiles(t *testing.T) (names []string) {
	cache, err := os.UserCacheDir()
	must(t, err)
	must(t, filepath.WalkDir(cache, func(name string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			names = append(names, name)
		}
		return err
	}))
	return names
}

func TestAMirrorIsEnough(t *testing.T) {
	for _, suite := range []string{"trixie", "bookworm"} {
		o, m := withoutApt(t), newMirror(t)
		m.suite, m.header = suite, "Codename: "+suite+"\n"
		finished := 0
		o.Transfer = func(done, total int64) {
			if done == total {
				finished++
			}
		}
		if release, err := m.assemble(t, o); release != "6.12.0-cloud" || err != nil {
			t.Fatalf("%s: %q, %v", suite, release, err)
		}
		// The release file, the index, the keys, the kernel and its meta package, and BusyBox.
		if finished != 6 || !strings.Contains(fmt.Sprint(m.said), "signed by "+debs.Pinned[0]) {
			t.Errorf("%s: %d downloads, and %q", suite, finished, m.said)
		}
	}
}

func TestABadMirrorIsRefusedAndLeavesNothing(t *testing.T) {
	replace := func(file, old, with string) func(*mirror) {
		return func(m *mirror) {
			m.tamper = func(f map[string][]byte) { f[file] = bytes.Replace(f[file], []byte(old), []byte(with), 1) }
		}
	}
	halve := func(file string) func(*mirror) {
		return func(m *mirror) { m.tamper = func(f map[string][]byte) { f[file] = f[file][:len(f[file])/2] } }
	}
	header := func(text string) func(*mirror) { return func(m *mirror) { m.header = text } }
	for name, c := range map[string]struct {
		spoil func(*mirror)
		says  string
	}{
		"bad signature":   {replace(releaseFile, "2099", "2098"), "invalid signature"},
		"unpinned key":    {func(m *mirror) { m.signer = m.stranger }, "pinned keys"},
		"no keys":         {func(m *mirror) { m.keyring.Reset() }, "pinned keys"},
		"unsigned":        {replace(releaseFile, "BEGIN PGP SIGNED", ""), "not a signed index"},
		"changed index":   {replace(indexFile, "Version: 1", "Version: 2"), "Packages.xz does not match"},
		"changed package": {replace(kernelFile, "2.0", "2.1"), "real.deb does not match"},
		"expired":         {header("Codename: trixie\nValid-Until: Sat, 4 Jan 2020 00:00:00 UTC\n"), "expired"},
		"another suite":   {header("Codename: buster\n"), `"buster"`},
		"cut release":     {halve(releaseFile), "truncated"},
		"cut index":       {halve(indexFile), "Packages.xz does not match"},
		"cut package":     {halve(kernelFile), "real.deb does not match"},
		"hangs up":        {func(m *mirror) { m.hangUpOn = kernelFile }, "cut short"},
		"not Debian":      {func(m *mirror) { m.suite = "noble" }, "holds dists and pool"},
		"no kernel":       {func(m *mirror) { m.kernels = nil }, "none of"},
		"unfit kernel":    {func(m *mirror) { m.kernels[cloud] = kernelFiles("6.12.0", "erofs") }, "no module erofs"},
	} {
		t.Run(name, func(t *testing.T) {
			o, m := withoutApt(t), newMirror(t)
			// What is installed must not stand in, and so hide the refusal.
			must(t, debs.Unpack(bytes.NewReader(systemPackage(t, "6.12.0")), installed))
			c.spoil(m)
			_, err := m.assemble(t, o)
			if err == nil || !strings.Contains(err.Error(), c.says) || fault.CodeOf(err) == fault.Internal {
				t.Errorf("want %q, got %v", c.says, err)
			}
			if left := cachedFiles(t); len(left) > 0 {
				t.Errorf("the cache holds %q", left)
			}
		})
	}
}

func TestAKernelThatLacksNothingIsPreferred(t *testing.T) {
	// What the cloud and the generic kernel are without.
	for without, want := range map[[2]string]string{
		{"", ""}:               "6.1.0-cloud",
		{"vmgenid", ""}:        "6.1.0-generic",
		{"erofs", "vmgenid"}:   "6.1.0-generic with a warning",
		{"vmgenid", "vmgenid"}: "6.1.0-cloud with a warning",
		{"vmgenid", "erofs"}:   "6.1.0-cloud with a warning",
	} {
		o, m := withoutApt(t), newMirror(t)
		m.kernels[cloud] = kernelFiles("6.1.0-cloud", without[0])
		m.kernels[generic] = kernelFiles("6.1.0-generic", without[1])
		got, err := m.assemble(t, o)
		if strings.Contains(fmt.Sprint(m.said), got+" lacks VMGenID") {
			got += " with a warning"
		}
		if got != want || err != nil {
			t.Errorf("without %q: got %q, %v; want %q", without, got, err, want)
		}
	}
}

func TestACachedKernelThatIsRefusedIsFetchedAgain(t *testing.T) {
	o, m := withoutApt(t), newMirror(t)
	_, err := m.assemble(t, o)
	must(t, err)
	for _, name := range cachedFiles(t) {
		must(t, os.WriteFile(name, []byte("damaged"), 0o600))
	}
	_, err = m.assemble(t, o)
	must(t, err)
}
