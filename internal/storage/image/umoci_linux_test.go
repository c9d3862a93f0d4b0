package image_test

import (
	"archive/tar"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/kosa8-vmm/kosa8/internal/dev/testimage"
	"github.com/kosa8-vmm/kosa8/internal/storage/image"
)

func TestMatchesUmoci(t *testing.T) {
	netRaw := "\x01\x00\x00\x02\x00\x20" + strings.Repeat("\x00", 14)
	deep := strings.Repeat(strings.Repeat("d", 200)+"/", 5)
	lower := layer{
		dir("."),
		dir("etc"),
		file("etc/gone", "secret"),
		file("etc/changed", "old"),
		dir("usr"),
		dir("usr/lib"),
		symlink("lib", "usr/lib"),
		symlink("abs", "/usr/lib"),
		symlink("up", "../../../usr"),
		symlink("dangling", "/nowhere"),
		dir("opaque"),
		file("opaque/old", "1"),
		dir("opaque/sub"),
		file("opaque/sub/old", "2"),
		dir("tree"),
		dir("tree/a"),
		file("tree/a/b", "3"),
		file("usr/lib/hidden", "4"),
		file("original", strings.Repeat("shared", 2000)),
		hardLink("second", "original"),
		file("split", "kept"),
		hardLink("split2", "split"),
		file("becomes-dir", "x"),
		dir("becomes-file"),
		file("becomes-file/x", "x"),
		symlink("becomes-real", "usr"),
		{Header: tar.Header{Name: "ping", Mode: 0o6755, Uid: 100_000, Gid: 3_000_000, PAXRecords: map[string]string{
			"SCHILY.xattr.security.capability": netRaw, "SCHILY.xattr.user.note": "é\x00\n",
		}}, Body: "elf"},
		{Header: tar.Header{Name: "null", Typeflag: tar.TypeChar, Devmajor: 1, Devminor: 3, Mode: 0o666}},
		{Header: tar.Header{Name: "disk", Typeflag: tar.TypeBlock, Devmajor: 259, Devminor: 70_000}},
		{Header: tar.Header{Name: "pipe", Typeflag: tar.TypeFifo}},
		{Header: tar.Header{Name: "tmp/", Mode: 0o1777, PAXRecords: map[string]string{"SCHILY.xattr.user.old": "1"}}},
		file("日本語 ñ\n\xff", "names"),
		file(strings.Repeat("n", 255), "long"),
		file(deep+"leaf", "deep"),
	}
	upper := layer{
		file("etc/.wh.gone", ""),
		file("etc/changed", "new"),
		file(".wh.tree", ""),
		file(".wh.never-was", ""),
		file("lib/.wh.hidden", ""),
		dir(
			"opaque",
		),
		file("opaque/early", "5"),
		dir("opaque/sub"),
		file("opaque/sub/new", "6"),
		file("opaque/.wh..wh..opq", ""),
		file("opaque/late", "7"),
		file("lib/through", "8"),
		file("abs/through2", "9"),
		file("up/through3", "10"),
		file("../../escape", "11"),
		file("/absolute", "12"),
		hardLink("third", "/original"),
		hardLink("fourth", "lib/through"),
		hardLink("link-to-link", "dangling"),
		file("split", "replaced"),
		dir("becomes-dir"),
		file("becomes-file", "y"),
		dir("becomes-real"),
		file("own", "13"),
		file(".wh.own", ""),
		{Header: tar.Header{Name: "tmp/", Mode: 0o1770, Gid: 5}},
	}
	top := layer{file(".wh.original", ""), dir("tree")}
	for i, l := range []layer{lower, upper, top} {
		for j := range l {
			l[j].ModTime = time.Unix(int64(1e9+1000*i+j), 5000)
		}
	}
	ref := build(t, lower, upper, top)
	compareWithUmoci(t, testimage.Registry(t, ref), ref, 40)
}

func TestRealImageMatchesUmoci(t *testing.T) {
	// umoci cannot read zstd, so it gets the same layers unpacked.
	plain := t.TempDir()
	original := testimage.Load(t, testimage.Node(t))
	w := newRawLayout(plain, must(original.ConfigFile()).Architecture)
	for _, l := range must(original.Layers()) {
		archive := must(l.Uncompressed())
		check(w.AddLayer(archive, plainLayer))
		archive.Close()
	}
	check(w.Finish())
	compareWithUmoci(t, testimage.Registry(t, testimage.Node(t)), "oci:"+plain, 2000)
}

func compareWithUmoci(t *testing.T, ref, layoutRef string, atLeast int) {
	bundle, privileged := filepath.Join(t.TempDir(), "bundle"), os.Geteuid() == 0
	started := time.Now().Add(-time.Second)
	run(t, "umoci", "unpack", fmt.Sprint("--rootless=", !privileged), "--image",
		strings.TrimPrefix(layoutRef, "oci:")+":latest", bundle)
	want, got := readFolder(filepath.Join(bundle, "rootfs")), image.ReadEROFS(t, testimage.Convert(t, ref))
	if len(want) < atLeast || len(got) != len(want) {
		t.Errorf("we have %d paths and umoci has %d", len(got), len(want))
	}
	inodes := map[uint64]uint64{}
	for _, name := range slices.Sorted(maps.Keys(want)) {
		g, w := got[name], want[name]
		if earlier, ok := inodes[w.Inode]; ok && earlier != g.Inode {
			t.Errorf("%q is not a hard link", name)
		}
		inodes[w.Inode], w.Inode = g.Inode, g.Inode
		if w.Mode&unix.S_IFMT == unix.S_IFDIR {
			w.Links = g.Links // which depends on the host's file system
			if w.ModTime.After(started) {
				w.ModTime = g.ModTime // umoci's own work touched it
			}
			if g.ModTime.Unix() == 0 {
				w.Mode = g.Mode // a folder that is only implied gets umoci's umask
			}
		}
		if !privileged {
			if g.Major != 0 {
				continue
			}
			w.UID, w.GID = g.UID, g.GID
			for _, e := range []*image.EROFSEntry{&g, &w} {
				e.Xattrs = map[string]string{"user.note": e.Xattrs["user.note"]}
			}
		}
		if !reflect.DeepEqual(g, w) {
			t.Errorf("%q:\n   we have %+v\numoci has %+v", name, g, w)
		}
	}
}

func readFolder(root string) map[string]image.EROFSEntry {
	entries := map[string]image.EROFSEntry{}
	buffer := make([]byte, 4096)
	check(filepath.WalkDir(root, func(name string, d fs.DirEntry, err error) error {
		check(err)
		var s unix.Stat_t
		check(unix.Lstat(name, &s))
		e := image.EROFSEntry{
			Mode: s.Mode, UID: s.Uid, GID: s.Gid, Links: linkCount(s.Nlink), Inode: s.Ino,
			Major: unix.Major(s.Rdev), Minor: unix.Minor(s.Rdev), ModTime: time.Unix(s.Mtim.Unix()),
		}
		switch d.Type() {
		case 0:
			e.Contents = image.ContentSum(must(os.ReadFile(name)))
		case fs.ModeSymlink:
			e.Contents = must(os.Readlink(name))
		}
		for key := range strings.SplitSeq(string(buffer[:must(unix.Llistxattr(name, buffer))]), "\x00") {
			if key != "" && key != "security.selinux" {
				if e.Xattrs == nil {
					e.Xattrs = map[string]string{}
				}
				e.Xattrs[key] = string(buffer[:must(unix.Lgetxattr(name, key, buffer))])
			}
		}
		entries[filepath.Join("/", strings.TrimPrefix(name, root))] = e
		return nil
	}))
	return entries
}

// linkCount takes the width of either architecture.
func linkCount[T uint32 | uint64](links T) uint32 { return uint32(links) }
