package remedy

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

func advice(t *testing.T, programs ...string) string {
	dir := t.TempDir()
	for _, name := range programs {
		if err := os.WriteFile(filepath.Join(dir, name), nil, 0o700); err != nil {
			t.Fatal(err)
		}
	}
	t.Setenv("PATH", dir)
	t.Setenv("KOSA8_MIRROR", "")
	return strings.Join([]string{AsRoot("echo 1 | sudo tee /file"), JoinKVM(), Setup(), Lab("down"), TryLab()}, "\n")
}

func TestAdviceRunsOnlyWhatIsThere(t *testing.T) {
	bare := advice(t)
	for _, match := range regexp.MustCompile("run `(\\S+)").FindAllStringSubmatch(bare, -1) {
		if !slices.Contains([]string{"echo", "kosa8"}, match[1]) {
			t.Errorf("%s is not there:\n%s", match[1], bare)
		}
	}
	full := advice(t, "sudo", "usermod", "apt-get", "kosa8-lab", "qemu-system-x86_64", "qemu-system-aarch64")
	for _, words := range []string{"as root", "--mirror", "KOSA8_MIRROR", "install QEMU", "install kosa8-lab"} {
		if !strings.Contains(bare, words) || strings.Contains(full, words) {
			t.Errorf("only the first should say %q:\n%s\n\n%s", words, bare, full)
		}
	}
	for _, words := range []string{"sudo", "`kosa8 setup`", "`kosa8-lab up`"} {
		if strings.Contains(bare, words) || !strings.Contains(full, words) {
			t.Errorf("only the second should say %q:\n%s\n\n%s", words, bare, full)
		}
	}
}
