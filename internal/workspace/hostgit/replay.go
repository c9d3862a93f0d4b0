package hostgit

import (
	"context"
	"maps"
	"slices"
	"strings"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// maxReplayed bounds the time that a sandbox can cost, as each commit takes several runs of git.
const maxReplayed = 1000

// replay makes commits of the whole repository from a sandbox's commits of a subfolder, and returns the newest.
// It gives the same ones each time.
func (s *scratch) replay(ctx context.Context, newest string, bases map[string]string) (string, error) {
	out, err := s.output(ctx, walk(newest, slices.Collect(maps.Keys(bases))),
		"rev-list", "--reverse", "--topo-order", "--stdin")
	commits, made := strings.Fields(out), maps.Clone(bases)
	if len(commits) > maxReplayed {
		return "", fault.New(fault.Exhausted,
			"the sandbox has over %d commits, which is too many for a subfolder: squash them there", maxReplayed)
	}
	for _, commit := range commits {
		if err == nil {
			made[commit], err = s.replayOne(ctx, commit, made)
		}
	}
	return made[newest], err
}

func (s *scratch) replayOne(ctx context.Context, commit string, made map[string]string) (string, error) {
	text, err := s.output(ctx, "", "cat-file", "commit", commit)
	if err != nil {
		return "", err
	}
	headers, message, _ := strings.Cut(text, "\n\n")
	var tree, outer, kept string
	for header := range strings.SplitSeq(headers, "\n") {
		// A signature would no longer hold.
		switch name, value, _ := strings.Cut(header, " "); {
		case name == "tree" && tree == "":
			tree = value
		case name == "parent":
			if kept += "parent " + made[value] + "\n"; outer == "" {
				outer = made[value]
			}
		case name == "author" || name == "committer" || name == "encoding":
			kept += header + "\n"
		}
	}
	if outer == "" && s.Head != "" {
		return "", fault.New(fault.Conflict, "the sandbox's commits do not start from one of this repository's; "+
			"rebase them onto kosa8/host there")
	}
	if tree, err = s.graft(ctx, outer, strings.Split(s.prefix, "/"), tree); err != nil {
		return "", err
	}
	return s.writeCommit(ctx, "tree "+tree+"\n"+kept+"\n"+message)
}

// graft returns the tree outer, which may be empty, with inner at a path.
func (s *scratch) graft(ctx context.Context, outer string, path []string, inner string) (_ string, err error) {
	if len(path) == 0 {
		return inner, nil
	}
	var listed, replaced string
	if outer != "" {
		if listed, err = s.output(ctx, "", "ls-tree", "-z", outer); err != nil {
			return "", err
		}
	}
	const treeStart = "040000 tree "
	entries := slices.DeleteFunc(records(listed), func(entry string) bool {
		about, name, _ := strings.Cut(entry, "\t")
		if tree, isTree := strings.CutPrefix(about, treeStart); isTree && name == path[0] {
			replaced = tree
		}
		return name == path[0]
	})
	if inner, err = s.graft(ctx, replaced, path[1:], inner); err != nil {
		return "", err
	}
	if empty, err := s.emptyTree(ctx); err != nil {
		return "", err
	} else if inner != empty {
		entries = append(entries, treeStart+inner+"\t"+path[0])
	}
	return s.line(ctx, ended(entries, "\x00"), "mktree", "-z", "--missing")
}
