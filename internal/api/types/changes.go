package types

import "io"

// Change is a file that differs.
type Change struct {
	Path    string `json:"path"`
	Change  string `json:"change"`            // added, modified or deleted
	Ignored bool   `json:"ignored,omitempty"` // by git; set only in an Outcome
}

// DiffOptions configure Diff, Patch and ExportChanges.
type DiffOptions struct {
	All bool `json:"all,omitempty"` // include what .gitignore ignores
}

// CompareOptions configure Compare. The zero value is valid.
type CompareOptions struct {
	All   bool      `json:"all,omitempty"`   // include what .gitignore ignores
	Paths []string  `json:"paths,omitempty"` // only these, as after git's --, from the top of the copied folder
	From  string    `json:"from,omitempty"`  // another sandbox, whose files are the old side
	Patch io.Writer `json:"-"`               // given the changes as a patch that git apply takes
}

// Comparison is what Compare found.
type Comparison struct {
	Files        []FileChange `json:"files"`
	LinesAdded   int          `json:"lines_added"`
	LinesRemoved int          `json:"lines_removed"`
	Digest       string       `json:"digest"` // of exactly these changes, for ApplyRequest.Expect
}

// Changes lists the files as Diff does.
func (c Comparison) Changes() []Change {
	changes := make([]Change, len(c.Files))
	for i, f := range c.Files {
		changes[i] = Change{Path: f.Path, Change: f.Change}
	}
	return changes
}

// FileChange is a file that differs, and by how much.
type FileChange struct {
	Path         string `json:"path"`
	Change       string `json:"change"` // added, modified or deleted
	LinesAdded   int    `json:"lines_added"`
	LinesRemoved int    `json:"lines_removed"`
	Binary       bool   `json:"binary"` // or over 8 MiB; its lines are not counted
}

// ApplyOptions configure Apply.
type ApplyOptions struct {
	All    bool `json:"all,omitempty"`
	DryRun bool `json:"dry_run,omitempty"` // check and list, but write nothing
}

// ApplyRequest configures ApplyWith. The zero value is valid.
type ApplyRequest struct {
	All    bool     // include what .gitignore ignores
	DryRun bool     // check and list, but write nothing
	Paths  []string // only these, as after git's --, from the top of the copied folder
	Expect string   // a Comparison's Digest: fail with conflict unless the changes are still those

	// Merge joins both sides' changes to a text file, and is a conflict only where lines clash. It needs git.
	Merge bool
	// Markers is Merge, and writes clashing lines too, between git's conflict markers.
	Markers bool

	// Branch is a new branch of the folder's repository. It gets the sandbox's commits, and any uncommitted rest as
	// one more. The work tree, the index and HEAD stay as they are.
	Branch  string
	Message string // of that last commit
}

// ApplyResult is what ApplyWith did, or with DryRun would do.
type ApplyResult struct {
	Changes  []Change `json:"changes"`
	Merged   []string `json:"merged"`            // those of Changes that join both sides
	Clashed  []string `json:"clashed"`           // those of Merged that hold conflict markers
	Branch   string   `json:"branch,omitempty"`  // as asked for
	Commit   string   `json:"commit,omitempty"`  // the branch's newest
	Commits  int      `json:"commits,omitempty"` // how many are new to the repository
	Warnings []string `json:"warnings"`
}

// SyncOptions configure Sync. The zero value is valid.
type SyncOptions struct {
	Exclude []string // added to the sandbox's Config.Exclude, for this Sync and every later one
}

// SyncResult is what Sync did.
type SyncResult struct {
	Dir      string   `json:"dir"`              // the host folder
	Changes  []Change `json:"changes"`          // to the sandbox's files
	Commit   string   `json:"commit,omitempty"` // the host's commit, if the sandbox's HEAD moved to it
	Warnings []string `json:"warnings"`
}

// Origin says where a sandbox's copied folder came from.
type Origin struct {
	Dir     string   `json:"dir"` // empty if that is not known
	Exclude []string `json:"exclude"`
	Applies int      `json:"applies"` // how often its line of sandboxes has changed the folder that was asked about
}

// HandoverRequest asks for a sandbox's files, each with what a host folder last had of it.
type HandoverRequest struct {
	Folder string   `json:"folder"`          // absolute and without links; it is only a name to the daemon
	Scope  string   `json:"scope,omitempty"` // changed (the default), wanted or everything
	All    bool     `json:"all,omitempty"`
	Paths  []string `json:"paths,omitempty"`
	Expect string   `json:"expect,omitempty"`
}

// The scopes of a HandoverRequest.
const (
	ScopeChanged    = "changed"
	ScopeWanted     = "wanted"
	ScopeEverything = "everything"
)

// UpdateRequest goes with the changes that a sync sends.
type UpdateRequest struct {
	Folder  string   `json:"folder"`            // becomes the sandbox's origin, if it has none
	Exclude []string `json:"exclude,omitempty"` // patterns to add to the sandbox's
}
