package erofs

import (
	"bytes"
	"flag"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/storage/erofs/erofstest"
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
	return must(tree.Add(dir, name, Attr{Kind: Regular, Perm: 0o644, Size: int64(len(body)), Xattrs: xattrs}, strings.NewReader(body)))
}

func written(tree *Tree) []byte {
	var out bytes.Buffer
	if size := must(tree.WriteTo(&out)); size != int64(out.Len()) || size%BlockSize != 0 {
		panic(fmt.Sprint("WriteTo said ", size, " and wrote ", out.Len()))
	}
	return out.Bytes()
}

func patterned(size int) string { return strings.Repeat(strconv.Itoa(size)+",", size)[:size] }

func TestFsckExtractsSizesAroundEveryBoundary(t *testing.T) {
	tree := must(NewTree(&memorySpool{}))
	want := map[string]string{}
	for _, size := range []int{0, 1, 31, 32, 33, 4031, 4032, 4033, 4095, 4096, 4097, 8128, 8129, 8192, 1<<20 + 1} {
		want[fmt.Sprint("f", size)] = patterned(size)
		addFile(tree, Root, fmt.Sprint("f", size), patterned(size), nil)
	}
	// These directories end just before, at and after a block's end. "!" sorts before ".".
	for last := 1; last <= 255; last++ {
		dir := must(tree.Add(Root, fmt.Sprint("d", last), Attr{Kind: Directory, Perm: 0o755}, nil))
		if last > 60 && last%16 != 0 {
			continue
		}
		for i, size := range append(slices.Repeat([]int{255}, 15), last) {
			name := string(rune('!'+i*6)) + strings.Repeat("n", size-1)
			want[fmt.Sprint("d", last, "/", name)] = "x"
			addFile(tree, dir, name, "x", nil)
		}
	}
	image, out := filepath.Join(t.TempDir(), "image"), filepath.Join(t.TempDir(), "out")
	data := written(tree)
	if err := os.WriteFile(image, data, 0o600); err != nil {
		t.Fatal(err)
	}
	if output, err := exec.Command("fsck.erofs", "--extract="+out, image).CombinedOutput(); err != nil {
		t.Fatalf("fsck.erofs: %v\n%s", err, output)
	}
	entries := erofstest.Read(t, bytes.NewReader(data))
	for name, body := range want {
		if got := must(os.ReadFile(filepath.Join(out, name))); string(got) != body || entries["/"+name].Contents != erofstest.Sum(got) {
			t.Errorf("%s has the wrong contents", name)
		}
	}
}

func TestAttributes(t *testing.T) {
	tree := must(NewTree(&memorySpool{}))
	when := time.Unix(1<<33, 123456789)
	kept := map[string]string{"user.a": "", "trusted.b": "\x00\xff", "security.capability": patterned(20), "system.posix_acl_access": "acl", "user.big": patterned(maxXattrValue)}
	given := maps.Clone(kept)
	given["com.apple.quarantine"] = "x"
	must(tree.Add(Root, "dev", Attr{Kind: BlockDevice, Perm: 0o7654, UID: 1<<32 - 2, GID: 70000, ModTime: when, Major: 4095, Minor: 0xabcde, Xattrs: given}, nil))
	link := must(tree.Add(Root, "link", Attr{Kind: Symlink, Size: MaxTarget}, strings.NewReader(patterned(MaxTarget))))
	if must(tree.Readlink(link)) != patterned(MaxTarget) {
		t.Error("Readlink is wrong")
	}
	entries := erofstest.Read(t, bytes.NewReader(written(tree)))
	got := entries["/dev"]
	if !maps.Equal(got.Xattrs, kept) {
		t.Errorf("xattrs are %q", slices.Sorted(maps.Keys(got.Xattrs)))
	}
	if got.Xattrs = nil; got.Mode != 0o67654 || got.UID != 1<<32-2 || got.GID != 70000 || !got.ModTime.Equal(when) || got.Major != 4095 || got.Minor != 0xabcde {
		t.Errorf("got %+v", got)
	}
	if entries["/link"].Contents != patterned(MaxTarget) {
		t.Error("the long symlink is wrong")
	}
}

// Whatever was added, linked and removed on the way, the bytes depend only on what is left.
func TestOutputDependsOnlyOnTheFinalTree(t *testing.T) {
	if seed := flag.Lookup("rapid.seed"); seed.Value.String() == "0" {
		_ = seed.Value.Set("1")
	}
	type contents struct{ body, xattr string }
	rapid.Check(t, func(r *rapid.T) {
		tree, model := must(NewTree(&memorySpool{})), map[string]*contents{}
		names := rapid.SampledFrom([]string{"!", "-", "...", "a", "ab", "é", strings.Repeat("z", 255)})
		for range rapid.IntRange(0, 100).Draw(r, "steps") {
			name, other := names.Draw(r, "name"), names.Draw(r, "other")
			target, exists := tree.Lookup(Root, other)
			if exists != (model[other] != nil) {
				r.Fatalf("Lookup(%q) = %v", other, exists)
			}
			switch step := rapid.IntRange(0, 3).Draw(r, "step"); {
			case step == 0 && exists:
				tree.Remove(target)
				delete(model, other)
			case step == 1 && exists:
				must(tree.Link(Root, name, target))
				model[name] = model[other]
			default:
				model[name] = &contents{patterned(rapid.IntRange(0, 9000).Draw(r, "size")), patterned(rapid.IntRange(0, 5000).Draw(r, "xattr"))}
				addFile(tree, Root, name, model[name].body, map[string]string{"user.x": model[name].xattr})
			}
		}
		data := written(tree)
		entries := erofstest.Read(t, bytes.NewReader(data))
		fresh, made := must(NewTree(&memorySpool{})), map[*contents]Node{}
		for name, c := range model {
			if got := entries["/"+name]; got.Contents != erofstest.Sum([]byte(c.body)) || got.Xattrs["user.x"] != c.xattr {
				r.Fatalf("%q is wrong", name)
			}
			if target, ok := made[c]; ok {
				must(fresh.Link(Root, name, target))
			} else {
				made[c] = addFile(fresh, Root, name, c.body, map[string]string{"user.x": c.xattr})
			}
		}
		if !bytes.Equal(data, written(fresh)) {
			r.Fatal("the same tree gave different bytes")
		}
	})
}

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
		"xattrs":       {"a", Attr{Kind: FIFO, Xattrs: map[string]string{"user.a": big, "user.b": big, "user.c": big}}, fault.Exhausted},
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
