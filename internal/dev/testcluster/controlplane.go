// Package testcluster gives tests a real Kubernetes: a control plane on loopback, and a node in the lab. Its locks are
// leaves.
package testcluster

import (
	"bytes"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"sync"
	"testing"
	"time"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"sigs.k8s.io/yaml"

	"github.com/kosa8-vmm/kosa8/internal/dev/vmtest"
)

// Context is that of a user who has only the role in packaging/rbac.yaml, and only in the namespaces that
// AddNamespace makes. Its own is Namespace.
const Context, Namespace = "test", "work"

// A ControlPlane lasts as long as its test.
type ControlPlane struct {
	Kubeconfig       string // the user's
	WithoutAPIServer func(meanwhile func())

	t          testing.TB
	dir, admin string
	port       string
	client     *http.Client
}

const kubeconfig = `{apiVersion: v1, kind: Config, current-context: test,
  clusters: [{name: test, cluster: {server: "https://127.0.0.1:%s", certificate-authority: %q}}],
  users: [{name: test, user: {token: %s}}],
  contexts: [{name: test, context: {cluster: test, user: test, namespace: work}}]}`

// Start runs etcd, the API server, the controllers and the scheduler.
func Start(t testing.TB) *ControlPlane {
	t.Helper()
	c := &ControlPlane{t: t, dir: t.TempDir(), port: freePort(t)}
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	must(t, err)
	der, err := x509.MarshalECPrivateKey(key)
	must(t, err)
	keyFile := c.write("accounts.key", string(pem.EncodeToMemory(&pem.Block{Type: "EC PRIVATE KEY", Bytes: der})))
	admin, user, authority := rand.Text(), rand.Text(), c.dir+"/apiserver.crt"
	c.admin = c.write("admin.yaml", fmt.Sprintf(kubeconfig, c.port, authority, admin))
	c.Kubeconfig = c.write("user.yaml", fmt.Sprintf(kubeconfig, c.port, authority, user))

	store, peers := "http://127.0.0.1:"+freePort(t), "http://127.0.0.1:"+freePort(t)
	c.serve("etcd", "--data-dir="+c.dir+"/etcd", "--listen-client-urls="+store, "--advertise-client-urls="+store,
		"--listen-peer-urls="+peers, "--initial-advertise-peer-urls="+peers, "--initial-cluster=default="+peers)
	c.serveAPI("--etcd-servers="+store, "--cert-dir="+c.dir, "--secure-port="+c.port,
		"--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none",
		"--token-auth-file="+c.write("tokens.csv", admin+",admin,1,system:masters\n"+user+",user,2\n"),
		"--authorization-mode=RBAC", "--allow-privileged", "--service-cluster-ip-range=10.0.0.0/24",
		"--enable-admission-plugins=OwnerReferencesPermissionEnforcement", "--service-account-issuer=test",
		"--service-account-key-file="+keyFile, "--service-account-signing-key-file="+keyFile)
	common := []string{"--kubeconfig=" + c.admin, "--leader-elect=false", "--secure-port=0"}
	// The lab's clock is slow, and so are its node's heartbeats.
	c.serve("kube-controller-manager", append(common, "--node-monitor-grace-period=1h")...)
	c.serve("kube-scheduler", common...)
	c.AddNamespace(Namespace, nil)
	return c
}

func (c *ControlPlane) serveAPI(args ...string) {
	stop := func() {}
	c.WithoutAPIServer = func(meanwhile func()) {
		stop()
		meanwhile()
		stop = c.serve("kube-apiserver", args...)
		Until(c.t, "the API server is ready", c.ready)
	}
	c.WithoutAPIServer(func() {}) // ends by starting one
}

func (c *ControlPlane) ready() bool {
	config, err := clientcmd.BuildConfigFromFlags("", c.admin)
	if err == nil {
		c.client, err = rest.HTTPClientFor(config)
	}
	if err != nil { // it has yet to write its certificate
		return false
	}
	status, _ := c.request("GET", "/readyz", nil)
	return status == http.StatusOK
}

func (c *ControlPlane) write(name, text string) string {
	path := filepath.Join(c.dir, name)
	must(c.t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func (c *ControlPlane) serve(program string, args ...string) (stop func()) {
	server := exec.Command(filepath.Join(vmtest.Checkout(c.t), "build/tools/kubernetes", program), args...)
	var log bytes.Buffer
	server.Stdout, server.Stderr = &log, &log
	if err := server.Start(); err != nil {
		c.t.Fatalf("%v: run make build/tools/kubernetes", err)
	}
	stop = sync.OnceFunc(func() {
		_ = server.Process.Kill()
		if _ = server.Wait(); server.ProcessState.Exited() {
			c.t.Errorf("%s ended by itself:\n%s", program, log.Bytes()[max(0, log.Len()-2000):])
		}
	})
	c.t.Cleanup(stop)
	return stop
}

// AddNamespace makes one, and gives the user the shipped role there.
func (c *ControlPlane) AddNamespace(name string, labels map[string]string) {
	c.t.Helper()
	c.Post("/api/v1/namespaces", map[string]any{"metadata": map[string]any{"name": name, "labels": labels}})
	role, err := os.ReadFile(filepath.Join(vmtest.Checkout(c.t), "packaging/rbac.yaml"))
	must(c.t, err)
	rbac := "/apis/rbac.authorization.k8s.io/v1/namespaces/" + name
	c.Post(rbac+"/roles", string(role))
	c.Post(rbac+"/rolebindings",
		`{metadata: {name: kosa8}, roleRef: {kind: Role, name: kosa8}, subjects: [{kind: User, name: user}]}`)
	Until(c.t, "the namespace has its account", func() bool {
		return c.Get("/api/v1/namespaces/"+name+"/serviceaccounts/default", new(any))
	})
}

// Post creates an object, which a string gives in YAML, as the administrator.
func (c *ControlPlane) Post(path string, object any) { c.t.Helper(); c.Send("POST", path, object) }

// Send is Post with any method.
func (c *ControlPlane) Send(method, path string, object any) {
	c.t.Helper()
	body, err := json.Marshal(object)
	if text, isYAML := object.(string); isYAML {
		body, err = yaml.YAMLToJSON([]byte(text))
	}
	must(c.t, err)
	if status, answer := c.request(method, path, body); status/100 != 2 {
		c.t.Fatalf("%s %s: %d %s", method, path, status, answer)
	}
}

// Get reads an object or a list as the administrator, and says whether it exists.
func (c *ControlPlane) Get(path string, into any) bool {
	c.t.Helper()
	status, answer := c.request("GET", path, nil)
	if status != http.StatusOK && status != http.StatusNotFound {
		c.t.Fatalf("GET %s: %d %s", path, status, answer)
	}
	return status == http.StatusOK && json.Unmarshal(answer, into) == nil
}

// Left counts the Jobs, pods and Secrets of a namespace.
func (c *ControlPlane) Left(namespace string) (count int) {
	c.t.Helper()
	for _, path := range []string{"/apis/batch/v1/namespaces/%s/jobs", "/api/v1/namespaces/%s/pods",
		"/api/v1/namespaces/%s/secrets"} {
		var list struct{ Items []any }
		c.Get(fmt.Sprintf(path, namespace), &list)
		count += len(list.Items)
	}
	return count
}

func (c *ControlPlane) request(method, path string, body []byte) (status int, answer []byte) {
	request, err := http.NewRequestWithContext(c.t.Context(), method, "https://127.0.0.1:"+c.port+path,
		bytes.NewReader(body))
	must(c.t, err)
	if request.Header.Set("Content-Type", "application/json"); method == "PATCH" {
		request.Header.Set("Content-Type", "application/merge-patch+json")
	}
	response, err := c.client.Do(request)
	if err != nil {
		return 0, []byte(err.Error())
	}
	defer response.Body.Close()
	answer, _ = io.ReadAll(response.Body) // what is cut short does not parse
	return response.StatusCode, answer
}

// Until waits for something that the cluster does in its own time.
func Until(t testing.TB, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(10 * time.Minute); !done(); time.Sleep(200 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

func freePort(t testing.TB) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	defer listener.Close()
	return strconv.Itoa(listener.Addr().(*net.TCPAddr).Port)
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
