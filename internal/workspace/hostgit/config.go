package hostgit

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"sync"
)

// A setting is one line of git's configuration.
type setting struct {
	scope, section, subsection, name, value string
}

func parseConfig(out string) (settings []setting) {
	for pair := range slices.Chunk(records(out), 2) {
		key, value, hasValue := strings.Cut(pair[len(pair)-1], "\n")
		if !hasValue {
			value = "true"
		}
		section, rest, _ := strings.Cut(key, ".")
		last := strings.LastIndexByte(rest, '.')
		settings = append(settings, setting{pair[0], section, rest[:max(last, 0)], rest[last+1:], value})
	}
	return settings
}

func (s setting) key() string { return s.section + "." + s.name }

func (r *Repo) setting(key string) (value string) {
	for _, s := range r.config {
		if s.key() == key {
			value = s.value
		}
	}
	return value
}

// Only what is listed here reaches a sandbox, since a credential can be in any other setting.
var (
	// contentKeys decide what a file becomes in a commit.
	contentKeys  = []string{"core.autocrlf", "core.eol", "core.filemode", "core.symlinks"}
	identityKeys = []string{"user.name", "user.email"}
	// repositoryKeys count only in the repository's own files, and are left out for a subfolder.
	repositoryKeys = []string{
		"core.sparsecheckout", "core.sparsecheckoutcone", "core.hookspath", "core.whitespace", "core.safecrlf",
		"extensions.partialclone", "remote.url", "remote.pushurl", "remote.fetch", "remote.push", "remote.tagopt",
		"remote.promisor", "remote.partialclonefilter", "branch.remote", "branch.pushremote", "branch.merge",
		"branch.rebase", "submodule.url", "submodule.active", "submodule.branch", "submodule.ignore",
		"pull.rebase", "pull.ff", "push.default", "merge.ff", "merge.conflictstyle",
	}
)

// logins is compiled on demand, to keep that out of every command's start.
var logins = sync.OnceValues(func() (ssh, web *regexp.Regexp) {
	return regexp.MustCompile(`(?i)(ssh[^/]*://[^/:@]*):[^/]*@`),
		regexp.MustCompile(`(?i)((?:https?|ftps?)://)(?:[^?#]*@)?([^?#]*).*`)
})

// withoutLogin drops the user, the password and the query of a URL. An SSH user is no secret, and is needed.
func withoutLogin(text string) string {
	ssh, web := logins()
	return web.ReplaceAllString(ssh.ReplaceAllString(text, "$1@"), "$1$2")
}

// configFile is the sandbox's configuration, or else a scratch repository's.
func (r *Repo) configFile(forSandbox bool) []byte {
	var settings []setting
	for _, s := range r.config {
		own := r.prefix == "" && (s.scope == "local" || s.scope == "worktree") &&
			slices.Contains(repositoryKeys, s.key())
		if slices.Contains(contentKeys, s.key()) || forSandbox && (own || slices.Contains(identityKeys, s.key())) {
			settings = append(settings, s)
		}
	}
	version := "0"
	if r.format != "sha1" {
		version, settings = "1", append(settings, setting{section: "extensions", name: "objectformat", value: r.format})
	}
	settings = append(settings, setting{section: "core", name: "repositoryformatversion", value: version})
	if r.prefix != "" || len(r.rules[outerAttributes]) > 0 {
		settings = append(settings, setting{section: "core", name: "attributesfile", value: ".git/" + outerAttributes})
	}
	quote := func(text string) string {
		return `"` + strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\n", `\n`).Replace(withoutLogin(text)) + `"`
	}
	var text []byte
	last := ""
	for _, s := range settings {
		header := s.section
		if s.subsection != "" {
			header += " " + quote(s.subsection)
		}
		if header != last {
			text, last = fmt.Appendf(text, "[%s]\n", header), header
		}
		text = fmt.Appendf(text, "\t%s = %s\n", s.name, quote(s.value))
	}
	return text
}

func (r *Repo) isPartialClone() bool {
	return r.setting("remote.promisor") != "" || r.setting("extensions.partialclone") != ""
}
