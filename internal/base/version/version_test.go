package version

import (
	"runtime/debug"
	"testing"
)

func TestChoose(t *testing.T) {
	installed := &debug.BuildInfo{Main: debug.Module{Path: module, Version: "v1.2.3"}}
	importer := func(m debug.Module) *debug.BuildInfo {
		return &debug.BuildInfo{
			Main: debug.Module{Path: "example.com/agent", Version: "v9.0.0"},
			Deps: []*debug.Module{&m},
		}
	}
	for _, c := range []struct {
		release string
		info    *debug.BuildInfo
		want    string
	}{
		{"2.0.0", installed, "2.0.0"},
		{"v2.0.0", nil, "2.0.0"},
		{"", installed, "1.2.3"},
		{"", importer(debug.Module{Path: module, Version: "v0.4.0"}), "0.4.0"},
		{
			"", importer(debug.Module{Path: module, Version: "v0.0.0", Replace: &debug.Module{Path: "../kosa8"}}),
			"devel",
		},
		{"", &debug.BuildInfo{Main: debug.Module{Path: module, Version: "(devel)"}}, "devel"},
		{"", nil, "devel"},
	} {
		if got := choose(c.release, c.info); got != c.want {
			t.Errorf("choose(%q, %v) = %q, want %q", c.release, c.info, got, c.want)
		}
	}
}
