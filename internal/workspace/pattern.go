package workspace

import (
	"slices"
	"strings"
)

// pattern is one line of an ignore file; see gitignore(5). It matches bytes, as
// git does. go-git's matcher would bring its file system and configuration
// packages into the guest agent.
type pattern struct {
	globs                          []string // one for each name in a path
	depth                          int      // of the folder that holds the ignore file
	anchored, negated, foldersOnly bool
}

func parsePatterns(text []byte, folder string) (patterns []pattern) {
	depth := strings.Count(join(folder, "name"), "/")
	for line := range strings.SplitSeq(strings.TrimPrefix(string(text), "\ufeff"), "\n") {
		line = trimUnescapedSpaces(strings.TrimSuffix(line, "\r"))
		if line == "" || line[0] == '#' {
			continue
		}
		p := pattern{depth: depth}
		line, p.negated = strings.CutPrefix(line, "!")
		line, p.foldersOnly = strings.CutSuffix(line, "/")
		p.anchored = strings.Contains(line, "/")
		p.globs = splitGlobs(strings.TrimPrefix(line, "/"))
		if last := len(p.globs) - 1; p.anchored && spansFolders(p.globs[last]) {
			p.globs = slices.Insert(p.globs, last, "*") // "a/**" is what is inside a, not a itself
		}
		patterns = append(patterns, p)
	}
	return patterns
}

// PatternsBelow rewrites a line of an ignore file, or the pattern of a line of attributes, for a file that lies in a
// subfolder instead. It returns as many as are needed to match the same paths there.
func PatternsBelow(line, subfolder string) (lines []string) {
	for _, p := range parsePatterns([]byte(line), "") {
		if !p.anchored || subfolder == "" {
			return []string{line}
		}
		rests := [][]string{p.globs}
		for name := range strings.SplitSeq(subfolder, "/") {
			var next [][]string
			for _, rest := range rests {
				for ; len(rest) > 0 && spansFolders(rest[0]); rest = rest[1:] {
					next = append(next, rest)
				}
				if len(rest) > 1 && matchName(rest[0], name) {
					next = append(next, rest[1:])
				}
			}
			slices.SortFunc(next, func(a, b []string) int { return len(a) - len(b) })
			rests = slices.CompactFunc(next, func(a, b []string) bool { return len(a) == len(b) })
		}
		for _, rest := range rests {
			// Take back the * that parsePatterns put before a final **.
			if last := len(rest) - 1; spansFolders(rest[last]) && last > 0 {
				rest = append(slices.Clip(rest[:last-1]), rest[last])
			}
			text := "/" + strings.Join(rest, "/")
			if p.negated {
				text = "!" + text
			}
			if p.foldersOnly {
				text += "/"
			}
			lines = append(lines, text)
		}
	}
	return lines
}

// splitGlobs cuts line at each slash that is not inside brackets.
func splitGlobs(line string) (globs []string) {
	start := 0
	for i := 0; i < len(line); {
		width, _ := matchByte(line[i:], 0)
		width = max(width, 1)
		if line[i] == '/' || strings.HasPrefix(line[i:], `\/`) {
			globs, start = append(globs, line[start:i]), i+width
		}
		i += width
	}
	return append(globs, line[start:])
}

func trimUnescapedSpaces(line string) string {
	trimmed := strings.TrimRight(line, " ")
	if backslashes := len(trimmed) - len(strings.TrimRight(trimmed, `\`)); backslashes%2 == 1 && trimmed != line {
		return trimmed + " "
	}
	return trimmed
}

func spansFolders(glob string) bool { return len(glob) > 1 && strings.Trim(glob, "*") == "" }

func (p pattern) matches(names []string, isFolder bool) bool {
	if p.foldersOnly && !isFolder {
		return false
	}
	if !p.anchored {
		return matchName(p.globs[0], names[len(names)-1])
	}
	names = names[p.depth:]
	return matchWithStars(len(p.globs), len(names),
		func(g int) bool { return spansFolders(p.globs[g]) },
		func(g, n int) (int, bool) { return 1, matchName(p.globs[g], names[n]) })
}

func matchName(glob, name string) bool {
	return matchWithStars(len(glob), len(name),
		func(g int) bool { return glob[g] == '*' },
		func(g, n int) (int, bool) { return matchByte(glob[g:], name[n]) })
}

// matchWithStars only ever goes back to the latest star, so no pattern takes exponential time.
func matchWithStars(globLength, length int, isStar func(g int) bool, step func(g, n int) (width int, ok bool)) bool {
	g, afterStar, retry := 0, -1, 0
	for n := 0; n < length; {
		if g < globLength && isStar(g) {
			g++
			afterStar, retry = g, n
			continue
		}
		if g < globLength {
			if width, ok := step(g, n); ok {
				g, n = g+width, n+1
				continue
			}
		}
		if afterStar < 0 {
			return false
		}
		retry++
		g, n = afterStar, retry
	}
	for g < globLength && isStar(g) {
		g++
	}
	return g == globLength
}

func matchByte(glob string, c byte) (width int, ok bool) {
	switch glob[0] {
	case '?':
		return 1, true
	case '[':
		return matchSet(glob, c)
	case '\\':
		return 2, len(glob) > 1 && glob[1] == c
	}
	return 1, glob[0] == c
}

func matchSet(glob string, c byte) (width int, ok bool) {
	i := 1
	negated := i < len(glob) && (glob[i] == '!' || glob[i] == '^')
	if negated {
		i++
	}
	member := func() byte {
		if glob[i] == '\\' && i+1 < len(glob) {
			i++
		}
		i++
		return glob[i-1]
	}
	for first := i; i < len(glob); {
		if glob[i] == ']' && i > first {
			return i + 1, ok != negated
		}
		if class := leadingClass(glob[i:]); class != "" {
			ranges := classRanges[class[2:len(class)-2]]
			if ranges == "" {
				return 0, false
			}
			for ; ranges != ""; ranges = ranges[2:] {
				ok = ok || ranges[0] <= c && c <= ranges[1]
			}
			i += len(class)
			continue
		}
		low := member()
		ok = ok || c == low
		if i+1 < len(glob) && glob[i] == '-' && glob[i+1] != ']' {
			i++
			high := member()
			ok = ok || low <= c && c <= high
		}
	}
	return 0, false
}

// leadingClass returns the "[:name:]" that starts s, if any.
func leadingClass(s string) string {
	if !strings.HasPrefix(s, "[:") {
		return ""
	}
	if end := strings.IndexByte(s, ']'); end > 2 && s[end-1] == ':' {
		return s[:end+1]
	}
	return ""
}

// classRanges gives a POSIX class as pairs of first and last bytes.
var classRanges = map[string]string{
	"alnum": "09AZaz", "alpha": "AZaz", "blank": "  \t\t", "cntrl": "\x00\x1f\x7f\x7f", "digit": "09", "graph": "!~",
	"lower": "az", "print": " ~", "punct": "!/:@[`{~", "space": "  \t\n\r\r", "upper": "AZ", "xdigit": "09AFaf",
}
