package examples

import (
	"encoding/json"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/kosa8-vmm/kosa8/sandbox"
)

func read(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(filepath.Join("..", path))
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

// An excerpt is a code block after a line that ends with a link to its program and a colon.
var excerpt = regexp.MustCompile("\\]\\(\\.\\./(examples/[^)]+)\\):\n\n```\\w+\n((?s).*?)```\n")

func TestTheManualShowsTheProgramsAsTheyAre(t *testing.T) {
	shown := map[string]bool{}
	for _, page := range []string{"docs/sdks.md", "docs/mcp.md", "docs/embedding.md"} {
		for _, match := range excerpt.FindAllStringSubmatch(read(t, page), -1) {
			program, code := match[1], match[2]
			shown[program] = true
			if !strings.Contains(read(t, program), code) {
				t.Errorf("%s shows code that is not in %s:\n%s", page, program, code)
			}
		}
	}
	for _, program := range []string{
		"python/best_of_three.py", "typescript/sdk.ts", "typescript/mcp.ts", "client/main.go", "embedded/main.go",
		"vmm/main.go",
	} {
		if !shown["examples/"+program] {
			t.Errorf("no page shows %s", program)
		}
	}
}

// The SDKs' tests hold their tables to the same pair of files.
func TestTheSDKsTableIsTheCommandLines(t *testing.T) {
	var result sandbox.ExploreResult
	if err := json.Unmarshal([]byte(read(t, "sdk/testdata/explore.json")), &result); err != nil {
		t.Fatal(err)
	}
	if got, want := result.Table(), read(t, "sdk/testdata/explore.txt"); got != want {
		t.Fatalf("got:\n%swant:\n%s", got, want)
	}
}
