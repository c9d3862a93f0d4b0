package compat

import (
	"testing"

	"github.com/modelcontextprotocol/go-sdk/mcp"
)

func TestMCPTools(t *testing.T) {
	released, current := mcpTools(t, release(t)), mcpTools(t, today(t))
	c := comparison{report: t.Errorf}
	for _, name := range sortedKeys(released) {
		was, is := released[name], current[name]
		if is == nil {
			t.Errorf("the tool %s is gone", name)
			continue
		}
		if asNode(was.InputSchema) == nil || asNode(was.OutputSchema) == nil {
			t.Fatalf("the schemas of the release's %s were not read", name)
		}
		c.schemas(name+": arguments", fromUser, asNode(was.InputSchema), asNode(is.InputSchema))
		c.schemas(name+": result", toUser, asNode(was.OutputSchema), asNode(is.OutputSchema))
	}
}

// mcpTools asks as an agent would.
func mcpTools(t *testing.T, v version) map[string]*mcp.Tool {
	t.Helper()
	u := newUser(t, v)
	u.startDaemon(t)
	server := &mcp.CommandTransport{Command: u.command(t, "kosa8", "mcp", "serve")}
	session, err := mcp.NewClient(&mcp.Implementation{Name: "compat"}, nil).Connect(t.Context(), server, nil)
	must(t, err)
	defer session.Close()
	tools := map[string]*mcp.Tool{}
	for tool, err := range session.Tools(t.Context(), nil) {
		must(t, err)
		tools[tool.Name] = tool
	}
	if len(tools) == 0 {
		t.Fatalf("%s offers no tools", v.name)
	}
	return tools
}
