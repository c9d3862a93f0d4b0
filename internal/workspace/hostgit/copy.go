package hostgit

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/kosa8-vmm/kosa8/internal/workspace"
)

// What kosa8 keeps in a sandbox's .git. It goes back with a rewind, as the rest does.
const (
	noteFile  = "kosa8/host.json"
	sentIndex = "kosa8/index" // the host's, as last sent
	hostRef   = "refs/kosa8/host"

	noteVersion = 1
)

// A note says what a sandbox's .git last had from the host. Its commits are the host's.
type note struct {
	Version int               `json:"version"`
	Digest  string            `json:"digest"`
	Ref     string            `json:"ref"`   // the branch that the sandbox last followed
	Base    string            `json:"base"`  // the commit that it last followed
	Seen    string            `json:"seen"`  // the commit at hostRef
	Rules   map[string]string `json:"rules"` // the hash of each file
	Left    map[string]string `json:"left"`  // where each branch was when the host went to another
}

func (r *Repo) newNote() note {
	n := note{noteVersion, r.Digest, r.ref, r.Head, r.Head, map[string]string{}, map[string]string{}}
	for name, data := range r.rules {
		n.Rules[name] = hashOf(data)
	}
	return n
}

func (n note) encode() []byte {
	data, _ := json.Marshal(n) // it has only text and a number
	return data
}

// A Part is a file or folder of a sandbox's .git, and where on the host it can be read.
type Part struct {
	Name, Path string
	Size       int64
	IsFolder   bool
}

// Excluded reports whether a path of a Repo stays out of the sandbox.
type Excluded func(path string, isFolder bool) bool

// sandboxEntries marks the excluded files, so that the sandbox's git does not miss them.
func (r *Repo) sandboxEntries(excluded Excluded) []workspace.IndexEntry {
	entries := slices.Clone(r.Entries)
	for i, e := range entries {
		entries[i].SkipWorktree = e.SkipWorktree || excluded(e.Path, e.Mode == GitlinkMode)
	}
	return entries
}

// Only these are copied as they are. Logs, other work trees and unknown files may hold credentials.
var (
	sharedParts = []string{"hooks", "lfs/objects", "rr-cache", "description", "shallow", "logs/refs/stash"}
	ownParts    = []string{
		"ORIG_HEAD", "MERGE_HEAD", "MERGE_MODE", "MERGE_MSG", "CHERRY_PICK_HEAD", "REVERT_HEAD", "REBASE_HEAD",
		"rebase-merge", "rebase-apply", "sequencer",
	}
)

// Copy lists a .git that works by itself at the top of the folder, wherever the repository keeps its data.
// Some of its parts are made in temp.
func (r *Repo) Copy(ctx context.Context, temp string, excluded Excluded) ([]Part, error) {
	s, err := r.newScratch(temp)
	if err != nil {
		return nil, err
	}
	entries := r.sandboxEntries(excluded)
	index, err := s.writeIndex(ctx, entries)
	if err != nil {
		return nil, err
	}
	head, err := s.inSandbox(ctx, r.Head)
	if err != nil {
		return nil, err
	}
	files := map[string][]byte{
		"config": r.configFile(true), "index": index, sentIndex: index, noteFile: r.newNote().encode(),
	}
	maps.Copy(files, r.rules)
	var parts []Part
	if r.prefix == "" {
		parts, err = r.history(ctx, files)
	} else {
		err = s.pack(ctx, head, "", entries)
	}
	maps.Copy(files, headFiles(r.ref, head))
	if head != "" {
		files[hostRef] = []byte(head + "\n")
	}
	if err := cmp.Or(err, writeFiles(s.out, files), os.MkdirAll(s.out+"/refs/heads", 0o755)); err != nil {
		return nil, err
	}
	made, err := partsOf(s.out, ".")
	return append(made, parts...), err
}

// headFiles puts HEAD on a branch and the branch on a commit. Either may be empty.
func headFiles(ref, commit string) map[string][]byte {
	files := map[string][]byte{"HEAD": []byte("ref: " + ref + "\n")}
	if commit != "" {
		files[cmp.Or(ref, "HEAD")] = []byte(commit + "\n")
	}
	return files
}

// history lists the objects and all else that is copied as it is, and adds the refs to files.
func (r *Repo) history(ctx context.Context, files map[string][]byte) (parts []Part, _ error) {
	refs, err := r.git.output(ctx, "", "for-each-ref", "--format=%(objectname) %(refname) %(symref)")
	if err != nil {
		return nil, err
	}
	for line := range strings.Lines(refs) {
		if words := strings.Split(strings.TrimSuffix(line, "\n"), " "); words[2] != "" {
			files[words[1]] = []byte("ref: " + words[2] + "\n")
		} else {
			files["packed-refs"] = append(files["packed-refs"], words[0]+" "+words[1]+"\n"...)
		}
	}
	stores, err := r.objectStores(ctx)
	for _, store := range stores {
		objects, failure := partsOf(store, "objects")
		// These describe one store, and the sandbox's is all of them together.
		parts, err = append(parts, slices.DeleteFunc(objects, func(p Part) bool {
			return strings.HasPrefix(p.Name, "objects/info/") ||
				strings.HasPrefix(p.Name, "objects/pack/multi-pack-index")
		})...), cmp.Or(err, failure)
	}
	for _, name := range slices.Concat(sharedParts, ownParts) {
		dir := r.commonDir
		if slices.Contains(ownParts, name) {
			dir = r.gitDir
		}
		found, failure := partsOf(filepath.Join(dir, name), name)
		parts, err = append(parts, found...), cmp.Or(err, failure)
	}
	return parts, err
}

// objectStores lists the repository's own, and those that it borrows from.
func (r *Repo) objectStores(ctx context.Context) ([]string, error) {
	stores := []string{r.commonDir + "/objects"}
	if readText(stores[0]+"/info/alternates") == "" {
		return stores, nil
	}
	out, err := r.git.output(ctx, "", "count-objects", "-v")
	for line := range strings.Lines(out) {
		if path, ok := strings.CutPrefix(strings.TrimSuffix(line, "\n"), "alternate: "); ok {
			plain, _ := strconv.Unquote(path)
			stores = append(stores, cmp.Or(plain, path))
		}
	}
	return stores, err
}

// partsOf lists a file or folder, which may be a link or missing, under a name.
func partsOf(path, name string) (parts []Part, _ error) {
	root, err := filepath.EvalSymlinks(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	err = cmp.Or(err, filepath.Walk(root, func(path string, info fs.FileInfo, err error) error {
		if err == nil {
			parts = append(parts, Part{filepath.Join(name, path[len(root):]), path, info.Size(), info.IsDir()})
		} else if errors.Is(err, fs.ErrNotExist) { // git is at work there
			return nil
		}
		return err
	}))
	return parts, err
}
