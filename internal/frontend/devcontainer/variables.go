package devcontainer

import (
	"crypto/sha256"
	"fmt"
	"maps"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
)

var variable = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`\$\{[^{}]*\}`) })

// NeedsImageEnv reports whether Finish has a use for the image's variables.
func (d *Definition) NeedsImageEnv() bool {
	var texts []string
	for _, values := range []map[string]*string{d.containerEnv, d.remoteEnv} {
		for _, value := range values {
			if value != nil {
				texts = append(texts, *value)
			}
		}
	}
	for _, step := range d.Steps {
		texts = append(texts, step.Args...)
	}
	return strings.Contains(strings.Join(texts, " "), "${containerEnv:")
}

// Finish fills in the variables of the Steps, and returns the sandbox's environment. Both are KEY=VALUE.
func (d *Definition) Finish(imageEnv []string) (env []string) {
	for _, values := range []map[string]*string{d.containerEnv, d.remoteEnv} {
		before := slices.Concat(imageEnv, env)
		for _, name := range slices.Sorted(maps.Keys(values)) {
			if value := values[name]; value != nil {
				env = append(env, name+"="+d.expand(*value, before))
			}
		}
	}
	for _, step := range d.Steps {
		for i, arg := range step.Args {
			step.Args[i] = d.expand(arg, slices.Concat(imageEnv, env))
		}
	}
	return env
}

// expand leaves what it does not know, which may be a shell's.
func (d *Definition) expand(text string, containerEnv []string) string {
	return variable().ReplaceAllStringFunc(text, func(whole string) string {
		kind, rest, _ := strings.Cut(whole[2:len(whole)-1], ":")
		name, fallback, _ := strings.Cut(rest, ":")
		switch kind {
		case "localWorkspaceFolder":
			return d.Project
		case "localWorkspaceFolderBasename":
			return filepath.Base(d.Project)
		case "containerWorkspaceFolder":
			return d.Folder
		case "containerWorkspaceFolderBasename":
			return path.Base(d.Folder)
		case "devcontainerId":
			return fmt.Sprintf("%x", sha256.Sum256([]byte(d.Project)))
		case "containerEnv":
			value, _ := lookUp(containerEnv, name, fallback)
			return value
		case "localEnv", "env":
			value, found := lookUp(d.given, name, fallback)
			if !found {
				d.warn(
					fmt.Sprintf(
						"devcontainer.json: %.60s is not read from this machine unless you pass -e %[1]s",
						name,
					),
				)
			}
			return value
		}
		return whole
	})
}

func lookUp(env []string, name, fallback string) (value string, found bool) {
	for _, pair := range slices.Backward(env) {
		if value, ok := strings.CutPrefix(pair, name+"="); ok {
			return value, true
		}
	}
	return fallback, false
}
