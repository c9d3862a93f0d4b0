package compat

import (
	"fmt"
	"slices"
	"strings"
	"testing"
)

// A node is an object in a JSON Schema or an OpenAPI document. One that is missing is nil.
type node map[string]any

func asNode(value any) node {
	if n, ok := value.(node); ok { // YAML's decoder hands the outer map's type down
		return n
	}
	n, _ := value.(map[string]any)
	return n
}

func (n node) at(path ...string) node {
	for _, key := range path {
		n = asNode(n[key])
	}
	return n
}

// list returns a value, or a list of them, as text.
func (n node) list(key string) (items []string) {
	values, isList := n[key].([]any)
	if !isList && n[key] != nil {
		values = []any{n[key]}
	}
	for _, value := range values {
		items = append(items, fmt.Sprint(value))
	}
	return items
}

// resolve follows references, so that a schema's name is free to change. It also returns the types that are allowed.
func (n node) resolve(root node) (_ node, types []string) {
	if ref, ok := n["$ref"].(string); ok {
		return root.at(strings.Split(ref, "/")[1:]...).resolve(root)
	}
	if choices, ok := n["anyOf"].([]any); ok {
		for _, choice := range slices.Backward(choices) { // null comes last
			var more []string
			n, more = asNode(choice).resolve(root)
			types = append(types, more...)
		}
		return n, types
	}
	return n, n.list("type")
}

// A direction says who writes a value. Today's code may accept more than the release did, and must promise no less.
type direction bool

const (
	fromUser direction = true
	toUser   direction = false
)

// A comparison holds the two documents in which references are looked up.
type comparison struct {
	report            func(format string, args ...any)
	released, current node
}

func (c comparison) schemas(where string, d direction, was, is node) {
	if was == nil {
		return
	}
	was, oldTypes := was.resolve(c.released)
	is, newTypes := is.resolve(c.current)
	if is == nil {
		c.report("%s is gone", where)
		return
	}
	narrow, wide := oldTypes, newTypes
	if d == toUser {
		narrow, wide = wide, narrow
	}
	reencoded := was["format"] != is["format"] || was["contentEncoding"] != is["contentEncoding"]
	if len(missing(narrow, wide)) > 0 || reencoded {
		c.report("%s has changed its type or encoding: it was %v, and is %v", where, oldTypes, newTypes)
	}
	if d == fromUser {
		for _, key := range missing(is.list("required"), was.list("required")) {
			c.report("%s.%s is now required", where, key)
		}
		if lost := missing(was.list("enum"), is.list("enum")); is["enum"] != nil && len(lost) > 0 {
			c.report("%s no longer takes %q", where, lost)
		}
	} else {
		for _, key := range missing(was.list("required"), is.list("required")) {
			if is.at("properties", key) != nil {
				c.report("%s.%s may now be left out", where, key)
			}
		}
	}
	for _, key := range sortedKeys(was.at("properties")) {
		c.schemas(where+"."+key, d, was.at("properties", key), is.at("properties", key))
	}
	c.schemas(where+"[]", d, was.at("items"), is.at("items"))
	c.schemas(where+".*", d, was.at("additionalProperties"), is.at("additionalProperties"))
}

// missing returns those of wanted that are not in found.
func missing(wanted, found []string) []string {
	return slices.DeleteFunc(slices.Clone(wanted), func(item string) bool { return slices.Contains(found, item) })
}

func TestSchemaGuard(t *testing.T) {
	const released = `{"type": "array", "items": {"properties": {"a": {"type": "string"}}, "required": ["a"]}}`
	for _, c := range []struct {
		direction
		from, to, want string
	}{
		{fromUser, `{"a":`, `{"b": {}, "a":`, ""},
		{toUser, `{"a":`, `{"b":`, "x[].a is gone"},
		{fromUser, `["a"]`, `["a", "b"]`, "x[].b is now required"},
		{fromUser, `["a"]`, `[]`, ""},
		{toUser, `["a"]`, `[]`, "x[].a may now be left out"},
		{fromUser, `"string"`, `["string", "null"]`, ""},
		{toUser, `"string"`, `["string", "null"]`, "x[].a has changed its type"},
		{fromUser, `"string"`, `"integer"`, "x[].a has changed its type"},
	} {
		got, current := "", strings.Replace(released, c.from, c.to, 1)
		comparison{report: func(format string, args ...any) { got += fmt.Sprintf(format, args...) }}.
			schemas("x", c.direction, decode[node](t, released), decode[node](t, current))
		if !strings.HasPrefix(got, c.want) || c.want == "" && got != "" {
			t.Errorf("%s to %s: got %q, want %q", c.from, c.to, got, c.want)
		}
	}
}
