package workspace

import (
	"path"
	"slices"
	"strings"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// A Pathspec picks paths as the arguments after git's -- do. An empty one picks all.
type Pathspec []pathItem

type pathItem struct {
	given, path      string
	exclude, literal bool
}

// ParsePathspec takes paths relative to the copied folder.
func ParsePathspec(args []string) (spec Pathspec, _ error) {
	for _, given := range args {
		item, text := pathItem{given: given}, given
		if long, isLong := strings.CutPrefix(text, ":("); isLong {
			var words string
			words, text, _ = strings.Cut(long, ")")
			for word := range strings.SplitSeq(words, ",") {
				if !slices.Contains([]string{"exclude", "literal", "top"}, word) {
					return nil, fault.New(fault.Invalid,
						"the path %.200q starts with %.50q, and kosa8 knows only exclude, literal and top", given, word)
				}
				item.exclude, item.literal = item.exclude || word == "exclude", item.literal || word == "literal"
			}
		} else if short, isShort := strings.CutPrefix(text, ":"); isShort {
			text = strings.TrimLeft(short, "/!^")
			item.exclude = strings.ContainsAny(short[:len(short)-len(text)], "!^")
			text = strings.TrimPrefix(text, ":")
		}
		if item.path = path.Clean(text); given == "" || item.path != "." && checkPath(item.path) != nil {
			return nil, fault.New(
				fault.Invalid,
				"the path %.200q is not inside the copied folder; write it from that folder's top, as diff lists it",
				given,
			)
		}
		if strings.HasSuffix(text, "/") && item.path != "." {
			item.path += "/"
		}
		spec = append(spec, item)
	}
	return spec, nil
}

func (i pathItem) matches(path string) bool {
	// Unlike in an ignore file, a wildcard also matches a slash.
	return i.path == "." || i.path == path || strings.HasPrefix(path, strings.TrimSuffix(i.path, "/")+"/") ||
		!i.literal && matchName(i.path, path)
}

// Picks reports whether path is one of those meant.
func (spec Pathspec) Picks(path string) bool {
	picked, onlyExcludes := false, true
	for _, item := range spec {
		matches := item.matches(path)
		if item.exclude && matches {
			return false
		}
		picked, onlyExcludes = picked || matches, onlyExcludes && item.exclude
	}
	return picked || onlyExcludes
}

// Unused lists the paths that pick none of the changes.
func (spec Pathspec) Unused(changes []Change) (given []string) {
	for _, item := range spec {
		if !item.exclude && !slices.ContainsFunc(changes, func(c Change) bool { return item.matches(c.Path) }) {
			given = append(given, item.given)
		}
	}
	return given
}
