//go:build linux

package ext4

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// e2fs runs one of e2fsprogs, which an ordinary user's PATH may lack.
func e2fs(t *testing.T, program string, args ...string) string {
	t.Helper()
	if _, err := exec.LookPath(program); err != nil {
		program = "/sbin/" + program
	}
	out, err := exec.Command(program, args...).CombinedOutput()
	if err != nil {
		t.Fatalf("%s (from e2fsprogs): %v\n%s", program, err, out)
	}
	return string(out)
}

func formatFile(t *testing.T, size int64) string {
	t.Helper()
	f, err := os.Create(filepath.Join(t.TempDir(), "disk"))
	if err != nil {
		t.Fatal(err)
	}
	if err := errors.Join(f.Truncate(size), Format(f, size), f.Close()); err != nil {
		t.Fatal(err)
	}
	return f.Name()
}

func checkClean(t *testing.T, path string) {
	t.Helper()
	// e2fsck exits with 0 after some of the questions that it asks.
	if out := e2fs(t, "e2fsck", "-fn", path); strings.Contains(out, "?") {
		t.Fatalf("e2fsck would repair something:\n%s", out)
	}
}

func TestFormatPassesFsck(t *testing.T) {
	const mib, gib = 1 << 20, 1 << 30
	for _, size := range []int64{
		MinSize, MinSize + 1, 100 * mib, 128*mib - 4096, 128 * mib, 128*mib + 4096, 129 * mib, 256 * mib, 1e9, gib,
		2*gib + 12288, 3900 * mib, 4 * gib, 16 * gib, 16*gib + 4096, 100e9, MaxSize - 4096, MaxSize,
	} {
		t.Run(fmt.Sprint(size), func(t *testing.T) { checkClean(t, formatFile(t, size)) })
	}
}

func TestFilesAndAttributesCanBeStored(t *testing.T) {
	path := formatFile(t, 1<<30)
	script := filepath.Join(t.TempDir(), "script")
	commands := "mkdir upper\nea_set upper trusted.overlay.opaque y\ncd upper\nwrite " + script + " copy\n"
	if err := os.WriteFile(script, []byte(commands), 0o600); err != nil {
		t.Fatal(err)
	}
	e2fs(t, "debugfs", "-w", "-f", script, path)
	checkClean(t, path)
	if out := e2fs(t, "debugfs", "-R", "cat upper/copy", path); !strings.Contains(out, commands) {
		t.Errorf("the file holds %q", out)
	}
	if out := e2fs(t, "debugfs", "-R", "ea_list upper", path); !strings.Contains(out, "trusted.overlay.opaque") {
		t.Errorf("the attributes are %q", out)
	}
}

func TestKernelHasNothingToInitialise(t *testing.T) {
	out := e2fs(t, "dumpe2fs", formatFile(t, 16<<30))
	for _, feature := range []string{"has_journal", "ext_attr", "extent", "filetype", "uninit_bg"} {
		if !strings.Contains(out, " "+feature+" ") {
			t.Errorf("feature %s is missing", feature)
		}
	}
	if n := strings.Count(out, "ITABLE_ZEROED"); n != 128 {
		t.Errorf("%d of 128 inode tables are marked as zeroed", n)
	}
}

type writerFunc func(p []byte, off int64) (int, error)

func (f writerFunc) WriteAt(p []byte, off int64) (int, error) { return f(p, off) }

func TestFormatWritesLittle(t *testing.T) {
	written := 0
	count := writerFunc(func(p []byte, _ int64) (int, error) { written += len(p); return len(p), nil })
	if err := Format(count, 16<<30); err != nil || written > 64<<10 {
		t.Errorf("wrote %d bytes, error %v", written, err)
	}
}

func TestFormatReportsErrors(t *testing.T) {
	full := writerFunc(func([]byte, int64) (int, error) { return 0, syscall.ENOSPC })
	for size, want := range map[int64]fault.Code{
		-1: fault.Invalid, MinSize - 1: fault.Invalid, MaxSize + 1: fault.Invalid, MinSize: fault.Exhausted,
	} {
		if err := Format(full, size); fault.CodeOf(err) != want {
			t.Errorf("size %d: got %v, want code %s", size, err, want)
		}
	}
}
