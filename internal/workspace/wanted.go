package workspace

import (
	"io"
	"math"
	"strings"
)

// Wanted asks WriteChanges for files whether or not they have changed. Each path has an edition: the file is not
// wanted if a later sync has set it, or if git ignores it. A path may be absolute.
type Wanted map[string]uint64

// Always is the edition of a file that is wanted in any case. It needs the scope NoOthers.
const Always = math.MaxUint64

// WriteWanted writes the list for ChangeOptions: for each file tagEntry, the edition and the path, and then tagEnd.
func WriteWanted(w io.Writer, wanted Wanted) error {
	out := newEncoder(w, wantedFormat)
	for path, edition := range wanted {
		out.numbers(tagEntry, edition)
		out.text(path)
	}
	out.numbers(tagEnd)
	return out.Flush()
}

// ReadWanted is the reverse of WriteWanted.
func ReadWanted(r io.Reader) (Wanted, error) {
	wanted, d, b := Wanted{}, newDecoder(r, wantedFormat), newBudget(Limits{})
	for d.number() == tagEntry {
		edition, path := d.number(), d.text()
		wanted[path] = edition
		d.fail(b.charge(path))
	}
	return wanted, userError(d.err)
}

func (o *original) markWanted(r io.Reader, dir string) error {
	wanted, err := ReadWanted(r)
	for path, edition := range wanted {
		if path = strings.TrimPrefix(path, strings.TrimSuffix(dir, "/")+"/"); !IsWork(path) {
			continue
		}
		node := o
		for name := range strings.SplitSeq(path, "/") {
			node.leadsToWanted = true
			node = node.child(name)
		}
		node.wanted, node.forced = node.edition <= edition, edition == Always
	}
	return err
}
