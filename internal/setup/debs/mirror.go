package debs

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/ProtonMail/go-crypto/openpgp"
	"github.com/ProtonMail/go-crypto/openpgp/clearsign"

	"github.com/kosa8-vmm/kosa8/internal/base/decompress"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/units"
)

// Pinned are the fingerprints of the keys that may sign a mirror's index (https://ftp-master.debian.org/keys.html).
var Pinned = []string{
	"04B54C3CDCA79751B16BC6B5225629DF75B188BD", // Debian Archive Automatic Signing Key (13/trixie)
	"B8B80B5B623EAB6AD8775C45B7C5D7D6350947F8", // Debian Archive Automatic Signing Key (12/bookworm)
}

// suites are tried in order, since a mirror need not carry them all.
var suites = []string{"trixie", "bookworm"}

const maxIndex = 256 << 20

// A Mirror is a copy of Debian's archive. Neither it nor the way to it is trusted: a pinned key signs the release file,
// which has the hash of the package index, which has that of each package.
type Mirror struct {
	url        string
	downloader Downloader
	indexes    map[string]*index // by architecture, once verified
}

// NewMirror returns the mirror at url, or else at $KOSA8_MIRROR, or else nil.
func NewMirror(url string, d Downloader) *Mirror {
	if url = cmp.Or(url, os.Getenv("KOSA8_MIRROR")); url == "" {
		return nil
	}
	return &Mirror{strings.TrimRight(strings.TrimSpace(url), "/"), d, map[string]*index{}}
}

type index struct {
	mirror  *Mirror
	stanzas string // each has a blank line on either side
}

func (m *Mirror) index(ctx context.Context, arch, work string) (*index, error) {
	if x := m.indexes[arch]; x != nil {
		return x, nil
	}
	suite, signed, err := m.release(ctx)
	if err != nil {
		return nil, err
	}
	release, name := string(signed.Plaintext), "main/binary-"+arch+"/Packages.xz"
	sum := listedHash(release, name)
	if sum == "" {
		return nil, fault.New(fault.Unavailable, "the mirror has no %s packages in %s: use another", arch, suite)
	}
	packed, err := m.get(ctx, "dists/"+suite+"/"+name, sum)
	if err != nil {
		return nil, err
	}
	stanzas, err := decompress.Bytes(packed, maxIndex)
	if err != nil {
		return nil, distrust("its package index is damaged: %w", err)
	}
	// Until the signature has been checked, the index serves only to find the keys, which their fingerprints vouch for.
	x := &index{m, "\n\n" + string(stanzas) + "\n\n"}
	keys, err := x.pinnedKeys(ctx, work)
	if err != nil {
		return nil, err
	}
	signer, err := signed.VerifySignature(keys, nil)
	if err != nil {
		return nil, distrust("its index has no good signature by one of Debian's pinned keys: %w", err)
	}
	if codename := field(release, "Codename"); codename != suite {
		return nil, distrust("its index of %s is that of %q", suite, codename)
	}
	if until := field(release, "Valid-Until"); until != "" {
		if end, err := time.Parse("Mon, 2 Jan 2006 15:04:05 MST", until); err != nil || time.Now().After(end) {
			return nil, distrust("its index expired on %q, if this machine's clock is right", until)
		}
	}
	m.downloader.Progress(fmt.Sprintf("the index of %s is signed by %X", suite, signer.PrimaryKey.Fingerprint))
	m.indexes[arch] = x
	return x, nil
}

func distrust(format string, args ...any) error {
	return fault.New(fault.Corrupt, "the mirror is refused: "+format+"; try again later, or use another", args...)
}

// release returns the release file of the first suite that the mirror has, unverified.
func (m *Mirror) release(ctx context.Context) (string, *clearsign.Block, error) {
	const example = "give the URL of the folder that holds dists and pool, as in https://HOST/debian"
	if !strings.HasPrefix(m.url, "https://") && !strings.HasPrefix(m.url, "http://") {
		return "", nil, fault.New(fault.Invalid, "the mirror is not an HTTP URL: %s", example)
	}
	for _, suite := range suites {
		data, shown, err := m.downloader.Get(ctx, m.url+"/dists/"+suite+"/InRelease")
		if errors.Is(err, errAbsent) {
			continue
		} else if err != nil {
			return "", nil, err
		}
		if signed, _ := clearsign.Decode(data); signed != nil {
			return suite, signed, nil
		}
		return "", nil, distrust("%s is truncated, or is not a signed index", shown)
	}
	return "", nil, fault.New(fault.NotFound, "the mirror has no Debian %s: %s", strings.Join(suites, " or "), example)
}

// listedHash finds a file's SHA-256 among a release file's lines of hash, size and name.
func listedHash(release, name string) string {
	for line := range strings.Lines(release) {
		if words := strings.Fields(line); len(words) == 3 && words[2] == name && len(words[0]) == 2*sha256.Size {
			return words[0]
		}
	}
	return ""
}

func (m *Mirror) get(ctx context.Context, name, sum string) ([]byte, error) {
	data, shown, err := m.downloader.Get(ctx, m.url+"/"+name)
	if err == nil && fmt.Sprintf("%x", sha256.Sum256(data)) != sum {
		return nil, distrust("%s does not match its hash in the index", shown)
	}
	return data, err
}

func (x *index) pinnedKeys(ctx context.Context, work string) (openpgp.EntityList, error) {
	const name = "debian-archive-keyring"
	tree := filepath.Join(work, name)
	if _, err := (Request{}).unpack(ctx, x, name, tree); err != nil {
		return nil, err
	}
	for _, suffix := range []string{".pgp", ".gpg"} { // since Debian 13, and before
		if file, err := os.ReadFile(filepath.Join(tree, "usr/share/keyrings", name+suffix)); err == nil {
			keys, err := openpgp.ReadKeyRing(bytes.NewReader(file))
			if err != nil {
				return nil, distrust("its keyring is damaged: %w", err)
			}
			return slices.DeleteFunc(keys, func(key *openpgp.Entity) bool {
				return !slices.Contains(Pinned, fmt.Sprintf("%X", key.PrimaryKey.Fingerprint))
			}), nil
		}
	}
	return nil, distrust("it has no %s", name)
}

// describe takes the last of a package's versions, which is the newest.
func (x *index) describe(_ context.Context, name string) (stanza string, _ error) {
	if at := strings.LastIndex(x.stanzas, "\n\nPackage: "+name+"\n"); at >= 0 {
		stanza, _, _ = strings.Cut(x.stanzas[at+2:], "\n\n")
	}
	return stanza, nil
}

func (x *index) unpack(ctx context.Context, stanza, tree string) error {
	deb, err := x.mirror.get(ctx, field(stanza, "Filename"), field(stanza, "SHA256"))
	if err != nil {
		return err
	}
	return Unpack(bytes.NewReader(deb), tree)
}

const (
	maxDownload     = 1 << 30
	downloadTimeout = 30 * time.Minute
)

// A Downloader fetches files over HTTP.
type Downloader struct {
	Progress func(step string)
	Transfer func(done, total int64) // the bytes of the latest step; may be nil
}

// Get returns the file at a URL, and the URL without its login and query, which may be secret.
func (d Downloader) Get(ctx context.Context, address string) (data []byte, shown string, err error) {
	ctx, cancel := context.WithTimeout(ctx, downloadTimeout)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, address, nil)
	if err != nil {
		return nil, "", fault.New(fault.Invalid, "bad URL: %w", errors.Unwrap(err))
	}
	shown = (&url.URL{Scheme: request.URL.Scheme, Host: request.URL.Host, Path: request.URL.Path}).String()
	d.Progress("fetching " + shown)
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return nil, shown, fault.New(fault.Unavailable, "%s: %w", shown, errors.Unwrap(err))
	}
	defer response.Body.Close()
	if status := response.StatusCode; status == http.StatusNotFound {
		return nil, shown, fault.New(fault.Unavailable, "%s: %w", shown, errAbsent)
	} else if status != http.StatusOK {
		return nil, shown, fault.New(fault.Unavailable, "%s: %d %s", shown, status, http.StatusText(status))
	}
	if response.ContentLength <= maxDownload {
		counted := &counter{total: response.ContentLength, report: d.Transfer}
		data, err = io.ReadAll(io.TeeReader(io.LimitReader(response.Body, maxDownload+1), counted))
	}
	if err != nil {
		return nil, shown, fault.New(fault.Unavailable, "%s was cut short, so try again: %w", shown, err)
	} else if max(response.ContentLength, int64(len(data))) > maxDownload {
		return nil, shown, fault.New(fault.Invalid, "%s is larger than %s", shown, units.FormatSize(maxDownload))
	}
	return data, shown, nil
}

var errAbsent = errors.New("404 Not Found")

type counter struct {
	done, total int64
	report      func(done, total int64)
}

func (c *counter) Write(p []byte) (int, error) {
	if c.done += int64(len(p)); c.report != nil {
		c.report(c.done, c.total)
	}
	return len(p), nil
}
