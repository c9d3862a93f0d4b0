package workspace

import (
	"os"
	"path"
	"slices"
	"strings"
	"sync"
)

// Ignored tells which of paths git ignores or keeps in a .git. The paths are
// relative to dir and need not exist. Only the folders on their way are read.
func Ignored(dir string, paths []string) []bool {
	folders := map[string]*ignoreRules{} // nil for an ignored folder
	var rulesIn func(folder string) *ignoreRules
	rulesIn = func(folder string) *ignoreRules {
		if rules, known := folders[folder]; known {
			return rules
		}
		outer := &ignoreRules{}
		if folder != "" {
			above, _ := split(folder)
			if outer = rulesIn(above); outer == nil || outer.ignores(folder, true) {
				folders[folder] = nil
				return nil
			}
		}
		folders[folder] = new(outer.enter(dir, folder, true))
		return folders[folder]
	}
	ignored := make([]bool, len(paths))
	for i, given := range paths {
		clean := path.Clean("/" + given)[1:]
		above, _ := split(clean)
		if gitPrefix(clean) != "" || rulesIn(above) == nil {
			ignored[i] = true
		} else if clean != "" {
			info, err := os.Lstat(dir + "/" + clean)
			ignored[i] = rulesIn(above).ignores(clean, strings.HasSuffix(given, "/") || err == nil && info.IsDir())
		}
	}
	return ignored
}

// Unignored lists the files and links that the ignore files let through, in a folder that is in no repository. It does
// not enter a folder that has a .git, but lists it with a final slash.
func Unignored(dir string, skip func(path string, isFolder bool) bool) (paths []string, _ error) {
	var walk func(folder string, rules ignoreRules) error
	walk = func(folder string, rules ignoreRules) error {
		children, err := os.ReadDir(dir + "/" + folder)
		if isMissing(err) {
			return nil
		}
		rules = rules.enter(dir, folder, true)
		for _, child := range children {
			switch path := join(folder, child.Name()); {
			case err != nil, isOwnName(child.Name()), skip(path, child.IsDir()), rules.ignores(path, child.IsDir()):
			case !child.IsDir():
				paths = append(paths, path)
			case gitFolder(dir+"/"+path) != "":
				paths = append(paths, path+"/")
			default:
				err = walk(path, rules)
			}
		}
		return err
	}
	err := walk("", ignoreRules{})
	return paths, userError(err)
}

// Exclusions are patterns in git's syntax that apply from the top of a folder, to tracked files too.
type Exclusions struct{ rules ignoreRules }

// Exclude parses one pattern from each line.
func Exclude(lines []string) Exclusions {
	return Exclusions{ignoreRules{patterns: parsePatterns([]byte(strings.Join(lines, "\n")), "")}}
}

// Covers reports whether a path, or a folder above it, is excluded.
func (e Exclusions) Covers(path string, isFolder bool) bool {
	for ; path != "" && e.rules.patterns != nil; isFolder = true {
		if e.rules.matches(path, isFolder) {
			return true
		}
		path, _ = split(path)
	}
	return false
}

// ignoreRules are the rules in force in one folder. The zero value ignores nothing.
type ignoreRules struct {
	patterns []pattern // the last that matches decides
	excluded bool      // the folder is ignored, but holds tracked files
	tracked  func() []string
}

// enter returns the rules for folder, given those of its parent.
func (r ignoreRules) enter(top, folder string, present bool) ignoreRules {
	r.excluded = folder != "" && r.matches(folder, true)
	if !present {
		return r
	}
	dir := top + "/" + folder
	if git := gitFolder(dir); git != "" {
		shared := pathFrom(git, string(readSmallFile(git+"/commondir"))) // the main one, for a linked work tree
		// A repository within another follows only its own rules.
		r = ignoreRules{
			patterns: parsePatterns(readSmallFile(shared+"/info/exclude"), folder),
			tracked:  sync.OnceValue(func() []string { return trackedPaths(git, folder) }),
		}
	}
	r.patterns = append(slices.Clip(r.patterns), parsePatterns(readSmallFile(dir+"/.gitignore"), folder)...)
	return r
}

func (r ignoreRules) ignores(path string, isFolder bool) bool {
	return r.matches(path, isFolder) && !r.tracks(path, isFolder)
}

func (r ignoreRules) matches(path string, isFolder bool) bool {
	if r.excluded || len(r.patterns) == 0 {
		return r.excluded
	}
	names := strings.Split(path, "/")
	for _, p := range slices.Backward(r.patterns) {
		if p.matches(names, isFolder) {
			return !p.negated
		}
	}
	return false
}

// tracks reports whether git has path, or something under it, in its index. Git ignores no such file.
func (r ignoreRules) tracks(path string, isFolder bool) bool {
	if r.tracked == nil {
		return false
	}
	tracked := r.tracked()
	if _, found := slices.BinarySearch(tracked, path); found || !isFolder {
		return found
	}
	i, _ := slices.BinarySearch(tracked, path+"/")
	return i < len(tracked) && strings.HasPrefix(tracked[i], path+"/")
}
