package wire

import (
	"bytes"
	"cmp"
	"encoding/json"
	"flag"
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"io/fs"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"go.yaml.in/yaml/v3"

	"github.com/kosa8-vmm/kosa8/internal/api/types"
)

const openAPIFile = "../../../api/openapi.yaml"

var update = flag.Bool("update", false, "rewrite the OpenAPI file from the routes and types")

type object = map[string]any

// TestOpenAPI holds the file to the routes and types in all but its descriptions, which come from comments.
func TestOpenAPI(t *testing.T) {
	var made bytes.Buffer
	encoder := yaml.NewEncoder(&made)
	encoder.SetIndent(2)
	if err := encoder.Encode(describeAPI(t)); err != nil {
		t.Fatal(err)
	}
	if *update {
		const header = "# Made from the routes and types by: go test ./internal/api/wire -run OpenAPI -update\n"
		if err := os.WriteFile(openAPIFile, append([]byte(header), made.Bytes()...), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	stored, err := os.ReadFile(openAPIFile)
	if err != nil {
		t.Fatal(err)
	}
	want, got := facts(t, made.Bytes()), facts(t, stored)
	for _, fact := range want {
		if !slices.Contains(got, fact) {
			t.Errorf("the file lacks %s", fact)
		}
	}
	for _, fact := range got {
		if !slices.Contains(want, fact) {
			t.Errorf("the code lacks %s", fact)
		}
	}
	if t.Failed() {
		t.Log("if the change keeps older clients working, run: go test ./internal/api/wire -run OpenAPI -update")
	}
}

// facts flattens a document to one line for each value.
func facts(t *testing.T, document []byte) (lines []string) {
	var root any
	if err := yaml.Unmarshal(document, &root); err != nil {
		t.Fatal(err)
	}
	var walk func(path string, node any)
	walk = func(path string, node any) {
		children, ok := node.(object)
		if !ok || len(children) == 0 {
			lines = append(lines, fmt.Sprintf("%s: %v", path, node))
		}
		for key, child := range children {
			if key != "description" {
				walk(path+" "+key, child)
			}
		}
	}
	walk("", root)
	return lines
}

func describeAPI(t *testing.T) any {
	d := &describer{t: t, schemas: object{}, types: map[string]reflect.Type{}, comments: comments(t, ".", "../types")}
	content := func(of reflect.Type, input bool) object {
		return object{"application/json": object{"schema": d.schema(of, input)}}
	}
	paths := map[string]object{MetricsPath: {"get": object{
		"operationId": "metrics",
		"summary":     "Report Prometheus metrics",
		"responses": object{
			"200": object{
				"description": "The metrics",
				"content":     object{"text/plain": object{"schema": object{"type": "string"}}},
			},
		},
	}}}
	for _, route := range Routes {
		responses := object{"default": object{"$ref": "#/components/responses/Failure"}}
		operation := object{"operationId": route.ID, "summary": route.Summary, "responses": responses}
		var parameters []object
		if strings.Contains(route.Path, "{name}") {
			parameters = append(parameters, object{"$ref": "#/components/parameters/name"})
		}
		if route.Mode&Plain != 0 {
			responses["200"] = object{"description": "The result", "content": content(route.Result, false)}
			if route.Request != reflect.TypeFor[None]() {
				operation["requestBody"] = object{"content": content(route.Request, true)}
			}
		}
		if route.Mode&Stream != 0 {
			responses["101"] = object{"description": "Frames follow"}
			operation["x-stream"] = object{
				"request": d.schema(route.Request, true),
				"result":  d.schema(route.Result, false),
			}
			parameters = append(
				parameters,
				object{
					"name":     "Upgrade",
					"in":       "header",
					"required": route.Mode == Stream,
					"schema":   object{"const": Protocol},
				},
			)
		}
		if parameters != nil {
			operation["parameters"] = parameters
		}
		if paths[route.Path] == nil {
			paths[route.Path] = object{}
		}
		paths[route.Path][strings.ToLower(route.Method)] = operation
	}
	frames := object{}
	for kind, payload := range map[Kind]any{
		KindSignal: Signal{}, KindResize: types.TerminalSize{}, KindReply: Reply{}, KindFailure: Failure{},
		KindProgress: types.Progress{},
		KindEvent:    types.ExploreEvent{}, KindCallback: Callback{}, KindAbandon: Abandon{}, KindLog: LogHeader{},
	} {
		frames[string(rune(kind))] = d.schema(reflect.TypeOf(payload),
			kind == KindSignal || kind == KindResize || kind == KindReply)
	}
	return struct {
		OpenAPI    string `yaml:"openapi"`
		Info       object
		Security   []object
		Paths      map[string]object
		Frames     object `yaml:"x-frames"`
		Components object
	}{
		"3.1.0",
		object{
			"title":   "kosa8",
			"version": fmt.Sprint(API),
			"license": object{"name": "Apache-2.0", "identifier": "Apache-2.0"},
			"description": "The daemon's API. docs/api.md explains streams: x-stream gives a stream's first and " +
				"last frame, and x-frames the JSON in the others.",
		},
		[]object{{}, {"token": []string{}}},
		paths,
		frames,
		object{
			"schemas": d.schemas,
			"parameters": object{
				"name": object{"name": "name", "in": "path", "required": true, "schema": object{"type": "string"}},
			},
			"responses": object{
				"Failure": object{"description": "An error", "content": content(reflect.TypeFor[Failure](), false)},
			},
			"securitySchemes": object{
				"token": object{
					"type":        "http",
					"scheme":      "bearer",
					"description": "Needed on TCP, and not on the socket",
				},
			},
		},
	}
}

type describer struct {
	t        *testing.T
	schemas  object
	types    map[string]reflect.Type
	comments map[string]string // by package.Type and package.Type.Field
}

// schema marks fields as required only in output, since any may be left out of input.
func (d *describer) schema(of reflect.Type, input bool) object {
	switch of {
	case reflect.TypeFor[time.Time]():
		return object{"type": "string", "format": "date-time"}
	case reflect.TypeFor[json.RawMessage](), reflect.TypeFor[any]():
		return object{"type": []string{"null", "boolean", "number", "string", "array", "object"}}
	case reflect.TypeFor[[]byte]():
		return object{"type": "string", "contentEncoding": "base64"}
	case reflect.TypeFor[fs.FileMode]():
		return object{"type": "integer", "minimum": 0}
	case reflect.TypeFor[time.Duration]():
		d.t.Fatal("a time.Duration would travel as nanoseconds; use Millis")
	case reflect.TypeFor[types.Outcome](): // a client only passes on a whole one
		input = false
	}
	switch kind := of.Kind(); {
	case kind == reflect.Bool:
		return object{"type": "boolean"}
	case kind == reflect.String:
		return object{"type": "string"}
	case kind == reflect.Float64:
		return object{"type": "number"}
	case kind >= reflect.Int && kind <= reflect.Uint64:
		return object{"type": "integer"}
	case kind == reflect.Slice:
		return object{"type": "array", "items": d.schema(of.Elem(), input)}
	case kind == reflect.Pointer:
		return d.schema(of.Elem(), input)
	case kind != reflect.Struct:
		d.t.Fatalf("%v has no JSON form", of)
	}
	if known := d.types[of.Name()]; known != nil && known != of {
		d.t.Fatalf("%v and %v have one name", known, of)
	}
	// A type that travels both ways gets the looser form.
	if d.types[of.Name()] = of; d.schemas[of.Name()] == nil || input {
		schema := object{"type": "object", "description": d.comments[of.String()]}
		d.addFields(schema, of, input)
		d.schemas[of.Name()] = schema
	}
	return object{"$ref": "#/components/schemas/" + of.Name()}
}

func (d *describer) addFields(schema object, of reflect.Type, input bool) {
	for field := range of.Fields() {
		name, options, _ := strings.Cut(field.Tag.Get("json"), ",")
		switch {
		case name == "-" || !field.IsExported():
			continue
		case field.Anonymous:
			d.addFields(schema, field.Type, input)
			continue
		case name == "":
			d.t.Errorf("%v.%s has no JSON name", of, field.Name)
		}
		property := d.schema(field.Type, input)
		if field.Type.Kind() == reflect.Pointer && options == "" {
			property = object{"anyOf": []object{property, {"type": "null"}}}
		}
		if comment := cmp.Or(forClients[name], d.comments[of.String()+"."+field.Name]); comment != "" &&
			(input || forClients[name] == "") {
			property["description"] = comment
		}
		if schema["properties"] == nil {
			schema["properties"] = object{}
		}
		properties := schema["properties"].(object)
		if properties[name] != nil {
			d.t.Errorf("%v repeats the key %s", of, name)
		}
		properties[name] = property
		if required, _ := schema["required"].([]string); !input && options == "" {
			schema["required"] = append(required, name)
		}
	}
}

// forClients replaces the comments that hold only for a program that embeds package sandbox.
var forClients = map[string]string{
	"image": "A registry reference, a stored image's digest, or builtin. With exec and explore, " +
		"commands run in a new container from it.",
	"login": "By default the registry is asked anonymously.",
}

func comments(t *testing.T, dirs ...string) map[string]string {
	found := map[string]string{}
	oneLine := func(group *ast.CommentGroup) string { return strings.Join(strings.Fields(group.Text()), " ") }
	for _, dir := range dirs {
		paths, _ := filepath.Glob(filepath.Join(dir, "*.go"))
		for _, path := range slices.DeleteFunc(paths, func(path string) bool {
			return strings.HasSuffix(path, "_test.go")
		}) {
			file, err := parser.ParseFile(token.NewFileSet(), path, nil, parser.ParseComments)
			if err != nil {
				t.Fatal(err)
			}
			for _, declaration := range file.Decls {
				general, ok := declaration.(*ast.GenDecl)
				if !ok || general.Tok != token.TYPE {
					continue
				}
				spec := general.Specs[0].(*ast.TypeSpec)
				name := file.Name.Name + "." + spec.Name.Name
				found[name] = oneLine(general.Doc)
				if structure, ok := spec.Type.(*ast.StructType); ok {
					for _, field := range structure.Fields.List {
						for _, id := range field.Names {
							found[name+"."+id.Name] = oneLine(cmp.Or(field.Doc, field.Comment))
						}
					}
				}
			}
		}
	}
	return found
}
