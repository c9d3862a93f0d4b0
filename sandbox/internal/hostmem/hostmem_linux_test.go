package hostmem

import (
	"testing"
	"testing/fstest"
)

func host(files map[string]string) fstest.MapFS {
	root := fstest.MapFS{"proc/meminfo": {Data: []byte("MemTotal: 4000 kB\nMemAvailable:    1000 kB\n")}}
	for name, text := range files {
		root[name] = &fstest.MapFile{Data: []byte(text)}
	}
	return root
}

func TestAvailable(t *testing.T) {
	for name, c := range map[string]struct {
		files map[string]string
		want  int64
	}{
		"no cgroups": {nil, 1024000},
		"no limit": {
			map[string]string{"proc/self/cgroup": "0::/a\n", "sys/fs/cgroup/a/memory.max": "max\n"}, 1024000,
		},
		"an ancestor's limit, less what is in use, plus idle cache": {map[string]string{
			"proc/self/cgroup":               "0::/a/b\n",
			"sys/fs/cgroup/a/b/memory.max":   "900000\n",
			"sys/fs/cgroup/a/memory.max":     "5000\n",
			"sys/fs/cgroup/a/memory.current": "4000\n",
			"sys/fs/cgroup/a/memory.stat":    "anon 3700\ninactive_file 300\n",
		}, 1300},
		"past memory.high": {map[string]string{
			"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/memory.high": "10\n", "sys/fs/cgroup/memory.current": "20\n",
		}, 0},
		"version 1 in a container": {map[string]string{
			"proc/self/cgroup":                           "3:cpu:/x\n2:blkio,memory:/docker/x\n",
			"sys/fs/cgroup/memory/memory.limit_in_bytes": "700\n",
			"sys/fs/cgroup/memory/memory.usage_in_bytes": "200\n",
		}, 500},
	} {
		if got, err := available(host(c.files)); err != nil || got != c.want {
			t.Errorf("%s: got %d, %v; want %d", name, got, err, c.want)
		}
	}
	if n, err := Available(); err != nil || n <= 0 {
		t.Errorf("this host: got %d, %v", n, err)
	}
}

func FuzzAvailable(f *testing.F) {
	f.Add("0::/a\n", "5000\n", "inactive_file 3\n")
	f.Add("1:memory:../..\n", "-1", "")
	f.Fuzz(func(t *testing.T, groups, limit, stat string) {
		got, err := available(host(map[string]string{
			"proc/self/cgroup": groups, "sys/fs/cgroup/memory.max": limit, "sys/fs/cgroup/memory.stat": stat,
		}))
		if err != nil || got < 0 || got > 1024000 {
			t.Fatalf("got %d, %v", got, err)
		}
	})
}
