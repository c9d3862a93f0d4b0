// Package devcontainer reads a project's devcontainer.json. It runs nothing, and holds no locks.
//
// The file may be a stranger's. So it reaches no path outside the project, and no variable of the host.
package devcontainer

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/tailscale/hujson"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/textfile"
	"github.com/kosa8-vmm/kosa8/internal/storage/image/source"
	"github.com/kosa8-vmm/kosa8/internal/workspace/folder"
)

const workspace = "/workspace"

// A Definition is what kosa8 can use of the file.
type Definition struct {
	Project string // the folder, without links

	Image               string // or else:
	Dockerfile, Context string
	Args                []string
	Target              string

	User, Folder string
	Ports        []int
	Steps        []Step
	Warnings     []string // name what was left out

	given                   []string
	containerEnv, remoteEnv map[string]*string
}

// A Step is a command to run in the new sandbox.
type Step struct {
	Name   string
	Args   []string
	Detach bool
}

// Read finds the definition of the project in dir. Of the host's variables it sees only given, as KEY=VALUE.
func Read(dir string, given []string) (*Definition, error) {
	project, file, err := find(dir)
	if err != nil {
		return nil, err
	}
	text, err := textfile.Read(file)
	if err != nil {
		return nil, err
	}
	d := &Definition{Project: project, Folder: workspace, given: given}
	if err := d.parse(text, filepath.Dir(file)); err != nil {
		return nil, fault.New(fault.Invalid, "%q: %w", file, err)
	}
	return d, nil
}

func find(dir string) (project, file string, err error) {
	if project, err = folder.Resolve(dir); err != nil {
		return "", "", fault.New(fault.Invalid, "cannot read the project: %w", err)
	}
	named := project
	if filepath.Base(project) == ".devcontainer" {
		project = filepath.Dir(project)
	} else if filepath.Base(filepath.Dir(project)) == ".devcontainer" {
		project = filepath.Dir(filepath.Dir(project))
	}
	for _, name := range []string{".devcontainer/devcontainer.json", ".devcontainer.json", "devcontainer.json"} {
		file = filepath.Join(named, name)
		if _, err := os.Stat(file); err == nil {
			_, err = inside(project, file)
			return project, file, err
		}
	}
	return "", "", fault.New(fault.NotFound, "%q has neither .devcontainer/devcontainer.json nor .devcontainer.json; "+
		"if they are in folders under .devcontainer, name one of those", dir)
}

// inside returns a path without its links, if that is in the project.
func inside(project, file string) (string, error) {
	resolved, err := filepath.EvalSymlinks(file)
	if err != nil {
		return "", fault.New(fault.Invalid, "%w", err)
	}
	if relative, err := filepath.Rel(project, resolved); err != nil || !filepath.IsLocal(relative) {
		return "", fault.New(fault.Invalid, "%q is outside the project; move it in, or build with --dockerfile", file)
	}
	return resolved, nil
}

// object is a JSON object from which the keys that are understood get taken.
type object struct {
	prefix string
	keys   map[string]json.RawMessage
	err    error
}

func (o *object) take(key string, into any) {
	if raw, ok := o.keys[key]; ok && json.Unmarshal(raw, into) != nil {
		o.err = cmp.Or(o.err, fmt.Errorf("%s%s cannot be %.60s", o.prefix, key, raw))
	}
	delete(o.keys, key)
}

func (d *Definition) unsupported(what string) {
	d.warn("devcontainer.json: " + what + " is not supported, and was left out")
}

func (d *Definition) warn(text string) {
	if !slices.Contains(d.Warnings, text) {
		d.Warnings = append(d.Warnings, text)
	}
}

func (d *Definition) parse(text, dir string) error {
	top, build := &object{}, &object{prefix: "build."}
	standard, err := hujson.Standardize([]byte(text + "\n"))
	if err != nil {
		return fmt.Errorf("%s", strings.TrimPrefix(err.Error(), "hujson: "))
	}
	if json.Unmarshal(standard, &top.keys) != nil {
		return fmt.Errorf("it must hold one object, not %.60s", strings.TrimSpace(string(standard)))
	}
	if _, ok := top.keys["dockerComposeFile"]; ok {
		return fault.New(fault.Invalid, "dockerComposeFile is not supported; "+
			"create a sandbox with --docker, and run Compose in it")
	}
	var containerUser, workspaceFolder string
	var ports []any
	var args map[string]string
	for key, into := range map[string]any{
		"name": new(any), "$schema": new(any), "image": &d.Image, "build": &build.keys,
		"dockerFile": &d.Dockerfile, "context": &d.Context, "remoteUser": &d.User, "containerUser": &containerUser,
		"containerEnv": &d.containerEnv, "remoteEnv": &d.remoteEnv, "workspaceFolder": &workspaceFolder,
		"forwardPorts": &ports,
	} {
		top.take(key, into)
	}
	for key, into := range map[string]any{
		"dockerfile": &d.Dockerfile, "context": &d.Context, "args": &args, "target": &d.Target,
	} {
		build.take(key, into)
	}
	if workspaceFolder = d.expand(workspaceFolder, nil); workspaceFolder != "" {
		if clean := path.Clean(workspaceFolder); strings.HasPrefix(clean, workspace+"/") || clean == "/" {
			d.unsupported("a workspaceFolder above or below " + workspace)
		} else {
			d.Folder = clean
		}
	}
	d.Image, d.User = d.expand(d.Image, nil), d.expand(cmp.Or(d.User, containerUser), nil)
	for _, name := range slices.Sorted(maps.Keys(args)) {
		d.Args = append(d.Args, name+"="+d.expand(args[name], nil))
	}
	d.addPorts(ports)
	for _, key := range []string{"onCreateCommand", "updateContentCommand", "postCreateCommand", "postStartCommand"} {
		var command any
		top.take(key, &command)
		top.err = cmp.Or(top.err, d.addSteps(key, command, key == "postStartCommand"))
	}
	for _, o := range []*object{top, build} {
		if o.err != nil {
			return o.err
		}
		for _, key := range slices.Sorted(maps.Keys(o.keys)) {
			d.unsupported(fmt.Sprintf("%s%.60s", o.prefix, key))
		}
	}
	return d.locateImage(dir)
}

func (d *Definition) locateImage(dir string) (err error) {
	switch {
	case (d.Image == "") == (d.Dockerfile == ""):
		return fault.New(fault.Invalid, "it needs either image or build.dockerfile")
	case source.IsLocal(d.Image):
		kind, location, _ := strings.Cut(d.Image, ":")
		file, _ := source.SplitTag(filepath.Join(dir, location))
		d.Image = kind + ":" + filepath.Join(dir, location)
		_, err = inside(d.Project, file)
	case d.Image == "":
		if d.Dockerfile, err = inside(d.Project, filepath.Join(dir, d.Dockerfile)); err == nil {
			d.Context, err = inside(d.Project, filepath.Join(dir, d.Context))
		}
	}
	return err
}

func (d *Definition) addPorts(ports []any) {
	for _, entry := range ports {
		text := strings.TrimPrefix(strings.TrimPrefix(fmt.Sprint(entry), "localhost:"), "127.0.0.1:")
		if port, err := strconv.ParseUint(text, 10, 16); err != nil || port == 0 {
			d.unsupported(fmt.Sprintf("the forwarded port %.60v", fmt.Sprint(entry)))
		} else if !slices.Contains(d.Ports, int(port)) {
			d.Ports = append(d.Ports, int(port))
		}
	}
}

// addSteps takes a shell command, a list of arguments, or an object of either.
func (d *Definition) addSteps(name string, command any, detach bool) error {
	var args []string
	switch command := command.(type) {
	case nil:
	case string:
		if strings.TrimSpace(command) != "" {
			args = []string{"/bin/sh", "-c", command}
		}
	case []any:
		for _, arg := range command {
			text, ok := arg.(string)
			if !ok {
				return fmt.Errorf("the arguments of %s must be strings", name)
			}
			args = append(args, text)
		}
	case map[string]any:
		for _, key := range slices.Sorted(maps.Keys(command)) {
			if err := d.addSteps(name+"."+key, command[key], detach); err != nil {
				return err
			}
		}
	default:
		return fmt.Errorf("%s must be a string, a list or an object", name)
	}
	if args != nil {
		d.Steps = append(d.Steps, Step{name, args, detach})
	}
	return nil
}
