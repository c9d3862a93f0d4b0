package ledger

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"maps"
	"strings"

	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/termtext"
	"github.com/kosa8-vmm/kosa8/internal/workspace"
	"github.com/kosa8-vmm/kosa8/internal/workspace/patch"
)

// Handover fetches a guest's files, and lends them to use with what the folder last had of each. If use says that
// the folder now has them, that is recorded.
func (l *Ledger) Handover(r types.HandoverRequest, wanted workspace.Wanted,
	fetch func(workspace.Scope, workspace.Wanted) (*workspace.ChangeSet, error),
	use func(*workspace.ChangeSet) (applied bool, _ error)) error {
	scope, known := map[string]workspace.Scope{
		types.ScopeChanged: workspace.Changed, types.ScopeWanted: workspace.NoOthers,
		types.ScopeEverything: workspace.Everything,
	}[cmp.Or(r.Scope, types.ScopeChanged)]
	if !known {
		return fault.New(fault.Invalid, "the scope is %.50q; use changed, wanted or everything", r.Scope)
	}
	paths, err := workspace.ParsePathspec(r.Paths)
	if err := cmp.Or(err, checkDigest(r.Expect)); err != nil {
		return err
	}
	if scope == workspace.Everything {
		l.Applies = nil // it is for a commit, and not for the folder's files
	}
	all := l.wanted()
	maps.Copy(all, wanted)
	set, err := fetch(scope, all)
	if err != nil {
		return err
	}
	defer set.Close()
	if err = pick(set, paths, r.Expect); err == nil {
		err = l.recallAll(set)
	}
	if err == nil && r.Expect != "" {
		err = l.checkUndoing(set)
	}
	if err != nil {
		return err
	}
	if applied, err := use(set); err != nil || !applied || scope == workspace.Everything {
		return err
	}
	if err := l.record(set); err != nil {
		return fmt.Errorf("the files were written, but that could not be remembered, so apply again: %w", err)
	}
	return nil
}

func checkDigest(digest string) error {
	if digest != "" && (len(digest) != 2*sha256.Size || strings.Trim(digest, "0123456789abcdef") != "") {
		return fault.New(
			fault.Invalid,
			"%.100q is not a digest: give all 64 digits that kosa8 diff --digest prints",
			digest,
		)
	}
	return nil
}

// pick limits a set to some paths. What was reviewed may be either the whole or that part.
func pick(set *workspace.ChangeSet, paths workspace.Pathspec, expected string) error {
	matches := expected == ""
	check := func() (err error) {
		if !matches {
			var digest string
			digest, err = patch.Digest(set.Changes)
			matches = digest == expected
		}
		return err
	}
	if err := check(); err != nil {
		return err
	}
	set.Keep(func(c workspace.Change) bool { return paths.Picks(c.Path) })
	if err := check(); err != nil || matches {
		return err
	}
	const maxNamed = 20
	names := []string{}
	for _, c := range set.Changes {
		if c.Kind != "" && len(names) < maxNamed {
			names = append(names, c.Path)
		}
	}
	return fault.New(fault.Conflict, "nothing was written, as the sandbox's changes are not those that were reviewed; "+
		"they are now to [%s]. Review them again with kosa8 diff --patch --digest, with the same paths and --all",
		workspace.Names(names))
}

// checkUndoing covers what a digest does not: a file that is no longer a change may only go back to what the host had.
func (l *Ledger) checkUndoing(set *workspace.ChangeSet) error {
	for _, c := range set.Changes {
		if c.Kind != "" || !c.HostKnown || c.Host == c.New {
			continue
		}
		if had, err := l.had(c); err != nil {
			return err
		} else if !had {
			return fault.New(fault.Conflict, "nothing was written, as %s would get contents that were not reviewed; "+
				"leave it out with -- ':!PATH', or apply without --expect", termtext.Name(c.Path))
		}
	}
	return nil
}
