package filemem

import (
	"os"
	"testing"

	"golang.org/x/sys/unix"
)

func TestALayerGivesBackTheHolesThatTheHostFilled(t *testing.T) {
	const size = 8 << 20
	m, err := New(size, t.TempDir(), nil)
	check(t, err)
	defer m.Close()
	m.dir.inRAM, m.dir.fillsHoles = false, true
	m.dir.create = func(dir string) (*os.File, error) {
		file, err := createNameless(dir)
		check(t, err)
		return file, allocate(file, Extent{Length: size})
	}
	check(t, m.Scatter([]byte{7}, []Extent{{Offset: size / 2, Length: 1}}))
	child, err := m.Fork()
	check(t, err)
	defer child.Close()
	var stat unix.Stat_t
	got := []byte{0}
	check(t, unix.Fstat(int(child.base.layers[0].file.Fd()), &stat))
	if check(t, child.Gather(got, []Extent{{Offset: size / 2, Length: 1}})); got[0] != 7 || stat.Blocks*512 > size/16 {
		t.Errorf("the layer holds %d in %d bytes", got[0], stat.Blocks*512)
	}
}
