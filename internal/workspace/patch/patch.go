// Package patch prints a change set as a patch that git apply takes. It is apart
// from workspace to keep hashing and compression out of the guest agent. It
// holds no locks.
package patch

import (
	"bytes"
	"crypto/sha1"
	"fmt"
	"io"
	"strings"

	"github.com/kosa8-vmm/kosa8/internal/base/termtext"
	"github.com/kosa8-vmm/kosa8/internal/workspace"
)

// maxTextSize bounds memory. A larger file is streamed as binary.
const maxTextSize = 8 << 20

// Write prints every change that git can express, which leaves out permissions
// other than the owner's right to run a file.
func Write(w io.Writer, s *workspace.ChangeSet) error {
	if err := s.CheckContents(); err != nil {
		return err
	}
	p := printer{newOutput(w), s}
	for _, c := range s.Changes {
		versions := [][2]*workspace.File{{c.Old, c.New}}
		if c.Kind == workspace.Modified && c.Old.Mode.Type() != c.New.Mode.Type() {
			versions = [][2]*workspace.File{{c.Old, nil}, {nil, c.New}}
		}
		for _, v := range versions {
			if err := p.file(c.Path, v[0], v[1]); err != nil {
				return fmt.Errorf("print the patch for %s: %w", termtext.Name(c.Path), err)
			}
		}
	}
	return p.out.Flush()
}

type printer struct {
	out output
	set *workspace.ChangeSet
}

// version is one side of a file's change.
type version struct {
	id     string // of git's blob
	text   string
	binary bool
}

func (p printer) load(f *workspace.File) (version, error) {
	if f == nil {
		return version{id: strings.Repeat("0", 2*sha1.Size)}, nil
	}
	hash := sha1.New()
	fmt.Fprintf(hash, "blob %d\x00", f.Size)
	var text bytes.Buffer
	contents := io.Reader(p.set.Open(f))
	if f.Size <= maxTextSize {
		contents = io.TeeReader(contents, &text)
	}
	_, err := io.Copy(hash, contents)
	return version{fmt.Sprintf("%x", hash.Sum(nil)), text.String(), f.Size > maxTextSize || bytes.IndexByte(text.Bytes(), 0) >= 0}, err
}

func (p printer) file(path string, oldFile, newFile *workspace.File) error {
	before, err := p.load(oldFile)
	if err != nil {
		return err
	}
	after, err := p.load(newFile)
	if err != nil {
		return err
	}
	oldName, newName := quote("a/"+path), quote("b/"+path)
	header, sameMode := fmt.Sprintf("diff --git %s %s\n", oldName, newName), ""
	switch {
	case oldFile == nil:
		p.out.printf("%snew file mode %o\n", header, newFile.GitMode())
		oldName = "/dev/null"
	case newFile == nil:
		p.out.printf("%sdeleted file mode %o\n", header, oldFile.GitMode())
		newName = "/dev/null"
	case oldFile.GitMode() != newFile.GitMode():
		p.out.printf("%sold mode %o\nnew mode %o\n", header, oldFile.GitMode(), newFile.GitMode())
	case before.id != after.id:
		p.out.printf("%s", header)
		sameMode = fmt.Sprintf(" %o", newFile.GitMode())
	}
	if before.id == after.id {
		return nil
	}
	p.out.printf("index %s..%s%s\n", before.id, after.id, sameMode)
	if before.binary || after.binary {
		p.out.printf("GIT binary patch\n")
		if err := p.out.literal(p.set.Open(newFile)); err != nil {
			return err
		}
		return p.out.literal(p.set.Open(oldFile)) // for git apply --reverse
	}
	if before.text != after.text {
		p.out.printf("--- %s\n+++ %s\n", endName(oldName), endName(newName))
		p.out.hunks(before.text, after.text)
	}
	return nil
}

// endName marks where a name with spaces ends, lest the rest be taken for a date.
func endName(name string) string {
	if strings.Contains(name, " ") {
		return name + "\t"
	}
	return name
}

// quote spells a name as git does by default, in ASCII.
func quote(name string) string {
	var quoted strings.Builder
	for _, c := range []byte(name) {
		switch {
		case c == '"' || c == '\\':
			quoted.Write([]byte{'\\', c})
		case c < ' ' || c > '~':
			fmt.Fprintf(&quoted, `\%03o`, c)
		default:
			quoted.WriteByte(c)
		}
	}
	// Unquoted, a folder name that ends in a space defeats git's search for the second name.
	if quoted.Len() == len(name) && !strings.Contains(name, " /") {
		return name
	}
	return `"` + quoted.String() + `"`
}
