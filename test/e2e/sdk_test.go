//go:build vm

package e2e

import (
	"crypto/tls"
	"encoding/pem"
	"fmt"
	"io"
	"net"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
)

// installSDKs builds the wheel and the tarball, and installs them in a project that is laid out as the checkout's
// sdk folder, with the SDKs' tests and the TypeScript examples but no SDK source.
var installSDKs = sync.OnceValues(func() (string, error) {
	project := filepath.Join(checkout, "build", "sdk-project")
	script := exec.Command("sh", "-euc", `
		packages=$(scripts/sdk build)
		wheel=$PWD/$(echo "$packages" | grep '\.whl$') tarball=$PWD/$(echo "$packages" | grep '\.tgz$')
		rm -rf "$1" && mkdir -p "$1/python" "$1/typescript"
		cp -R sdk/testdata "$1"
		cp -R sdk/python/tests "$1/python"
		cp -R sdk/typescript/test examples/typescript/*.json examples/typescript/*.ts "$1/typescript"
		python3 -m pip install -q --no-index --disable-pip-version-check --target "$1/python/site" "$wheel"
		test -f "$1/python/site/kosa8/py.typed"
		cd "$1/typescript"
		npm install --ignore-scripts --no-audit --no-fund --prefer-offline "$tarball"
		node_modules/.bin/tsc`, "sh", project)
	script.Dir = checkout
	if output, err := script.CombinedOutput(); err != nil {
		return "", fmt.Errorf("%w\n%s", err, output)
	}
	return project, nil
})

// sdkCommand prepares python3 or node, to run where it finds the installed SDK.
func sdkCommand(t *testing.T, program string, args ...string) *exec.Cmd {
	t.Helper()
	project, err := installSDKs()
	if err != nil {
		t.Fatal(err)
	}
	cmd := command(t, program, args...)
	cmd.Dir = filepath.Join(project, map[string]string{"python3": "python/tests", "node": "typescript"}[program])
	cmd.Env = append(cmd.Env, "PYTHONPATH="+filepath.Join(project, "python", "site"))
	return cmd
}

func mustRun(t *testing.T, cmd *exec.Cmd) result {
	t.Helper()
	r := run(t, cmd)
	if r.code != 0 {
		t.Fatalf("%s: status %d\n%s%s", cmd, r.code, r.stdout, r.stderr)
	}
	return r
}

// overTLS puts the daemon behind TLS, and returns the variables that lead there. The examples use its socket.
func overTLS(t *testing.T) []string {
	socket := filepath.Join(daemonHome(t), "daemon.sock")
	certified := httptest.NewTLSServer(nil)
	certified.Close()
	authority := filepath.Join(t.TempDir(), "ca.pem")
	if err := os.WriteFile(
		authority,
		pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certified.Certificate().Raw}),
		0o600,
	); err != nil {
		t.Fatal(err)
	}
	listener, err := tls.Listen("tcp", "127.0.0.1:0", certified.TLS)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { listener.Close() })
	relay := func(outside net.Conn) {
		defer outside.Close()
		inside, err := net.Dial("unix", socket)
		if err != nil {
			return
		}
		go func() { _, _ = io.Copy(inside, outside); inside.Close() }()
		_, _ = io.Copy(outside, inside)
	}
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go relay(conn)
		}
	}()
	return []string{
		"KOSA8_HOST=https://" + listener.Addr().String(),
		"KOSA8_TOKEN=unchecked-on-a-socket",
		"KOSA8_CA_CERT=" + authority,
	}
}

func runSDKSuite(t *testing.T, ran string, program string, args ...string) {
	cmd := sdkCommand(t, program, args...)
	cmd.Env = append(append(cmd.Env, overTLS(t)...),
		"KOSA8_TEST_NAME="+uniqueName(t),
		"KOSA8_TEST_IMAGE=oci-archive:"+filepath.Join(checkout, "build", "share", "kosa8", "guest", "builtin.tar"),
		fmt.Sprint("KOSA8_TEST_PORT=", theDaemon(t).publishPort))
	r := mustRun(t, cmd)
	if !strings.Contains(r.stdout+r.stderr, ran) {
		t.Fatalf("the guest's tests did not run:\n%s%s", r.stdout, r.stderr)
	}
	t.Log(r.stdout, r.stderr)
}

func TestSDKPython(t *testing.T) {
	runSDKSuite(t, "test_guest.Guest", "python3", "-W", "error", "-m", "unittest", "-v")
}

func TestSDKTypeScript(t *testing.T) {
	runSDKSuite(t, "a guest", "node", "--test", "test/protocol.test.js", "test/guest.test.js")
}

// This daemon runs no guest, so it needs no lab.
func TestSDKToken(t *testing.T) {
	port, _, err := twoFreePorts()
	if err != nil {
		t.Fatal(err)
	}
	const token = "a-token-that-is-long-enough"
	address := fmt.Sprint("127.0.0.1:", port)
	server := command(t, "kosa8", "daemon", "run", "--listen", address)
	server.Env = append(server.Env, "KOSA8_HOME="+t.TempDir(), "KOSA8_TOKEN="+token)
	if err := server.Start(); err != nil {
		t.Fatal(err)
	}
	defer func() { _, _ = server.Process.Kill(), server.Wait() }()
	eventually(t, "the daemon to listen", func() bool {
		conn, err := net.Dial("tcp", address)
		return err == nil && conn.Close() == nil
	})
	for given, want := range map[string]string{token: "not_found", "wrong": "unauthorized", "": "unauthorized"} {
		for _, cmd := range []*exec.Cmd{
			sdkCommand(t, "python3", "-c",
				"import kosa8\ntry: kosa8.Sandbox.get('missing')\nexcept kosa8.Kosa8Error as e: print(e.code)"),
			sdkCommand(t, "node", "-e",
				"import('kosa8').then((k) => k.Sandbox.get('missing')).catch((e) => console.log(e.code))"),
		} {
			cmd.Env = append(cmd.Env, "KOSA8_HOST="+address, "KOSA8_TOKEN="+given)
			if got := mustRun(t, cmd).stdout; got != want+"\n" {
				t.Errorf("%s with the token %q: got %q, want %s", cmd.Path, given, got, want)
			}
		}
	}
}
