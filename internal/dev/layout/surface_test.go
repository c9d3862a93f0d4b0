package layout

import (
	"flag"
	"go/importer"
	"go/token"
	"go/types"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
)

var update = flag.Bool("update", false, "rewrite the list of public names")

const surfaceFile = "testdata/surface.txt"

// Whatever another module can name has to keep working, so each such name is written down on purpose.
func TestPublicSurface(t *testing.T) {
	got := surfaceOf(publicPackages(t)).names
	if *update {
		if err := os.WriteFile(surfaceFile, []byte(strings.Join(got, "\n")+"\n"), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	listed, err := os.ReadFile(surfaceFile)
	if err != nil {
		t.Fatal(err)
	}
	want := strings.Fields(string(listed))
	for _, name := range got {
		if !slices.Contains(want, name) {
			t.Errorf("%s is new. If it is to be promised for good, run go test ./internal/dev/layout -update", name)
		}
	}
	for _, name := range want {
		if !slices.Contains(got, name) {
			t.Errorf("%s is gone", name)
		}
	}
}

func TestPublicSignaturesCanBeNamed(t *testing.T) {
	// Released, and meant only for this module's back ends. It also shows that the search finds such types.
	want := []string{"cow.Memory.Mapping uses internal/machine/space.Mapping"}
	if got := surfaceOf(publicPackages(t)).unnameable; !slices.Equal(got, want) {
		t.Errorf("another module cannot name these types:\n%s\nwant only %q", strings.Join(got, "\n"), want)
	}
}

// publicPackages loads every package that another module can import.
func publicPackages(t *testing.T) (public []*types.Package) {
	t.Helper()
	goList := func(args ...string) []string {
		list := exec.CommandContext(t.Context(), "go", append([]string{"list"}, args...)...)
		list.Dir, list.Stderr = root, os.Stderr
		output, err := list.Output()
		if err != nil {
			t.Fatal(err)
		}
		return strings.FieldsFunc(string(output), func(r rune) bool { return r == '\n' })
	}
	const importable = `{{if and .GoFiles (ne .Name "main")}}{{.ImportPath}}{{end}}`
	paths := slices.DeleteFunc(
		goList(append([]string{"-f", importable}, sourceFolders(t)...)...),
		func(path string) bool {
			return slices.Contains(strings.Split(path, "/"), "internal")
		},
	)
	exports := goList(append([]string{"-export", "-f", "{{.ImportPath}}\n{{.Export}}"}, paths...)...)
	compiled := importer.ForCompiler(token.NewFileSet(), "gc", func(path string) (io.ReadCloser, error) {
		return os.Open(exports[slices.Index(exports, path)+1])
	})
	for _, path := range paths {
		pkg, err := compiled.Import(path)
		if err != nil {
			t.Fatal(err)
		}
		public = append(public, pkg)
	}
	return public
}

type surface struct {
	names, unnameable []string
	nameable          map[types.Type]bool
}

// surfaceOf looks through aliases and embedding, since what they show is promised too.
func surfaceOf(public []*types.Package) *surface {
	s := &surface{nameable: map[types.Type]bool{}}
	var exported []types.Object
	for _, pkg := range public {
		for _, name := range pkg.Scope().Names() {
			if object := pkg.Scope().Lookup(name); object.Exported() {
				exported = append(exported, object)
				if _, isType := object.(*types.TypeName); isType {
					s.nameable[types.Unalias(object.Type())] = true
				}
			}
		}
	}
	for _, object := range exported {
		name := short(object.Pkg().Path()) + "." + object.Name()
		if _, isType := object.(*types.TypeName); !isType {
			s.add(name, object.Type())
			continue
		}
		s.add(name, object.Type().Underlying())
		s.addFields(name, object.Type())
		for _, receiver := range []types.Type{object.Type(), types.NewPointer(object.Type())} {
			for method := range types.NewMethodSet(receiver).Methods() {
				if method.Obj().Exported() {
					s.add(name+"."+method.Obj().Name(), method.Type())
				}
			}
		}
	}
	slices.Sort(s.names)
	slices.Sort(s.unnameable)
	s.names, s.unnameable = slices.Compact(s.names), slices.Compact(s.unnameable)
	return s
}

func (s *surface) addFields(name string, of types.Type) {
	if pointer, ok := of.Underlying().(*types.Pointer); ok {
		of = pointer.Elem()
	}
	if fields, ok := of.Underlying().(*types.Struct); ok {
		for field := range fields.Fields() {
			if field.Exported() {
				s.add(name+"."+field.Name(), field.Type())
			}
			if field.Embedded() {
				s.addFields(name, field.Type())
			}
		}
	}
}

func (s *surface) add(name string, of types.Type) {
	s.names = append(s.names, name)
	s.inspect(name, of)
}

func (s *surface) inspect(name string, of types.Type) {
	switch of := types.Unalias(of).(type) {
	case *types.Named:
		if pkg := of.Obj().Pkg(); pkg != nil && strings.HasPrefix(pkg.Path(), module) && !s.nameable[of.Origin()] {
			s.unnameable = append(s.unnameable, name+" uses "+short(of.String()))
		}
		for argument := range of.TypeArgs().Types() {
			s.inspect(name, argument)
		}
	case *types.Signature:
		for _, list := range []*types.Tuple{of.Params(), of.Results()} {
			for variable := range list.Variables() {
				s.inspect(name, variable.Type())
			}
		}
	case *types.Map:
		s.inspect(name, of.Key())
		s.inspect(name, of.Elem())
	case interface{ Elem() types.Type }:
		s.inspect(name, of.Elem())
	}
}
