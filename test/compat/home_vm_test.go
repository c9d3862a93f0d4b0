//go:build vm

package compat

import (
	"crypto/md5"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
)

// A storedHome is what the release stored, and what it saw there at the time.
type storedHome struct {
	image, file, artifact string
	views                 map[string]view // by the name of a sandbox, checkpoint or snapshot
	listings              map[string]any  // by command
}

// listings are the commands whose whole answer an upgrade must leave alone.
var listings = [][]string{
	{"sandbox ls"}, {"checkpoint ls", "running"}, {"snapshot ls"}, {"image ls"}, {"sandbox ps", "running"},
}

// fillHome gives each thing that it stores contents of its own, so that none can pass for another.
func fillHome(t *testing.T, h *host, u *user, dir string) storedHome {
	image, withdraw := h.serveImage(t, u.version, "released")
	home := storedHome{
		image: image, file: filepath.Join(dir, "exported"), artifact: h.registry + "/compat/snapshot:1",
		views: map[string]view{}, listings: map[string]any{},
	}
	u.json(t, "image pull", image)
	withdraw()
	u.json(t, "sandbox create", "running", "--image", image, "--copy", newProject(t),
		"-e", "REGISTRY_PORT="+portOf(h.registry), "--allow-host-port", portOf(h.registry))
	u.json(t, "sandbox run", "-d", "--image", "builtin", "running", "sleep", "1000000")
	shell(t, u, "running", `sed -i 's/+/*/' price.sh; chmod +x test.sh; rm notes.txt; ln -s price.sh link
		httpd -p 127.0.0.1:8080 -h /dev/shm`)
	mark := func(sandbox, name string) {
		shell(t, u, sandbox, "echo "+name+" | tee /dev/shm/mark >>marks")
		v := look(t, u, sandbox)
		if v.Memory != name || v.Agent != agentOf(t, u.version) || !strings.Contains(v.Patch, "+"+name+"\n") {
			t.Fatalf("the release's own %s is not as it was made: %+v", name, v)
		}
		home.views[name] = v
	}
	for _, label := range []string{"first", "second"} {
		mark("running", label)
		u.json(t, "checkpoint", "running", "--label", label, "--wait")
	}
	mark("running", "snapshot")
	u.json(t, "snapshot create", "running", "snapshot")
	u.json(t, "snapshot restore", "snapshot", "restored") // for the keys that it prints
	u.json(t, "sandbox rm", "restored")
	u.json(t, "snapshot export", "snapshot", home.file)
	u.json(t, "snapshot push", "snapshot", home.artifact)
	u.json(t, "fork", "running", "-n", "2", "--prefix", "copy")
	for old, name := range map[string]string{"copy1": "stopped", "copy2": "paused"} {
		u.json(t, "sandbox rename", old, name)
		mark(name, name)
	}
	u.json(t, "sandbox stop", "stopped")
	u.json(t, "sandbox pause", "paused")
	mark("running", "running")
	for _, words := range listings {
		home.listings[words[0]] = decode[any](t, u.json(t, words[0], words[1:]...))
	}
	return home
}

func (home storedHome) open(t *testing.T, h *host, u *user) {
	if home.views["running"].Agent == agentOf(t, u.version) {
		t.Fatal("the two agents are the same file, so no guest can show which it has")
	}
	t.Run("listings", func(t *testing.T) {
		for _, words := range listings {
			expectKept(t, words[0], home.listings[words[0]], decode[any](t, u.json(t, words[0], words[1:]...)))
		}
	})
	t.Run("running", func(t *testing.T) { expectWhole(t, u, "running", home.views["running"]) })
	t.Run("paused", func(t *testing.T) {
		u.json(t, "sandbox resume", "paused")
		expectWhole(t, u, "paused", home.views["paused"])
		u.json(t, "sandbox rm", "paused")
	})
	t.Run("pending changes", func(t *testing.T) {
		project := newProject(t)
		u.json(t, "apply", "running", project)
		expectFile(t, project, "link", rightPrice)
		expectFile(t, project, "marks", "first\nsecond\nsnapshot\nrunning\n")
		if _, err := os.Stat(filepath.Join(project, "notes.txt")); err == nil {
			t.Error("the deleted file is still there")
		}
		// The released agent can be asked for no more than a diff.
		u.json(t, "fork", "running", "--prefix", "next")
		shell(t, u, "next1", "echo next >>marks")
		u.json(t, "apply", "next1", project)
		expectFile(t, project, "marks", "first\nsecond\nsnapshot\nrunning\nnext\n")
		if said, _ := u.command(t, "kosa8", "sync", "next1", project).
			CombinedOutput(); !strings.Contains(
			string(said),
			"stop and start",
		) {
			t.Errorf("a sync said %q", said)
		}
		u.json(t, "sandbox rm", "next1")
	})
	t.Run("checkpoints", func(t *testing.T) {
		for _, label := range []string{"first", "second"} {
			u.json(t, "rewind", "running", "--to", label)
			expectWhole(t, u, "running", home.views[label])
		}
	})
	restore := func(t *testing.T, snapshot string) {
		u.json(t, "snapshot restore", snapshot, snapshot)
		expectWhole(t, u, snapshot, home.views["snapshot"])
		u.json(t, "sandbox rm", snapshot)
	}
	t.Run("snapshot", func(t *testing.T) { restore(t, "snapshot") })
	t.Run("exported file", func(t *testing.T) {
		u.json(t, "snapshot import", home.file, "imported")
		restore(t, "imported")
	})
	t.Run("pushed artifact", func(t *testing.T) {
		u.json(t, "snapshot pull", home.artifact, "pulled")
		restore(t, "pulled")
	})
	t.Run("an old machine can be stored again", func(t *testing.T) {
		u.json(t, "snapshot create", "running", "again")
		u.json(t, "snapshot export", "again", filepath.Join(t.TempDir(), "exported"))
		u.json(t, "snapshot push", "again", h.registry+"/compat/snapshot:2")
	})

	var newMachine machine
	t.Run("image", func(t *testing.T) {
		u.json(t, "sandbox create", "fresh", "--image", home.image)
		u.json(t, "fork", "fresh")
		v := lookInside(t, u, "fresh-fork-1")
		if newMachine = v.machine; v.Image != "released" || v.Agent != agentOf(t, u.version) {
			t.Errorf("want the release's image under today's agent, got %+v", v)
		}
		u.json(t, "sandbox rm", "fresh", "fresh-fork-1")
	})
	// Only its disk was kept, so it starts on a machine like any new one.
	t.Run("stopped", func(t *testing.T) {
		u.json(t, "sandbox start", "stopped")
		want := home.views["stopped"]
		want.machine, want.Memory = newMachine, ""
		expectWhole(t, u, "stopped", want)
		// Its record of the copied folder is of version 1.
		project := newProject(t)
		must(t, os.WriteFile(filepath.Join(project, "synced"), nil, 0o644))
		u.json(t, "sync", "stopped", project)
		shell(t, u, "stopped", "test -e synced")
		expectWhole(t, u, "stopped", want)
	})
	u.json(t, "sandbox rm", "running", "stopped")
}

// A machine is what a guest was booted with.
type machine struct{ Agent, Kernel, Cmdline, Devices string }

// A view is what a sandbox shows of itself.
type view struct {
	machine
	Image, Memory, Network     string
	Containers, Changes, Patch string
}

// probe prints a line for each of a view's fields. A container's first process is the agent's own program. Memory is
// served by a process from a file that no disk holds. A device's status is read from the monitor's register.
const probe = `
	echo $(md5sum </proc/1/exe | cut -c -32)
	uname -r
	cat /proc/cmdline
	echo $(cd /sys/bus/virtio/devices && grep . */device */features */status)
	cat /origin
	echo $(wget -qO- http://127.0.0.1:8080/mark)
	echo $([ -z "$REGISTRY_PORT" ] || wget -qO- http://host.kosa8.internal:$REGISTRY_PORT/v2/ && echo reached)`

func shell(t *testing.T, u *user, sandbox, script string) string {
	t.Helper()
	return output(t, u.command(t, "kosa8", "sandbox", "exec", sandbox, "sh", "-ec", script))
}

func lookInside(t *testing.T, u *user, sandbox string) (v view) {
	t.Helper()
	fields := []*string{&v.Agent, &v.Kernel, &v.Cmdline, &v.Devices, &v.Image, &v.Memory, &v.Network}
	lines := strings.Split(strings.TrimSuffix(shell(t, u, sandbox, probe), "\n"), "\n")
	if len(lines) != len(fields) {
		t.Fatalf("%s answered the probe with %q", sandbox, lines)
	}
	for i, line := range lines {
		*fields[i] = line
	}
	if v.Devices == "" || v.Network != "reached" {
		t.Errorf("%s has no devices, or no network: %+v", sandbox, v)
	}
	return v
}

func look(t *testing.T, u *user, sandbox string) view {
	t.Helper()
	v := lookInside(t, u, sandbox)
	v.Containers = fmt.Sprint(decode[[]struct{ ID, Image, State string }](t, u.json(t, "sandbox ps", sandbox)))
	v.Changes = fmt.Sprint(decode[[]struct{ Path, Change string }](t, u.json(t, "diff", sandbox)))
	v.Patch = decode[struct{ Patch string }](t, u.json(t, "diff", sandbox, "--patch")).Patch
	return v
}

func agentOf(t *testing.T, v version) string {
	t.Helper()
	program, err := os.ReadFile(filepath.Join(v.bin, "kosa8-guest"))
	must(t, err)
	return fmt.Sprintf("%x", md5.Sum(program))
}

// expectWhole checks a sandbox, and then a fork of it.
func expectWhole(t *testing.T, u *user, sandbox string, want view) {
	t.Helper()
	expect := func(name string) {
		t.Helper()
		got, want := reflect.ValueOf(look(t, u, name)), reflect.ValueOf(want)
		for _, field := range reflect.VisibleFields(got.Type()) {
			is, was := got.FieldByIndex(field.Index), want.FieldByIndex(field.Index)
			if !field.Anonymous && !is.Equal(was) {
				t.Errorf("%s of %s: got %q, want %q", field.Name, name, is, was)
			}
		}
	}
	expect(sandbox)
	forked := decode[struct {
		Sandboxes []struct{ Name string }
		Warning   string
	}](t, u.json(t, "fork", sandbox))
	if forked.Warning != "" {
		t.Errorf("the fork of %s warns: %s", sandbox, forked.Warning)
	}
	expect(forked.Sandboxes[0].Name)
	u.json(t, "sandbox rm", forked.Sandboxes[0].Name)
}

// expectKept compares two JSON documents. The later may have more keys.
func expectKept(t *testing.T, path string, was, is any) {
	t.Helper()
	switch was := was.(type) {
	case map[string]any:
		for key, child := range was {
			expectKept(t, path+"."+key, child, asNode(is)[key])
		}
	case []any:
		items, _ := is.([]any)
		if len(items) != len(was) {
			t.Errorf("%s was %v, and is %v", path, was, is)
			return
		}
		for i, item := range was {
			expectKept(t, fmt.Sprintf("%s[%d]", path, i), item, items[i])
		}
	default:
		if was != is {
			t.Errorf("%s was %v, and is %v", path, was, is)
		}
	}
}
