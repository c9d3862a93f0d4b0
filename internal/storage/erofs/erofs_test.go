package erofs

import (
	"bytes"
	"strconv"
	"strings"
	"testing"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

type memorySpool struct{ bytes.Buffer }

func (m *memorySpool) ReadAt(p []byte, offset int64) (int, error) {
	return bytes.NewReader(m.Bytes()).ReadAt(p, offset)
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func addFile(tree *Tree, dir Node, name, body string, xattrs map[string]string) Node {
	return must(
		tree.Add(dir, name, Attr{Kind: Regular, Perm: 0o644, Size: int64(len(body)), Xattrs: xattrs},
			strings.NewReader(body)),
	)
}

func patterned(size int) string { return strings.Repeat(strconv.Itoa(size)+",", size)[:size] }

func TestRefusals(t *testing.T) {
	big := patterned(maxXattrValue)
	for what, c := range map[string]struct {
		name string
		attr Attr
		want fault.Code
	}{
		"slash":        {"a/b", Attr{Kind: FIFO}, fault.Invalid},
		"dots":         {"..", Attr{Kind: FIFO}, fault.Invalid},
		"long name":    {strings.Repeat("a", 256), Attr{Kind: FIFO}, fault.Invalid},
		"empty target": {"a", Attr{Kind: Symlink}, fault.Invalid},
		"device":       {"a", Attr{Kind: CharDevice, Major: 4096}, fault.Invalid},
		"size":         {"a", Attr{Kind: Regular, Size: 1<<63 - 1}, fault.Exhausted},
		"xattrs": {
			"a", Attr{Kind: FIFO, Xattrs: map[string]string{"user.a": big, "user.b": big, "user.c": big}},
			fault.Exhausted,
		},
	} {
		if _, err := must(NewTree(&memorySpool{})).Add(Root, c.name, c.attr, nil); fault.CodeOf(err) != c.want {
			t.Errorf("%s: got %v, want %s", what, err, c.want)
		}
	}
}

func TestLimitsOfNames(t *testing.T) {
	for width, want := range map[int]int{8: MaxEntries, 250: MaxNameBytes / 250} {
		tree := must(NewTree(&memorySpool{}))
		first, padding := addFile(tree, Root, strings.Repeat("a", width), "", nil), strings.Repeat("a", width-8)
		var err error
		count := 0
		for ; err == nil && count <= want; count++ {
			_, err = tree.Link(Root, padding+strconv.Itoa(10_000_000+count), first)
		}
		if count != want || fault.CodeOf(err) != fault.Exhausted {
			t.Errorf("names of %d bytes: %v after %d, want %d", width, err, count, want)
		}
	}
}
