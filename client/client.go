// Package client drives the kosa8 daemon, and starts it if need be. Its calls and types mirror those of package
// sandbox, which does the same work in the caller's own process.
//
//	c, err := client.New(client.Options{})
//	box, err := c.Create(ctx, "web", client.Config{Image: "node:22", Copy: []client.Copy{{Dir: "."}}})
//	candidates := []client.Candidate{{Command: "npm test"}, {Command: "npm test -- --babel"}}
//	result, err := box.Explore(ctx, candidates, client.ExploreOptions{})
//
// Host paths and registry logins are this process's: the client reads them and streams them to the daemon. Every
// method is safe for concurrent use, and every error is an *Error. Every mutex here is a leaf.
package client

import (
	"cmp"
	"context"
	"errors"
	"os"
	"sync"

	"github.com/kosa8-vmm/kosa8/internal/api/wire"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// Options configure a Client. The zero value is valid.
type Options struct {
	// Home is the folder of the local daemon. The default is $KOSA8_HOME, or else ~/.kosa8.
	Home string
	// Host is a daemon to use instead, which is never started: http://127.0.0.1:PORT, https://HOST:PORT or
	// unix:///PATH. Unless Home is set, the default is $KOSA8_HOST.
	Host   string
	Token  string // for a daemon on TCP; default $KOSA8_TOKEN
	CACert string // a PEM file of the authorities to trust instead of the system's; default $KOSA8_CA_CERT

	// Binary is the kosa8 program that runs the daemon. The default is $KOSA8_BIN, or else the one on PATH.
	Binary  string
	NoStart bool // fail with unavailable rather than start the daemon

	// Notice is called once if the daemon is of another release, with advice for the user. Calls go on working.
	Notice func(message string)
}

// A Client talks to one daemon. It holds a connection only during a call, so there is nothing to close.
type Client struct {
	options Options
	target  target
	noticed sync.Once
}

// New checks the options. It does not connect.
func New(options Options) (*Client, error) {
	if options.Home == "" {
		options.Host = cmp.Or(options.Host, os.Getenv("KOSA8_HOST"))
	}
	options.Token = cmp.Or(options.Token, os.Getenv("KOSA8_TOKEN"))
	options.CACert = cmp.Or(options.CACert, os.Getenv("KOSA8_CA_CERT"))
	target, err := findTarget(options)
	if err != nil {
		return nil, typed(err)
	}
	return &Client{options: options, target: target}, nil
}

// Status describes the daemon, and never starts it. If the local one is not running, that is not an error.
func (c *Client) Status(ctx context.Context) (Status, error) {
	status, err := call(ctx, c, wire.GetStatus, "", wire.None{})
	if errors.Is(err, errNotRunning) {
		return Status{Home: c.target.home}, nil
	}
	return status, err
}

// StartDaemon makes sure that the daemon is running. Any args are flags for `kosa8 daemon run`, and then it is an
// error if a daemon was running already.
func (c *Client) StartDaemon(ctx context.Context, args ...string) (Status, error) {
	started := false
	if c.target.home != "" {
		var err error
		if started, err = c.start(ctx, args); err != nil {
			return Status{}, typed(err)
		}
	}
	status, err := call(ctx, c, wire.GetStatus, "", wire.None{})
	if err == nil && len(args) > 0 && !started {
		err = fault.New(fault.WrongState,
			"the daemon is running already, so the flags had no effect; run `kosa8 daemon stop` first")
	}
	return status, typed(err)
}

// StopDaemon returns once the daemon has saved its sandboxes, which the next one resumes. It does nothing if the
// local daemon is not running.
func (c *Client) StopDaemon(ctx context.Context) error {
	socket, _ := os.Lstat(c.target.socket)
	_, err := call(ctx, c, wire.StopDaemon, "", wire.None{})
	if errors.Is(err, errNotRunning) {
		return nil
	}
	if err == nil && c.target.home != "" {
		awaitRemoval(ctx, c.target.socket, socket)
	}
	return err
}

// Check returns an error, with the remedy, unless the daemon's host can run Linux guests.
func (c *Client) Check(ctx context.Context) error {
	return only(call(ctx, c, wire.Check, "", wire.None{}))
}

// List describes every sandbox, oldest first.
func (c *Client) List(ctx context.Context) ([]Info, error) {
	return call(ctx, c, wire.List, "", wire.None{})
}

// Prune removes the images, templates and stored data that nothing uses.
func (c *Client) Prune(ctx context.Context, options PruneOptions) (PruneResult, error) {
	return call(ctx, c, wire.Prune, "", options)
}
