package workspace

import (
	"io"
	"os"
)

// Survey is what a guest's baseline has from the host.
type Survey struct {
	Dir      string           // the copied folder, in the guest
	UpToDate bool             // the last sync had the same fingerprint, and Tokens is left empty
	Tokens   map[string]Token // of the files that git does not ignore there
}

// WriteSurvey writes the folder, 1 if it is up to date, for each file tagEntry, the token and the path, and then
// tagEnd.
// A nil store stands for an empty baseline.
func WriteSurvey(w io.Writer, dir string, store *os.Root, fingerprint string) error {
	upToDate := func(a about) bool { return fingerprint != "" && a.fingerprint == fingerprint }
	b, err := readBaseline(store, upToDate)
	if err != nil {
		return userError(err)
	}
	out := newEncoder(w, surveyFormat)
	out.text(dir)
	out.numbers(bit(upToDate(b.about)))
	var list func(folder string, o *original, rules ignoreRules)
	list = func(folder string, o *original, rules ignoreRules) {
		if o.children != nil {
			rules = rules.enter(dir, folder, true)
		}
		for name, child := range o.children {
			path := join(folder, name)
			if child.token != notFromHost && !rules.ignores(path, false) {
				out.numbers(tagEntry, uint64(child.token))
				out.text(path)
			}
			if child.children != nil && !rules.ignores(path, true) {
				list(path, child, rules)
			}
		}
	}
	list("", b.top, ignoreRules{})
	out.numbers(tagEnd)
	return out.Flush()
}

// ReadSurvey reads a guest's survey.
func ReadSurvey(r io.Reader) (Survey, error) {
	d, b := newDecoder(r, surveyFormat), newBudget(Limits{})
	s := Survey{d.text(), d.number() != 0, map[string]Token{}}
	for d.number() == tagEntry {
		token, path := Token(d.number()), d.path()
		s.Tokens[path] = token
		d.fail(b.charge(path))
	}
	return s, userError(d.err)
}
