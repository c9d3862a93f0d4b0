package textfile

import (
	"errors"
	"io"
	"strings"
	"unicode"
	"unicode/utf8"
)

// ParseEnv returns a file's variables as NAME=VALUE, each once, with its last
// value. A bare name takes its value from lookup, which may be nil, and is left
// out if it has none. Nothing is expanded. Errors name the line but never quote
// it, as it may hold a secret.
func ParseEnv(name string, r io.Reader, lookup func(string) (string, bool)) ([]string, error) {
	lines, err := ReadLines(name, r)
	if err != nil {
		return nil, err
	}
	var variables []string
	positions := map[string]int{}
	for i := 0; i < len(lines); i++ {
		line := strings.TrimLeftFunc(lines[i], unicode.IsSpace)
		if line == "" || line[0] == '#' {
			continue
		}
		key, value, assigned := strings.Cut(line, "=")
		if uncommented := cutComment(key); uncommented != key {
			key, assigned = uncommented, false
		}
		words := strings.Fields(key)
		if len(words) == 2 && words[0] == "export" {
			words = words[1:]
		}
		if len(words) != 1 || strings.ContainsFunc(words[0], isForeignToNames) {
			return nil, lineError(name, i, "expected NAME=VALUE, with only letters, digits and _ . - : / in the name")
		}
		key = words[0]
		if assigned {
			var extraLines int
			if value, extraLines, err = parseValue(value, lines[i+1:]); err != nil {
				return nil, lineError(name, i, "the value of %s %v", key, err)
			}
			i += extraLines
		} else if lookup != nil {
			value, assigned = lookup(key)
		}
		if at, seen := positions[key]; assigned && seen {
			variables[at] = key + "=" + value
		} else if assigned {
			positions[key] = len(variables)
			variables = append(variables, key+"="+value)
		}
	}
	return variables, nil
}

func isForeignToNames(r rune) bool {
	return !unicode.In(r, unicode.Letter, unicode.Digit, unicode.Mark) && !strings.ContainsRune("_.-:/", r)
}

// cutComment drops a # that follows white space, and all after it.
func cutComment(s string) string {
	for i := 1; i < len(s); i++ {
		if s[i] == '#' && (s[i-1] == ' ' || s[i-1] == '\t') {
			return s[:i]
		}
	}
	return s
}

// parseValue reads what follows the equals sign. A quoted value may run on into the following lines.
func parseValue(text string, following []string) (value string, extraLines int, err error) {
	trimmed := strings.TrimLeftFunc(text, unicode.IsSpace)
	if strings.IndexAny(trimmed, "“”‘’„") == 0 {
		return "", 0, errors.New(`starts with a typographic quote: use " or ', around it if it is meant`)
	}
	if strings.IndexAny(trimmed, `"'`) != 0 {
		return strings.TrimSpace(cutComment(text)), 0, nil
	}
	var out strings.Builder
	quote, rest := trimmed[0], trimmed[1:]
	for {
		after, closed := unquote(&out, rest, quote)
		if closed {
			if after = strings.TrimSpace(after); after != "" && after[0] != '#' {
				return "", 0, errors.New("has text after its closing quote: check its quotes")
			}
			if !utf8.ValidString(out.String()) { // a line of it looked like a comment
				return "", 0, errors.New("is not UTF-8 text: save the file as UTF-8")
			}
			return out.String(), extraLines, nil
		}
		if extraLines == len(following) {
			return "", 0, errors.New("has no closing quote")
		}
		out.WriteByte('\n')
		rest = following[extraLines]
		extraLines++
	}
}

// unquote copies one line of a quoted value to out, and returns what follows the closing quote.
func unquote(out *strings.Builder, line string, quote byte) (after string, closed bool) {
	const escapes, meanings, shellApostrophe = "nrt\"\\$`", "\n\r\t\"\\$`", `'\''`
	for i := 0; i < len(line); i++ {
		c := line[i]
		switch {
		case quote == '\'' && strings.HasPrefix(line[i:], shellApostrophe):
			i += len(shellApostrophe) - 1
		case c == quote:
			return line[i+1:], true
		case quote == '"' && c == '\\' && i+1 < len(line):
			if known := strings.IndexByte(escapes, line[i+1]); known >= 0 {
				c = meanings[known]
				i++
			}
		}
		out.WriteByte(c)
	}
	return "", false
}
