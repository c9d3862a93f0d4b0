package testcluster

import (
	"bufio"
	"crypto/rand"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	corev1 "k8s.io/api/core/v1"

	"github.com/kosa8-vmm/kosa8/internal/dev/vmtest"
	"github.com/kosa8-vmm/kosa8/internal/frontend/cluster/workerimage"
)

// The node's name, and the resource of its device plugin.
const NodeName, KVMResource = "lab", "example.com/kvm"

// The node has one CPU, and only its own loopback leads to the registry.
const podTemplate = `spec:
  hostNetwork: true
  containers:
    - name: worker
      resources: {requests: {cpu: 100m}}
`

// A User has kosa8 installed in an empty home, and a cluster. Their daemon shares the lab with the cluster's one node,
// and their commands run out here.
type User struct {
	*ControlPlane
	Registry *Registry
	Home     string
	Env      []string
	// Flags are those that explore needs for this cluster.
	Flags []string

	commands io.Writer
	answers  *json.Decoder
}

// NewUser returns once the node is ready. The lab can also reach hostPorts.
func NewUser(t testing.TB, hostPorts ...string) *User {
	t.Helper()
	if os.Geteuid() != 0 {
		t.Fatal("a kubelet needs root, and the lab runs commands as the user who starts it")
	}
	root := vmtest.Checkout(t)
	u := &User{ControlPlane: Start(t), Registry: StartRegistry(t), Home: t.TempDir()}
	bin, node, daemonPort := u.Home+"/.local/bin", u.dir+"/node", freePort(t)
	u.Output(exec.Command("make", "-C", root, "-o", "build", "-o", "bundle", "install", "PREFIX="+u.Home+"/.local"))
	u.Output(exec.Command("go", "-C", root, "build", "-ldflags=-s -w", "-o", node, "./internal/dev/testcluster/node"))
	pause, err := workerimage.Build(node, runtime.GOARCH)
	must(t, err)
	pauseRef, err := name.ParseReference(u.Registry.Direct + "/pause")
	must(t, err)
	must(t, remote.Write(pauseRef, pause))

	login := base64.StdEncoding.EncodeToString([]byte("user:" + u.Registry.Password))
	u.write("config.json", fmt.Sprintf(`{"auths": {%q: {"auth": %q}}}`, u.Registry.Host, login))
	cache, err := os.UserCacheDir() // has the lab's kernel
	must(t, err)
	u.Env = []string{
		"HOME=" + u.Home, "PATH=" + bin + ":" + root + "/build/tools/node:" + os.Getenv("PATH"), "XDG_CACHE_HOME=" + cache,
		"KUBECONFIG=" + u.Kubeconfig, "DOCKER_CONFIG=" + u.dir, "KOSA8_LAB_SLOW_CLOCK=" + os.Getenv("KOSA8_LAB_SLOW_CLOCK"),
		"KOSA8_HOST=127.0.0.1:" + daemonPort, "KOSA8_TOKEN=" + rand.Text(),
	}
	u.Flags = []string{
		"--cluster", Context, "--registry", u.Registry.Host + "/team/explores",
		"--pod-template", u.write("pod.yaml", podTemplate),
	}
	port := func(host string) string { return host[strings.IndexByte(host, ':')+1:] }
	hostPorts = append(hostPorts, u.port, port(u.Registry.Host), port(u.Registry.Direct))
	u.startLab("run", "--memory", "14G", "--publish", daemonPort, "--host-port", strings.Join(hostPorts, ","), "--",
		node, u.admin, pauseRef.Name(), NodeName, KVMResource)
	u.StartDaemon()
	Until(t, "the node is ready", func() bool {
		var n corev1.Node
		return u.Get("/api/v1/nodes/"+NodeName, &n) && len(n.Spec.Taints) == 0 &&
			!n.Status.Allocatable.Name(KVMResource, "").IsZero()
	})
	return u
}

func (u *User) startLab(args ...string) {
	lab := u.Command("kosa8-lab", args...)
	lab.Stderr = os.Stderr
	answers, err := lab.StdoutPipe()
	must(u.t, err)
	u.commands, err = lab.StdinPipe() // the node ends with it
	must(u.t, err)
	must(u.t, lab.Start())
	u.answers = json.NewDecoder(bufio.NewReader(answers))
	u.t.Cleanup(func() { _ = lab.Wait() }) // the test's context has killed it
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

// StartDaemon starts the user's, in the lab.
func (u *User) StartDaemon() {
	u.t.Helper()
	for _, variable := range u.Env {
		if address, found := strings.CutPrefix(variable, "KOSA8_HOST="); found {
			u.OnNode("kosa8 daemon start --listen " + address)
		}
	}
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
