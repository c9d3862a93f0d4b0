//go:build vm

package job

import (
	"archive/tar"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/kosa8-vmm/kosa8/internal/dev/testimage"
	"github.com/kosa8-vmm/kosa8/internal/dev/vmtest"
	"github.com/kosa8-vmm/kosa8/internal/storage/image"
)

const devcontainer = "\ufeff" + `// As an editor on Windows saves it.
{
	"name": "shop",
	"build": {"dockerfile": "Dockerfile", "context": "..", "args": {"WORD": "hello"}, "target": "dev",},
	"containerEnv": {"TOKEN": "${localEnv:HOME:none}"},
	"remoteEnv": {"PATH": "${containerEnv:PATH}:${containerWorkspaceFolder}/bin"},
	"remoteUser": "app",
	"workspaceFolder": "/workspaces/${localWorkspaceFolderBasename}",
	"forwardPorts": [3000, "db:5432"],
	"initializeCommand": "touch ${localWorkspaceFolder}/ran-on-the-host",
	"features": {},
	"onCreateCommand": ["sh", "-c", "echo first >steps"],
	"postCreateCommand": "echo $(id -un) in $PWD >>steps; echo set up", /* last */
}`

func TestLongProjectDefinitions(t *testing.T) {
	u := newUser(t)
	busybox, err := os.ReadFile(vmtest.Busybox(t))
	u.check(err)
	base := testimage.Registry(t, testimage.Build(t, "", image.Config{Env: []string{"PATH=/bin"}}, []testimage.File{
		{Header: tar.Header{Name: "bin/busybox", Mode: 0o755}, Body: string(busybox)},
		{Header: tar.Header{Name: "etc/passwd"}, Body: "root:x:0:0::/root:/bin/sh\napp:x:1000:1000::/:/bin/sh\n"},
	}))
	_, base, _ = strings.Cut(base, ":")
	port, _, _ := strings.Cut(base, "/")
	dockerfile := "FROM host.kosa8.internal:" + base + ` AS dev
RUN ["/bin/busybox", "--install", "-s", "/bin"]
ARG WORD=plain
COPY . /src
RUN echo $WORD $(ls /src) >/built; cat /proc/sys/kernel/random/uuid >/once; printf 'building\033]0;title\a\n'
FROM dev
RUN echo the last stage fails; exit 3
`
	for name, text := range map[string]string{
		".devcontainer/devcontainer.json": devcontainer, ".devcontainer/Dockerfile": dockerfile,
		".dockerignore": "*.key\n", "id.key": "private", "app.txt": "public",
	} {
		path := filepath.Join(u.home, "shop", name)
		u.check(os.MkdirAll(filepath.Dir(path), 0o755))
		u.check(os.WriteFile(path, []byte(strings.ReplaceAll(text, "\n", "\r\n")), 0o644))
	}
	u.env = append(u.env, "KOSA8_BUILDER="+testimage.Docker(t))
	u.labUp("--host-port", port)
	create := func(name string, flags ...string) (string, error) {
		args := []string{"sandbox", "create", name, "--memory", "512M", "--egress", "deny", "--allow-host-port", port}
		output, err := u.command("kosa8", append(args, flags...)...).CombinedOutput()
		return string(output), err
	}

	output, err := create("one", "--devcontainer", "shop")
	u.expect(output, "build | building\n", "postCreateCommand | set up", "port 3000 is at", "created one",
		"initializeCommand is not supported", "features is not", `port db:5432 is not`, "unless you pass -e HOME")
	u.check(err)
	u.expect(u.run("kosa8", "sandbox", "exec", "one", "sh", "-c", "cat /built steps; echo $TOKEN $PATH; touch app.txt"),
		"hello app.txt\nfirst\napp in /workspaces/shop\nnone /bin:/workspaces/shop/bin")
	u.expect(u.run("kosa8", "diff", "one"), "steps")
	if _, err := os.Stat(u.home + "/shop/ran-on-the-host"); err == nil {
		t.Error("initializeCommand ran")
	}

	flags := []string{"--dockerfile", "shop/.devcontainer/Dockerfile", "--context", "shop", "--build-arg", "WORD=hello"}
	if output, err = create("two", flags...); err == nil {
		t.Error("a build that fails made a sandbox")
	}
	u.expect(output, "Using cache", "the build failed", "the last stage fails")
	output, err = create("two", append(flags, "--target", "dev")...)
	u.expect(output, "created two")
	u.check(err)
	u.expect(
		u.run("kosa8", "sandbox", "exec", "two", "cat", "/once"),
		u.run("kosa8", "sandbox", "exec", "one", "cat", "/once"),
	)
	u.run("kosa8-lab", "down", "--force")
}
