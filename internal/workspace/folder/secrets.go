package folder

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"path"
	"slices"
	"strings"

	"github.com/kosa8-vmm/kosa8/internal/workspace"
	"github.com/kosa8-vmm/kosa8/internal/workspace/hostgit"
)

var (
	secretNames = []string{
		".env", ".env.*", "*.env", ".envrc", ".netrc", ".npmrc", ".pypirc", ".git-credentials", "credentials.json",
		"id_rsa", "id_dsa", "id_ecdsa", "id_ed25519", "*.key", "*.p12", "*.pfx", "*.jks", "*.keystore",
	}
	sampleNames = []string{"*.example", "*.sample", "*.template"}
	// The keys in other people's packages are for their tests.
	packageFolders = []string{".git", "node_modules", "site-packages", "vendor"}
)

func looksSecret(file hostgit.Part) bool {
	const maxKeySize = 64 << 10
	name := strings.ToLower(path.Base(file.Name))
	isNamed := func(pattern string) bool {
		matches, _ := path.Match(pattern, name) // the patterns are ours
		return matches
	}
	inPackage := func(folder string) bool { return strings.Contains("/"+file.Name, "/"+folder+"/") }
	if file.IsFolder || slices.ContainsFunc(packageFolders, inPackage) || slices.ContainsFunc(sampleNames, isNamed) {
		return false
	}
	if !isNamed("*.pem") {
		return slices.ContainsFunc(secretNames, isNamed)
	}
	// Most of these are only certificates.
	if info, err := os.Lstat(file.Path); err != nil || !info.Mode().IsRegular() || info.Size() > maxKeySize {
		return false
	}
	text, _ := os.ReadFile(file.Path) // the copy will say why not
	return bytes.Contains(text, []byte("PRIVATE KEY"))
}

// warnOfSecrets names the files that look like secrets and that the user keeps out of git.
func (p *packing) warnOfSecrets(ctx context.Context) error {
	const maxNamed = 10
	var names []string
	for _, part := range p.parts {
		if looksSecret(part) {
			names = append(names, part.Name)
		}
	}
	if names == nil {
		return nil
	}
	unignored, err := list(ctx, p.dir, p.excluded)
	names = slices.DeleteFunc(names, func(name string) bool {
		_, found := slices.BinarySearch(unignored.paths, name)
		return found
	})
	if err != nil || len(names) == 0 {
		return err
	}
	named := workspace.Names(names[:min(len(names), maxNamed)])
	if len(names) > maxNamed {
		named += fmt.Sprintf(" and %d more", len(names)-maxNamed)
	}
	p.warn("git ignores these, and they may hold secrets, but they are copied into the sandbox and all its forks and " +
		"snapshots: " + named + "; keep them out with --exclude or " + ignoreFile)
	return nil
}
