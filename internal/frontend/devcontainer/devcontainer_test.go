package devcontainer

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"unicode/utf16"
)

func project(t *testing.T, text string) string {
	dir := filepath.Join(t.TempDir(), "shop")
	for name, text := range map[string]string{"devcontainer.json": text, "Dockerfile": "FROM scratch"} {
		if err := os.MkdirAll(dir+"/.devcontainer", 0o755); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(dir+"/.devcontainer/"+name, []byte(text), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	if err := os.Symlink("..", dir+"/up"); err != nil {
		t.Fatal(err)
	}
	return dir
}

func TestAFileReadsTheSameHoweverItWasSaved(t *testing.T) {
	const text = `{
	"image": "node:22", // a comment
	"containerUser": "root", "remoteUser": "node", "workspaceFolder": "/w/${localWorkspaceFolderBasename}/",
	"containerEnv": {"A": "${localEnv:GIVEN}/${localEnv:HOME}/${localEnv:NO:x:y}", "URL": "http://a//b"},
	"remoteEnv": {"PATH": "${containerEnv:PATH}:${containerEnv:A}", "GONE": null},
	"forwardPorts": [80, "localhost:81", 80, 1.5],
	"postStartCommand": "serve", "onCreateCommand": {"b": ["ls", "${containerWorkspaceFolder}"], "a": "echo ${X:-é}"},
	"mounts": [], "build": {"cacheFrom": "x"},
} // the end`
	wide := "\xff\xfe"
	for _, unit := range utf16.Encode([]rune(text)) {
		wide += string([]byte{byte(unit), byte(unit >> 8)})
	}
	for _, saved := range []string{text, "\ufeff" + strings.ReplaceAll(text, "\n", "\r\n"), wide} {
		d, err := Read(project(t, saved)+"/.devcontainer", []string{"GIVEN=1"})
		if err != nil || !d.NeedsImageEnv() {
			t.Fatalf("%+v, %v", d, err)
		}
		env := d.Finish([]string{"PATH=/bin"})
		const want = "node:22 node /w/shop [80 81] [A=1//x:y URL=http://a//b PATH=/bin:1//x:y] " +
			"[{onCreateCommand.a [/bin/sh -c echo ${X:-é}] false} {onCreateCommand.b [ls /w/shop] false} " +
			"{postStartCommand [/bin/sh -c serve] true}]\n"
		if got := fmt.Sprintln(d.Image, d.User, d.Folder, d.Ports, env, d.Steps); got != want {
			t.Errorf("got  %swant %s", got, want)
		}
		for i, name := range []string{"port 1.5", "mounts", "build.cacheFrom", "-e HOME", "-e NO"} {
			if len(d.Warnings) != 5 || !strings.Contains(d.Warnings[i], name) {
				t.Fatalf("the warnings %q lack %s", d.Warnings, name)
			}
		}
	}
}

func TestBadFilesAreNamed(t *testing.T) {
	for text, want := range map[string]string{
		"":                          "unexpected EOF",
		"{\n\"image\" \"x\"}":       "line 2",
		"[]":                        "one object",
		"{}":                        "either image or build.dockerfile",
		`{"image": 5}`:              "image cannot be 5",
		`{"dockerComposeFile": ""}`: "--docker",
		`{"image": "x", "postCreateCommand": [1]}`:                    "must be strings",
		`{"image": "oci:../.."}`:                                      "outside the project",
		`{"build": {"dockerfile": "none"}}`:                           "no such file",
		`{"build": {"dockerfile": "Dockerfile", "context": "../.."}}`: "outside the project",
		`{"dockerFile": "Dockerfile", "context": "../up"}`:            "outside the project",
	} {
		if _, err := Read(project(t, text), nil); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", text, err, want)
		}
	}
}
