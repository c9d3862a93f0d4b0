package image_test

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

	"github.com/kosa8-vmm/kosa8/internal/storage/erofs"
	"github.com/kosa8-vmm/kosa8/internal/storage/image"
)

// These test package erofs, here because they share the reader with the tests of conversion.

func newSpool(t *testing.T) erofs.Spool {
	spool := must(os.CreateTemp(t.TempDir(), ""))
	t.Cleanup(func() { spool.Close() })
	return spool
}

func patterned(size int) string { return strings.Repeat(strconv.Itoa(size)+",", size)[:size] }

func addFile(tree *erofs.Tree, dir erofs.Node, name, body string, xattrs map[string]string) erofs.Node {
	return must(
		tree.Add(dir, name, erofs.Attr{Kind: erofs.Regular, Perm: 0o644, Size: int64(len(body)), Xattrs: xattrs},
			strings.NewReader(body)),
	)
}

func written(tree *erofs.Tree) []byte {
	var out bytes.Buffer
	if size := must(tree.WriteTo(&out)); size != int64(out.Len()) || size%erofs.BlockSize != 0 {
		panic(fmt.Sprint("WriteTo said ", size, " and wrote ", out.Len()))
	}
	return out.Bytes()
}

func TestEROFSFsckExtractsSizesAroundEveryBoundary(t *testing.T) {
	tree := must(erofs.NewTree(newSpool(t)))
	want := map[string]string{}
	for _, size := range []int{0, 1, 31, 32, 33, 4031, 4032, 4033, 4095, 4096, 4097, 8128, 8129, 8192, 1<<20 + 1} {
		want[fmt.Sprint("f", size)] = patterned(size)
		addFile(tree, erofs.Root, fmt.Sprint("f", size), patterned(size), nil)
	}
	// These directories end just before, at and after a block's end. "!" sorts before ".".
	for last := 1; last <= 255; last++ {
		dir := must(tree.Add(erofs.Root, fmt.Sprint("d", last), erofs.Attr{Kind: erofs.Directory, Perm: 0o755}, nil))
		if last > 60 && last%16 != 0 {
			continue
		}
		for i, size := range append(slices.Repeat([]int{255}, 15), last) {
			name := string(rune('!'+i*6)) + strings.Repeat("n", size-1)
			want[fmt.Sprint("d", last, "/", name)] = "x"
			addFile(tree, dir, name, "x", nil)
		}
	}
	device, out := filepath.Join(t.TempDir(), "image"), filepath.Join(t.TempDir(), "out")
	data := written(tree)
	if err := os.WriteFile(device, data, 0o600); err != nil {
		t.Fatal(err)
	}
	if output, err := exec.Command("fsck.erofs", "--extract="+out, device).CombinedOutput(); err != nil {
		t.Fatalf("fsck.erofs: %v\n%s", err, output)
	}
	entries := image.ReadEROFS(t, bytes.NewReader(data))
	for name, body := range want {
		if got := must(
			os.ReadFile(filepath.Join(out, name)),
		); string(got) != body ||
			entries["/"+name].Contents != image.ContentSum(got) {
			t.Errorf("%s has the wrong contents", name)
		}
	}
}

func TestEROFSAttributes(t *testing.T) {
	tree := must(erofs.NewTree(newSpool(t)))
	when := time.Unix(1<<33, 123456789)
	kept := map[string]string{
		"user.a":                  "",
		"trusted.b":               "\x00\xff",
		"security.capability":     patterned(20),
		"system.posix_acl_access": "acl",
		"user.big":                patterned(1<<16 - 1),
	}
	given := maps.Clone(kept)
	given["com.apple.quarantine"] = "x"
	must(
		tree.Add(
			erofs.Root,
			"dev",
			erofs.Attr{
				Kind:    erofs.BlockDevice,
				Perm:    0o7654,
				UID:     1<<32 - 2,
				GID:     70000,
				ModTime: when,
				Major:   4095,
				Minor:   0xabcde,
				Xattrs:  given,
			},
			nil,
		),
	)
	link := must(
		tree.Add(erofs.Root, "link", erofs.Attr{Kind: erofs.Symlink, Size: erofs.MaxTarget},
			strings.NewReader(patterned(erofs.MaxTarget))),
	)
	if must(tree.Readlink(link)) != patterned(erofs.MaxTarget) {
		t.Error("Readlink is wrong")
	}
	entries := image.ReadEROFS(t, bytes.NewReader(written(tree)))
	got := entries["/dev"]
	if !maps.Equal(got.Xattrs, kept) {
		t.Errorf("xattrs are %q", slices.Sorted(maps.Keys(got.Xattrs)))
	}
	if got.Xattrs = nil; got.Mode != 0o67654 || got.UID != 1<<32-2 || got.GID != 70000 || !got.ModTime.Equal(when) ||
		got.Major != 4095 ||
		got.Minor != 0xabcde {
		t.Errorf("got %+v", got)
	}
	if entries["/link"].Contents != patterned(erofs.MaxTarget) {
		t.Error("the long symlink is wrong")
	}
}

// Whatever was added, linked and removed on the way, the bytes depend only on what is left.
func TestEROFSOutputDependsOnlyOnTheFinalTree(t *testing.T) {
	if seed := flag.Lookup("rapid.seed"); seed.Value.String() == "0" {
		_ = seed.Value.Set("1")
	}
	type contents struct{ body, xattr string }
	rapid.Check(t, func(r *rapid.T) {
		tree, model := must(erofs.NewTree(newSpool(t))), map[string]*contents{}
		names := rapid.SampledFrom([]string{"!", "-", "...", "a", "ab", "é", strings.Repeat("z", 255)})
		for range rapid.IntRange(0, 100).Draw(r, "steps") {
			name, other := names.Draw(r, "name"), names.Draw(r, "other")
			target, exists := tree.Lookup(erofs.Root, other)
			if exists != (model[other] != nil) {
				r.Fatalf("Lookup(%q) = %v", other, exists)
			}
			switch step := rapid.IntRange(0, 3).Draw(r, "step"); {
			case step == 0 && exists:
				tree.Remove(target)
				delete(model, other)
			case step == 1 && exists:
				must(tree.Link(erofs.Root, name, target))
				model[name] = model[other]
			default:
				model[name] = &contents{
					patterned(rapid.IntRange(0, 9000).Draw(r, "size")),
					patterned(rapid.IntRange(0, 5000).Draw(r, "xattr")),
				}
				addFile(tree, erofs.Root, name, model[name].body, map[string]string{"user.x": model[name].xattr})
			}
		}
		data := written(tree)
		entries := image.ReadEROFS(t, bytes.NewReader(data))
		fresh, made := must(erofs.NewTree(newSpool(t))), map[*contents]erofs.Node{}
		for name, c := range model {
			if got := entries["/"+name]; got.Contents != image.ContentSum([]byte(c.body)) ||
				got.Xattrs["user.x"] != c.xattr {
				r.Fatalf("%q is wrong", name)
			}
			if target, ok := made[c]; ok {
				must(fresh.Link(erofs.Root, name, target))
			} else {
				made[c] = addFile(fresh, erofs.Root, name, c.body, map[string]string{"user.x": c.xattr})
			}
		}
		if !bytes.Equal(data, written(fresh)) {
			r.Fatal("the same tree gave different bytes")
		}
	})
}
