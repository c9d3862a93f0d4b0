//go:build vm

package cluster

import (
	"crypto/rand"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/kosa8-vmm/kosa8/internal/dev/testcert"
	"github.com/kosa8-vmm/kosa8/internal/dev/testimage"
)

// An api says whether it was sent its key. Pods reach it through a proxy that leads nowhere else.
type api struct{ key, proxyPort, certificate string }

func startAPI(t *testing.T) api {
	a := api{key: rand.Text(), certificate: filepath.Join(t.TempDir(), "api.pem")}
	server := testcert.Serve(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, "key is ", r.Header.Get("Key") == a.key)
	}), "api.example.com")
	proxy := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		far, err := net.Dial("tcp", server.Listener.Addr().String())
		if err != nil {
			return
		}
		defer far.Close()
		if near, _, err := http.NewResponseController(w).Hijack(); err == nil {
			fmt.Fprint(near, "HTTP/1.1 200 OK\r\n\r\n")
			go func() { _, _ = io.Copy(near, far); near.Close() }()
			_, _ = io.Copy(far, near)
		}
	}))
	t.Cleanup(proxy.Close)
	_, a.proxyPort, _ = net.SplitHostPort(proxy.Listener.Addr().String())
	if err := os.WriteFile(a.certificate, testcert.PEM(server), 0o644); err != nil {
		t.Fatal(err)
	}
	return a
}

// A server that was started before the snapshot trusts only the home's gateway.
const askingServer = `const ask = () => fetch("https://api.example.com/", {headers: {Key: process.env.KEY}})
require("http").createServer(async (_, w) => w.end(await (await ask()).text())).listen(80)`

func (a api) grantedSecrets(u user) {
	u.Env = append(u.Env, "KEY="+a.key)
	u.Run("secret", "set", "KEY", "--host", "api.example.com")
	u.create("agent", "512M", "--image", testimage.Node(u.t), "--secret", "KEY")
	defer u.Run("sandbox", "rm", "agent")
	u.Run("sandbox", "exec", "-d", "agent", "node", "-e", askingServer)
	u.shell("agent", "until grep -q ':0050 ' /proc/net/tcp6 /proc/net/tcp; do sleep 0.1; done")
	template := fmt.Sprintf(`spec:
  hostNetwork: true
  volumes: [{name: ca, hostPath: {path: %q}}]
  containers:
    - name: worker
      resources: {requests: {cpu: 100m}}
      volumeMounts: [{name: ca, mountPath: /ca.pem}]
      env: [{name: SSL_CERT_FILE, value: /ca.pem}, {name: HTTPS_PROXY, value: "http://127.0.0.1:%s"}]`,
		a.certificate, a.proxyPort)
	const ask = `node -e 'fetch("%s", {headers: {Key: process.env.KEY}}).then(r => r.text()).then(console.log)'`

	// The daemon is elsewhere, so the value comes from the variable, and the pod has an authority of its own.
	flags := []string{"--pods", "1", "--pod-template", u.write("proxied.yaml", template), "--json"}
	e := u.explore("agent", []string{fmt.Sprintf(ask, "https://api.example.com/"), "echo $KEY; false"}, flags...)
	if pod, _ := json.Marshal(u.runningPod(u.awaitBranches("running"), "0")); strings.Contains(string(pod), a.key) {
		u.t.Errorf("the secret is in the pod: %s", pod)
	}
	result, outcomes := u.result(e.ends(0), 2)
	if outcomes[0].Output != "key is true\n" || strings.Contains(outcomes[1].Output, a.key) {
		u.t.Errorf("got %+v", outcomes)
	}
	u.expect(u.Run("sandbox", "inspect", *result.Winner, "--json"), `"KEY"`)
	u.Run("sandbox", "rm", *result.Winner)

	// Beside the daemon, the value and the authority come from its home.
	result, outcomes = u.result(u.OnNode(fmt.Sprintf(`cat >$TMPDIR/pod.yaml <<'END'
%s
END
kosa8 explore agent %s --pod-template $TMPDIR/pod.yaml --json --pods 1 --variants-file - 2>/dev/null <<'END'
%s
false
END`, template, strings.Join(u.Flags, " "), fmt.Sprintf(ask, "http://127.0.0.1/"))), 2)
	u.expect(outcomes[0].Output, "key is true")
	u.Run("sandbox", "rm", *result.Winner)

	u.Env = u.Env[:len(u.Env)-1]
	e = u.explore("agent", []string{"true", "true"})
	e.ends(1)
	u.expect(e.stderr.String(), "set the variable KEY")
}
