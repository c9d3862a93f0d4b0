package patch

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"io"

	"github.com/aymanbagabas/go-udiff/lcs"

	"github.com/kosa8-vmm/kosa8/internal/workspace"
)

// Count returns how many lines a change's patch adds and removes. A binary file has none.
func Count(c workspace.Change) (added, removed int, binary bool, _ error) {
	before, wasText, oldErr := c.Old.Text()
	after, isText, newErr := c.New.Text()
	if !wasText || !isText {
		return 0, 0, true, cmp.Or(oldErr, newErr)
	}
	for _, edit := range lcs.DiffLines(linesOf(string(before)), linesOf(string(after))) {
		added, removed = added+edit.ReplEnd-edit.ReplStart, removed+edit.End-edit.Start
	}
	return added, removed, false, nil
}

// Hash returns the SHA-256 of a file's contents.
func Hash(f *workspace.File) (string, error) {
	hash := sha256.New()
	_, err := io.Copy(hash, f.Open())
	return hex.EncodeToString(hash.Sum(nil)), err
}

// Digest stands for the paths that changed, with the modes and contents of both their sides.
func Digest(changes []workspace.Change) (string, error) {
	digest := sha256.New()
	for _, c := range changes {
		if c.Kind == "" {
			continue
		}
		fmt.Fprintf(digest, "%s\x00", c.Path)
		for _, f := range []*workspace.File{c.Old, c.New} {
			if f != nil {
				hash, err := Hash(f)
				if err != nil {
					return "", err
				}
				fmt.Fprintf(digest, "%o %s", uint32(f.Mode), hash)
			}
			fmt.Fprintln(digest)
		}
	}
	return hex.EncodeToString(digest.Sum(nil)), nil
}
