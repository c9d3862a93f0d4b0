package compat

import (
	"context"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"
)

// openAPI reads a tree's description of its API, which a test beside the routes holds to the code.
func openAPI(t *testing.T, tree string) (document node) {
	t.Helper()
	text, err := os.ReadFile(filepath.Join(tree, "api", "openapi.yaml"))
	must(t, err)
	must(t, yaml.Unmarshal(text, &document))
	if len(document.at("paths")) == 0 || len(document.at("x-frames")) == 0 {
		t.Fatalf("%s describes no routes, or no frames", tree)
	}
	return document
}

func TestRoutesAndTheirKeys(t *testing.T) {
	c := comparison{t.Errorf, openAPI(t, releaseTree(t)), openAPI(t, checkout)}
	body := func(n node) node { return n.at("content", "application/json", "schema") }
	for _, path := range sortedKeys(c.released.at("paths")) {
		for _, method := range sortedKeys(c.released.at("paths", path)) {
			route := strings.ToUpper(method) + " " + path
			was, is := c.released.at("paths", path, method), c.current.at("paths", path, method)
			if is == nil {
				t.Errorf("%s is gone", route)
				continue
			}
			c.schemas(route+": request", fromUser, body(was.at("requestBody")), body(is.at("requestBody")))
			c.schemas(route+": result", toUser, body(was.at("responses", "200")), body(is.at("responses", "200")))
			c.schemas(route+": stream's request", fromUser, was.at("x-stream", "request"), is.at("x-stream", "request"))
			c.schemas(route+": stream's result", toUser, was.at("x-stream", "result"), is.at("x-stream", "result"))
		}
	}
	failure := func(document node) node { return body(document.at("components", "responses", "Failure")) }
	c.schemas("a failure", toUser, failure(c.released), failure(c.current))
	for _, kind := range sortedKeys(c.released.at("x-frames")) {
		was, _ := c.released.at("x-frames", kind).resolve(c.released)
		// Only what the daemon sends has required keys.
		c.schemas("frame "+kind, direction(was["required"] == nil), was, c.current.at("x-frames", kind))
	}
}

func TestTodaysDaemonServesEveryReleasedRoute(t *testing.T) {
	u := newUser(t, today(t))
	u.startDaemon(t)
	client := http.Client{Timeout: commandTimeout, Transport: &http.Transport{
		DisableKeepAlives: true,
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", filepath.Join(u.home, "daemon.sock"))
		},
	}}
	// A body that is cut short keeps a route from doing anything.
	served := func(method, path string) bool {
		url := "http://localhost" + strings.ReplaceAll(path, "{name}", "missing")
		request, err := http.NewRequest(strings.ToUpper(method), url, strings.NewReader("{"))
		must(t, err)
		response, err := client.Do(request)
		must(t, err)
		defer response.Body.Close()
		text, err := io.ReadAll(response.Body)
		must(t, err)
		return response.StatusCode != http.StatusNotFound ||
			decode[node](t, string(text)).at("error")["code"] != "incompatible"
	}
	if served("get", "/v1/never-released") {
		t.Fatal("even a route that does not exist passes for served")
	}
	paths := openAPI(t, releaseTree(t)).at("paths")
	delete(paths, "/v1/stop") // it would end the daemon; TestUpgrade has the release call it
	for _, path := range sortedKeys(paths) {
		for method := range paths.at(path) {
			if !served(method, path) {
				t.Errorf("the daemon has no route %s %s", strings.ToUpper(method), path)
			}
		}
	}
}
