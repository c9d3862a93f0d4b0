// Package ledger remembers what each host folder has had from a line of sandboxes. It lives outside the guests, so a
// rewind does not take it back, and relatives share it.
//
// An open Ledger holds its line's lock, under which only the Store's mutex is taken.
package ledger

import (
	"slices"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/workspace"
	"github.com/kosa8-vmm/kosa8/internal/workspace/patch"
)

const (
	// versionsKept is how many of a file's applied versions are remembered, for the relatives that are behind.
	versionsKept = 16
	// clockTick is how far a guest's file times may be behind its clock.
	clockTick = 10 * time.Millisecond
)

// book is what is stored for one folder.
type book struct {
	Version int     `json:"version"`
	Count   int     `json:"count"`   // of all applies, forgotten ones too
	Applies []apply `json:"applies"` // oldest first
}

type apply struct {
	By      past    `json:"by"`
	Entries []entry `json:"entries"`
}

type entry struct {
	Path    []byte  `json:"path"`    // which need not be UTF-8
	Edition uint64  `json:"edition"` // of the path in the sandbox's baseline
	From    version `json:"from"`
	To      version `json:"to"`
	authorship
}

// version is zero for an absent file.
type version struct {
	Hash string `json:"hash,omitempty"`
	Mode uint32 `json:"mode,omitempty"`
	Size int64  `json:"size,omitempty"`
}

// A Ledger is one folder's book, as one sandbox sees it. It must be closed.
type Ledger struct {
	book
	dir      string
	past     past
	versions map[*workspace.File]version
	// Close lets the next caller of the line in.
	Close func()
}

// wanted names the files whose undoing would have to reach the host.
func (l *Ledger) wanted() workspace.Wanted {
	wanted := workspace.Wanted{}
	for _, a := range l.Applies {
		for _, e := range a.Entries {
			if l.past.includes(e.authorship) {
				wanted[string(e.Path)] = max(wanted[string(e.Path)], e.Edition)
			}
		}
	}
	return wanted
}

func (l *Ledger) versionOf(f *workspace.File) (version, error) {
	v, known := l.versions[f]
	if known || f == nil {
		return v, nil
	}
	hash, err := patch.Hash(f)
	l.versions[f] = version{hash, uint32(f.Mode), f.Size}
	return l.versions[f], err
}

func (l *Ledger) authorshipOf(set *workspace.ChangeSet, c workspace.Change) authorship {
	now := time.Now().UnixNano()
	if c.Written == 0 { // from an old agent
		return l.past.attribute(now)
	}
	return l.past.attribute(min(c.Written, now) + int64(min(set.Lag, time.Duration(now))+clockTick))
}

type appliedEntry struct {
	entry
	by past
}

// recallAll gives each change the version that the folder last had of the sandbox's own past, if it has had one since
// the baseline was set. A sibling's work is not in that past, so it stands as the host's own does.
func (l *Ledger) recallAll(set *workspace.ChangeSet) error {
	byPath := map[string][]appliedEntry{}
	for _, a := range l.Applies {
		for _, e := range a.Entries {
			byPath[string(e.Path)] = append(byPath[string(e.Path)], appliedEntry{e, a.By})
		}
	}
	for i := range set.Changes {
		c := &set.Changes[i]
		if c.Host, c.HostKnown = nil, false; byPath[c.Path] != nil {
			if err := l.recall(c, l.authorshipOf(set, *c), byPath[c.Path]); err != nil {
				return err
			}
		}
	}
	return nil
}

func (l *Ledger) recall(c *workspace.Change, own authorship, entries []appliedEntry) error {
	baseline, err := l.versionOf(c.Old)
	if err != nil {
		return err
	}
	present, err := l.versionOf(c.New)
	if err != nil {
		return err
	}
	had, known, undone := baseline, false, false
	for _, e := range entries {
		switch {
		case e.Edition < c.Edition: // a sync has since told the baseline what the host has
		case !l.past.includes(e.authorship):
			// A relative that started from this very version has moved the host on from it.
			if c.Kind != "" && e.by.includes(own) {
				had, known, undone = present, true, e.To == baseline
			}
		// After a rewind to before a sync, what was applied later may rest on the user's own edit.
		case e.Edition == c.Edition || e.From == had:
			had, known, undone = e.To, true, false
		}
	}
	switch {
	case !known:
	case undone:
		c.Kind, c.Old, c.Host, c.HostKnown = "", c.New, c.New, true
	case had == present:
		c.Host, c.HostKnown = c.New, true
	case had == baseline:
		c.Host, c.HostKnown = c.Old, true
	default:
		c.Host, c.HostKnown = l.stored(had)
	}
	return nil
}

// had reports whether the folder has had the version that a change leads to.
func (l *Ledger) had(c workspace.Change) (bool, error) {
	v, err := l.versionOf(c.New)
	return slices.ContainsFunc(l.Applies, func(a apply) bool {
		return slices.ContainsFunc(a.Entries, func(e entry) bool {
			return (e.From == v || e.To == v) && string(e.Path) == c.Path
		})
	}), err
}

// record notes that the folder now has the changes of a set that has been through recallAll.
func (l *Ledger) record(set *workspace.ChangeSet) (err error) {
	applied := apply{By: l.past}
	for _, c := range set.Changes {
		from := c.Old
		if c.HostKnown {
			from = c.Host
		}
		if from == c.New {
			continue
		}
		e := entry{Path: []byte(c.Path), Edition: c.Edition, authorship: l.authorshipOf(set, c)}
		if e.From, err = l.versionOf(from); err != nil {
			return err
		}
		if e.To, err = l.versionOf(c.New); err != nil {
			return err
		}
		if err := l.store(e.To, c.New); err != nil {
			return err
		}
		applied.Entries = append(applied.Entries, e)
	}
	if applied.Entries == nil {
		return nil
	}
	l.Count, l.Applies = l.Count+1, append(l.Applies, applied)
	l.forgetOldVersions()
	return l.write()
}

func (l *Ledger) forgetOldVersions() {
	newer := map[string]int{}
	for i := range slices.Backward(l.Applies) {
		l.Applies[i].Entries = slices.DeleteFunc(l.Applies[i].Entries, func(e entry) bool {
			newer[string(e.Path)]++
			return newer[string(e.Path)] > versionsKept
		})
	}
	l.Applies = slices.DeleteFunc(l.Applies, func(a apply) bool { return len(a.Entries) == 0 })
}
