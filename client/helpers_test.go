package client_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/internal/frontend/daemon"
)

const (
	testToken = "correct-horse-battery-staple"
	// waitTimeout bounds a wait for something that must happen.
	waitTimeout = 90 * time.Second
)

// roles are what the test binary does when it is run as another program, by its first argument.
var roles = map[string]func(args []string) error{
	"daemon": func(args []string) error {
		options := daemon.Options{Token: os.Getenv("KOSA8_TOKEN"), Bundle: "no-bundle"}
		if len(args) == 3 && args[1] == "--listen" {
			options.Listen = args[2]
		}
		return daemon.Run(context.Background(), options)
	},
}

func TestMain(m *testing.M) {
	if len(os.Args) > 1 && roles[os.Args[1]] != nil {
		if err := roles[os.Args[1]](os.Args[2:]); err != nil {
			fmt.Fprintln(os.Stderr, "kosa8:", err)
			os.Exit(1)
		}
		return
	}
	for _, name := range []string{"KOSA8_HOST", "KOSA8_TOKEN", "KOSA8_CA_CERT", "KOSA8_BIN"} {
		os.Unsetenv(name)
	}
	// No test may meet the user's own logins.
	docker, err := os.MkdirTemp("", "docker-")
	if err = errors.Join(
		err,
		os.WriteFile(filepath.Join(docker, "config.json"), []byte("{}"), 0o600),
		os.Setenv("DOCKER_CONFIG", docker),
	); err != nil {
		panic(err)
	}
	defer os.RemoveAll(docker)
	m.Run()
}

// serve runs a daemon in this process. Without a bundle it makes no machine, on any host.
func serve(t testing.TB, options daemon.Options) *client.Client {
	t.Helper()
	if options.Home == "" {
		options.Home = t.TempDir()
	}
	if options.Bundle == "" {
		options.Bundle = "no-bundle"
	}
	ctx, cancel := context.WithCancel(context.Background())
	ready, ended := make(chan error, 2), make(chan struct{})
	options.Ready = func() { ready <- nil }
	go func() {
		defer close(ended)
		ready <- daemon.Run(ctx, options)
	}()
	t.Cleanup(func() { cancel(); <-ended })
	must(t, <-ready)
	return get(client.New(client.Options{Home: options.Home, NoStart: true}))(t)
}

// refused checks an error's type, code and text.
func refused(t testing.TB, err error, code, text string) {
	t.Helper()
	typed, ok := errors.AsType[*client.Error](err)
	if !ok || typed.Code != code || client.ErrorCode(err) != code || !strings.Contains(typed.Message, text) {
		t.Errorf("got %T %v (%s); want the code %s and %q", err, err, client.ErrorCode(err), code, text)
	}
}

func second[T any](_ T, err error) error { return err }

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func get[T any](value T, err error) func(testing.TB) T {
	return func(t testing.TB) T {
		t.Helper()
		must(t, err)
		return value
	}
}

func eventually(t testing.TB, what string, happened func() bool) {
	t.Helper()
	for end := time.Now().Add(waitTimeout); !happened(); time.Sleep(20 * time.Millisecond) {
		if time.Now().After(end) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

// A transcript is a writer that can be read meanwhile.
type transcript struct {
	mu     sync.Mutex
	text   strings.Builder
	closed bool
}

func (w *transcript) Write(p []byte) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.text.Write(p)
}

func (w *transcript) Close() error {
	w.closed = true
	return nil
}

func (w *transcript) String() string {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.text.String()
}

func (w *transcript) await(t testing.TB, text string) {
	t.Helper()
	eventually(t, fmt.Sprintf("the output has %q", text), func() bool { return strings.Contains(w.String(), text) })
}

var errBroken = errors.New("broken on purpose")

type broken struct{}

func (broken) Read([]byte) (int, error)  { return 0, errBroken }
func (broken) Write([]byte) (int, error) { return 0, errBroken }

// endless counts what is read from it.
type endless struct {
	mu    sync.Mutex
	count int
}

func (e *endless) Read(p []byte) (int, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.count += len(p)
	return len(p), nil
}

func (e *endless) read() int {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.count
}
