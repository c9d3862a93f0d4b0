package mcp

import (
	"net"
	"net/http"
	"net/http/httptest"
	"strconv"
	"sync/atomic"
	"testing"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

func TestAnImageReachesAHostPortOnlyIfAllowed(t *testing.T) {
	var connections atomic.Int32
	registry := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path != "/v2/" {
			http.NotFound(w, r)
		}
	}))
	registry.Config.ConnState = func(net.Conn, http.ConnState) { connections.Add(1) }
	registry.Start()
	defer registry.Close()
	port := registry.Listener.Addr().(*net.TCPAddr).Port
	host := "127.0.0.1:" + strconv.Itoa(port)
	c := newClient(t)
	pull := func(from string, options Options, want fault.Code) {
		guarded := client.RegistryOptions{PublicOnly: (&grants{Options: options}).guards(from + "/x")}
		if _, err := c.PullImage(t.Context(), from+"/x", guarded); fault.CodeOf(err) != want {
			t.Errorf("%s with %+v gave %v", from, options, err)
		}
	}
	pull(host, Options{Registries: []string{"127.0.0.1"}}, fault.Forbidden)
	pull("localhost:"+strconv.Itoa(port), Options{}, fault.Forbidden)
	if connections.Load() > 0 {
		t.Error("the port was reached")
	}
	pull(host, Options{Registries: []string{host}}, fault.NotFound)
	pull(host, Options{HostPorts: []int{port}}, fault.NotFound)
}

func TestAFixedEgressPolicyCannotBeChanged(t *testing.T) {
	checkRefusals(t, connect(t, Options{EgressAllow: []string{"pypi.org"}}), []refusal{
		{"create", arguments{"egress": "any"}, fault.Forbidden},
		{"create", arguments{"egress_allow": []string{"example.com"}}, fault.Forbidden},
		{"create", arguments{"egress": "deny"}, fault.Unavailable},
	})
	closed := &grants{Options: Options{Egress: "deny", EgressAllow: []string{"pypi.org"}}}
	open := &grants{Options: Options{Egress: "any"}}
	if !closed.covers("deny", nil) || !closed.covers("deny", []string{"pypi.org"}) || closed.covers("any", nil) ||
		closed.covers("deny", []string{"example.com"}) ||
		!open.covers("deny", []string{"example.com"}) || open.covers("any", []string{"10.0.0.0/8"}) {
		t.Error("a sandbox's rules were misjudged")
	}
}
