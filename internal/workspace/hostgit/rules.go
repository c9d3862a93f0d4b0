package hostgit

import (
	"cmp"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/kosa8-vmm/kosa8/internal/workspace"
)

// outerAttributes has the attributes that yield to the folder's own, as info/attributes does not.
const outerAttributes = "kosa8/attributes"

// readRules gathers the ignore and attribute rules that reach the folder from outside it, as files of a .git at the
// folder's top.
func (r *Repo) readRules() map[string][]byte {
	ignores := below(readText(r.userFile("core.excludesfile", "ignore")), r.prefix, workspace.PatternsBelow) +
		below(readText(r.commonDir+"/info/exclude"), r.prefix, workspace.PatternsBelow)
	attributes := below(readText(r.userFile("core.attributesfile", "attributes")), r.prefix, attributesBelow)
	for dir, rest := r.top, r.prefix; rest != ""; {
		ignores += below(readUnlinked(dir+"/.gitignore"), rest, workspace.PatternsBelow)
		attributes += below(readUnlinked(dir+"/.gitattributes"), rest, attributesBelow)
		var name string
		name, rest, _ = strings.Cut(rest, "/")
		dir += "/" + name
	}
	rules := map[string][]byte{
		"info/exclude": []byte(ignores), outerAttributes: []byte(attributes),
		"info/attributes": []byte(below(readText(r.commonDir+"/info/attributes"), r.prefix, attributesBelow)),
	}
	if sparse := readText(r.gitDir + "/info/sparse-checkout"); sparse != "" && r.prefix == "" {
		rules["info/sparse-checkout"] = []byte(sparse)
	}
	return rules
}

// userFile returns the file that a setting names, or its default.
func (r *Repo) userFile(key, name string) string {
	home := os.Getenv("HOME")
	path := cmp.Or(r.setting(key), filepath.Join(cmp.Or(os.Getenv("XDG_CONFIG_HOME"), home+"/.config"), "git", name))
	if rest, atHome := strings.CutPrefix(path, "~/"); atHome {
		return filepath.Join(home, rest)
	}
	return absolute(r.top, path)
}

// readText passes over a file that it cannot read, as git does.
func readText(path string) string {
	data, _ := os.ReadFile(path)
	return strings.TrimPrefix(string(data), "\ufeff")
}

// readUnlinked is for a file of the work tree, where git follows no link.
func readUnlinked(path string) string {
	if info, err := os.Lstat(path); err != nil || !info.Mode().IsRegular() {
		return ""
	}
	return readText(path)
}

func below(text, subfolder string, rewrite func(line, subfolder string) []string) string {
	var lines []string
	for line := range strings.Lines(text) {
		lines = append(lines, rewrite(strings.TrimRight(line, "\r\n"), subfolder)...)
	}
	return ended(lines, "\n")
}

func attributesBelow(line, subfolder string) (lines []string) {
	line = strings.TrimSpace(line)
	pattern, err := strconv.QuotedPrefix(line)
	if err != nil || line[0] != '"' {
		pattern = line[:strings.IndexAny(line+" ", " \t")]
	}
	attributes, spell := line[len(pattern):], func(pattern string) string { return pattern }
	if plain, err := strconv.Unquote(pattern); err == nil && line[0] == '"' {
		pattern, spell = plain, strconv.Quote
	}
	for _, rewritten := range workspace.PatternsBelow(pattern, subfolder) {
		lines = append(lines, spell(rewritten)+attributes)
	}
	return lines
}
