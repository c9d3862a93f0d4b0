package snapshot

import (
	"regexp"
	"strings"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// Namespace keeps the names of different kinds of snapshot apart. All share their pages.
type Namespace string

// The namespaces, which are part of the stored format. Snapshots is for general use, and package sandbox keeps its
// own in the others.
const (
	Snapshots   Namespace = "snapshot"
	Checkpoints Namespace = "checkpoint"
	Templates   Namespace = "template"
	Sandboxes   Namespace = "sandbox"
	Jobs        Namespace = "job"
)

// Key names a snapshot. A name, like that of a blob or stream, has at most 100 letters, digits,
// dots, dashes and underscores, and starts with a letter or digit.
type Key struct {
	Namespace Namespace
	Name      string
}

const manifestSuffix = ".manifest"

var (
	validName   = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]{0,99}$`)
	upperCase   = regexp.MustCompile(`[A-Z]`)
	escapedCase = regexp.MustCompile(`\+[a-z]`)
)

func checkName(name string) error {
	if !validName.MatchString(name) {
		return fault.New(fault.Invalid, "bad name %.110q: use up to 100 letters, digits, dots, dashes and "+
			"underscores, starting with a letter or digit", name)
	}
	return nil
}

func (k Key) check() error {
	switch k.Namespace {
	case Snapshots, Checkpoints, Templates, Sandboxes, Jobs:
		return checkName(k.Name)
	}
	return fault.New(fault.Invalid, "unknown snapshot namespace %q", k.Namespace)
}

// fileName escapes capitals, because some file systems ignore case.
func (k Key) fileName() string {
	name := upperCase.ReplaceAllStringFunc(k.Name, func(c string) string { return "+" + strings.ToLower(c) })
	return string(k.Namespace) + "." + name + manifestSuffix
}

func parseFileName(file string) (Key, bool) {
	space, name, _ := strings.Cut(strings.TrimSuffix(file, manifestSuffix), ".")
	name = escapedCase.ReplaceAllStringFunc(name, func(c string) string { return strings.ToUpper(c[1:]) })
	key := Key{Namespace(space), name}
	return key, key.check() == nil && key.fileName() == file
}
