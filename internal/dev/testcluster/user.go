package testcluster

import (
	"crypto/rand"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	corev1 "k8s.io/api/core/v1"

	"github.com/kosa8-vmm/kosa8/internal/dev/vmtest"
	"github.com/kosa8-vmm/kosa8/internal/frontend/cluster/workerimage"
)

// The node's name, and the resource of its device plugin.
const NodeName, KVMResource = "lab", "example.com/kvm"

// The node has one CPU, and a pod's own network leads only to the registry, through a relay that costs time.
const podTemplate = `spec:
  hostNetwork: true
  containers:
    - name: worker
      resources: {requests: {cpu: 100m}}
`

// A User has kosa8 installed in an empty home, a registry, and a cluster that has no node yet.
type User struct {
	*ControlPlane
	Registry *Registry
	Home     string
	Env      []string
	Flags    []string // those that explore needs for this cluster

	node, pause, daemonPort string
	commands                io.WriteCloser
	answers                 *json.Decoder
}

// NewUser lasts as long as the test.
func NewUser(t testing.TB) *User {
	t.Helper()
	if os.Geteuid() != 0 {
		t.Fatal("a kubelet needs root, and the lab runs commands as the user who starts it")
	}
	root := vmtest.Checkout(t)
	u := &User{ControlPlane: Start(t), Registry: StartRegistry(t), Home: t.TempDir(), daemonPort: freePort(t)}
	u.node, u.pause = u.dir+"/node", u.Registry.Direct+"/pause"
	bin := u.Home + "/.local/bin"
	u.Output(exec.Command("make", "-C", root, "-o", "build", "-o", "bundle", "install", "PREFIX="+u.Home+"/.local"))
	u.Output(exec.Command("go", "-C", root, "build", "-ldflags=-s -w", "-o", u.node, "./internal/dev/testcluster/node"))
	pause, err := workerimage.Build(u.node, runtime.GOARCH)
	must(t, err)
	pauseRef, err := name.ParseReference(u.pause)
	must(t, err)
	must(t, remote.Write(pauseRef, pause))

	login := base64.StdEncoding.EncodeToString([]byte("user:" + u.Registry.Password))
	u.write("config.json", fmt.Sprintf(`{"auths": {%q: {"auth": %q}}}`, u.Registry.Host, login))
	cache, err := os.UserCacheDir() // has the lab's kernel
	must(t, err)
	u.Env = []string{
		"HOME=" + u.Home, "PATH=" + bin + ":" + root + "/build/tools/node:" + os.Getenv("PATH"),
		"XDG_CACHE_HOME=" + cache,
		"KUBECONFIG=" + u.Kubeconfig, "DOCKER_CONFIG=" + u.dir,
		"KOSA8_LAB_SLOW_CLOCK=" + os.Getenv("KOSA8_LAB_SLOW_CLOCK"),
		"KOSA8_TOKEN=" + rand.Text(),
		"NODE_REGISTRY=" + u.Registry.Host,
	}
	u.Flags = []string{
		"--cluster", Context, "--registry", u.Registry.Host + "/team/explores",
		"--pod-template=" + u.write("pod.yaml", podTemplate),
	}
	return u
}

// StartNode starts a lab with more flags, and returns once it is a node that takes pods.
func (u *User) StartNode(flags ...string) (stop func()) {
	u.t.Helper()
	port := func(host string) string { return host[strings.IndexByte(host, ':')+1:] }
	lab := u.Command("kosa8-lab", slices.Concat([]string{
		"run", "--memory", "14G", "--publish", u.daemonPort,
		"--host-port", u.port + "," + port(u.Registry.Host) + "," + port(u.Registry.Direct),
	}, flags, []string{"--", u.node, u.admin, u.pause, NodeName, KVMResource})...)
	lab.Stderr = os.Stderr
	answers, err := lab.StdoutPipe()
	must(u.t, err)
	u.commands, err = lab.StdinPipe()
	must(u.t, err)
	must(u.t, lab.Start())
	u.answers = json.NewDecoder(answers)
	stop = sync.OnceFunc(func() { u.commands.Close(); _ = lab.Wait() })
	u.t.Cleanup(stop)
	u.OnNode("true")
	Until(u.t, "the node is ready", func() bool {
		var n corev1.Node
		return u.Get("/api/v1/nodes/"+NodeName, &n) && len(n.Spec.Taints) == 0 &&
			!n.Status.Allocatable.Name(KVMResource, "").IsZero()
	})
	return stop
}

// OnNode runs a script in the lab, where kosa8 finds the daemon in its own home.
func (u *User) OnNode(script string) string {
	u.t.Helper()
	var answer struct{ Output, Error string }
	must(u.t, json.NewEncoder(u.commands).Encode("unset KOSA8_HOST; export KOSA8_HOME=$TMPDIR/home\n"+script))
	if must(u.t, u.answers.Decode(&answer)); answer.Error != "" {
		u.t.Fatalf("%s: %s\n%s", script, answer.Error, answer.Output)
	}
	return strings.TrimSpace(answer.Output)
}

// StartDaemon starts the user's on the node. Their commands still run out here.
func (u *User) StartDaemon() {
	u.t.Helper()
	u.OnNode("kosa8 daemon start --listen 127.0.0.1:" + u.daemonPort)
	u.Env = append(u.Env, "KOSA8_HOST=127.0.0.1:"+u.daemonPort)
}

// Command prepares one of the installed programs.
func (u *User) Command(program string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(u.t.Context(), filepath.Join(u.Home, ".local/bin", program), args...)
	cmd.Dir, cmd.Env = u.Home, u.Env
	return cmd
}

// Run runs kosa8, which must succeed.
func (u *User) Run(args ...string) string {
	u.t.Helper()
	return u.Output(u.Command("kosa8", args...))
}

// Output runs a command that must succeed.
func (u *User) Output(cmd *exec.Cmd) string {
	u.t.Helper()
	var stderr strings.Builder
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		u.t.Fatalf("%s: %v\n%s%s", cmd, err, out, &stderr)
	}
	return strings.TrimSpace(string(out))
}

// For returns the same user, who fails a subtest.
func (u *User) For(t testing.TB) *User {
	user, plane := *u, *u.ControlPlane
	user.ControlPlane, plane.t = &plane, t
	return &user
}
