package compat

import (
	"go/ast"
	"go/importer"
	"go/parser"
	"go/token"
	"go/types"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/exp/apidiff"
)

func TestGoAPI(t *testing.T) {
	watchSource(t)
	released := publicPackages(t, releaseTree(t))
	if !slices.ContainsFunc(released, func(p *types.Package) bool { return p.Scope().Len() > 0 }) {
		t.Fatalf("the release seems to export nothing from %v", released)
	}
	for _, change := range incompatibleChanges(released, publicPackages(t, checkout)) {
		t.Error(change)
	}
}

// The examples become a module of their own, as they would in a user's hands.
func TestReleasedGoExamplesBuild(t *testing.T) {
	watchSource(t)
	tree, project := releaseTree(t), t.TempDir()
	must(t, os.CopyFS(project, os.DirFS(filepath.Join(tree, "examples"))))
	for _, name := range []string{"go.mod", "go.sum"} {
		text, err := os.ReadFile(filepath.Join(tree, name))
		must(t, err)
		must(t, os.WriteFile(filepath.Join(project, name), text, 0o644))
	}
	output(t, tool(project, "go", "mod", "edit", "-module=example.com/user",
		"-require="+module+"@v0.0.0", "-replace="+module+"="+checkout))
	// With -o, go build fails unless there is a program to build.
	output(t, tool(project, "go", "build", "-mod=mod", "-o", t.TempDir(), "./..."))
}

// publicPackages loads every package of a tree that another module can import.
func publicPackages(t *testing.T, tree string) (public []*types.Package) {
	t.Helper()
	const importable = `{{if and .GoFiles (ne .Name "main")}}{{.ImportPath}}{{end}}`
	libraries := output(t, tool(tree, "go", "list", "-f", importable, "./..."))
	paths := slices.DeleteFunc(strings.Fields(libraries), isInternal)
	list := tool(tree, "go", append([]string{"list", "-export", "-deps", "-json=ImportPath,Export"}, paths...)...)
	exports := map[string]string{}
	for _, text := range strings.SplitAfter(strings.TrimSpace(output(t, list)), "\n}") {
		if text != "" {
			listed := decode[struct{ ImportPath, Export string }](t, text)
			exports[listed.ImportPath] = listed.Export
		}
	}
	compiled := importer.ForCompiler(token.NewFileSet(), "gc", func(path string) (io.ReadCloser, error) {
		return os.Open(exports[path])
	})
	for _, path := range paths {
		pkg, err := compiled.Import(path)
		must(t, err)
		public = append(public, pkg)
	}
	return public
}

func isInternal(path string) bool { return slices.Contains(strings.Split(path, "/"), "internal") }

// exportMark starts each merged name, since apidiff reads only names that start with a capital.
const exportMark = "X·"

func incompatibleChanges(released, current []*types.Package) (changes []string) {
	tidy := strings.NewReplacer(module+"."+exportMark, "", exportMark, "")
	for _, change := range apidiff.Changes(merge(released), merge(current)).Changes {
		if !change.Compatible {
			changes = append(changes, tidy.Replace(change.Message))
		}
	}
	return changes
}

// merge makes one package of a module's API, and spoils its arguments. apidiff knows a type from another package only
// by its path and name: it would refuse a move behind an alias, and miss any change there. So every type of the module
// is declared anew in the merged package, where apidiff compares fields and methods.
func merge(public []*types.Package) *types.Package {
	merged := types.NewPackage(module, "kosa8")
	nameOf := func(pkg *types.Package, name string) string {
		return exportMark + strings.TrimPrefix(pkg.Path(), module+"/") + "." + name
	}
	seen := map[*types.Package]bool{}
	var adoptTypes func(pkg *types.Package)
	adoptTypes = func(pkg *types.Package) {
		if seen[pkg] || !strings.HasPrefix(pkg.Path()+"/", module+"/") {
			return
		}
		seen[pkg] = true
		for _, name := range pkg.Scope().Names() {
			if declared, ok := pkg.Scope().Lookup(name).(*types.TypeName); ok {
				*declared = *types.NewTypeName(token.NoPos, merged, nameOf(pkg, name), declared.Type())
			}
		}
		for _, imported := range pkg.Imports() {
			adoptTypes(imported)
		}
	}
	for _, pkg := range public {
		adoptTypes(pkg)
		for _, name := range pkg.Scope().Names() {
			if token.IsExported(name) {
				merged.Scope().Insert(redeclare(pkg.Scope().Lookup(name), merged, nameOf(pkg, name)))
			}
		}
	}
	return merged
}

func redeclare(object types.Object, in *types.Package, name string) types.Object {
	switch object := object.(type) {
	case *types.Const:
		return types.NewConst(token.NoPos, in, name, object.Type(), object.Val())
	case *types.Var:
		return types.NewVar(token.NoPos, in, name, object.Type())
	case *types.Func:
		return types.NewFunc(token.NoPos, in, name, object.Signature())
	}
	return object // a type, which is there already
}

func TestGoAPIGuardSeesThroughAliases(t *testing.T) {
	const (
		shared = `type Port struct{ Host int }; type Info struct{ Name string; Ports []Port }
			func (Info) Age(unit int) int { return 0 };`
		calls   = `func List() []Info { return nil };`
		aliases = `import "` + module + `/internal/leaf"; type Port = leaf.Port; type Info = leaf.Info;`
	)
	for _, c := range []struct{ name, from, to, want string }{
		{"a move", "", "", ""},
		{"a new field", "Host int", "Host, Guest int", ""},
		{"a removed field", "Host int", "", "box.Port.Host: removed"},
		{"a field's type", "Name string", "Name []byte", "box.Info.Name: changed from string to []byte"},
		{"a removed method", "Age(", "age(", "Age: removed"},
		{"a signature", "unit int", "unit string", "Age: changed from func(int) int to func(string) int"},
	} {
		t.Run(c.name, func(t *testing.T) {
			released := typeCheck(t, "box", shared+calls, nil)
			leaf := typeCheck(t, "internal/leaf", strings.Replace(shared, c.from, c.to, 1), nil)
			added := typeCheck(t, "added", "var V int", nil)
			current := []*types.Package{typeCheck(t, "box", aliases+calls, leaf), added}
			got := strings.Join(incompatibleChanges([]*types.Package{released}, current), "\n")
			if !strings.Contains(got, c.want) || c.want == "" && got != "" {
				t.Errorf("got %q, want %q", got, c.want)
			}
		})
	}
}

type onlyImport struct{ pkg *types.Package }

func (i onlyImport) Import(string) (*types.Package, error) { return i.pkg, nil }

func typeCheck(t *testing.T, path, source string, imported *types.Package) *types.Package {
	t.Helper()
	files := token.NewFileSet()
	file, err := parser.ParseFile(files, path, "package "+filepath.Base(path)+";"+source, 0)
	must(t, err)
	pkg, err := (&types.Config{Importer: onlyImport{imported}}).Check(module+"/"+path, files, []*ast.File{file}, nil)
	must(t, err)
	return pkg
}
