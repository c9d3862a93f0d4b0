package client

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"

	"github.com/kosa8-vmm/kosa8/internal/api/wire"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/phase"
	"github.com/kosa8-vmm/kosa8/internal/base/termtext"
	"github.com/kosa8-vmm/kosa8/internal/base/version"
)

const readBuffer = 32 << 10

// call makes a plain call. The name goes in the route's path.
func call[Request, Result any](ctx context.Context, c *Client, route wire.Call[Request, Result],
	name string, request Request) (result Result, _ error) {
	body, err := encode(request)
	if err != nil {
		return result, typed(err)
	}
	x, err := c.exchange(ctx, route.Route, name, body)
	if err != nil {
		return result, typed(err)
	}
	defer x.conn.Close()
	err = decode(x.body, &result)
	return result, typed(err)
}

// encode refuses text that JSON would silently change.
func encode(request any) ([]byte, error) {
	body, err := json.Marshal(request)
	switch {
	case err != nil:
		return nil, fault.New(fault.Invalid, "%w", err)
	case len(body) > wire.MaxRequest:
		return nil, wire.TooLarge(wire.MaxRequest)
	// Marshal writes this escape only in place of bad bytes.
	case bytes.Contains(bytes.ReplaceAll(body, []byte(`\\`), nil), []byte(`\ufffd`)):
		return nil, fault.New(fault.Invalid, "names, paths, arguments and the environment must be valid UTF-8")
	}
	return body, nil
}

// decode ignores unknown fields, which a later daemon may add.
func decode(body []byte, value any) error {
	if err := json.Unmarshal(body, value); err != nil {
		return fault.New(fault.Incompatible, "cannot understand the daemon's answer: %w", err)
	}
	return nil
}

// An exchange is a request that the daemon has answered or upgraded. Its connection is still open.
type exchange struct {
	conn   net.Conn
	reader *bufio.Reader
	body   []byte
}

// exchange asks for an upgrade if body is nil. Each call has a connection of its own, so none meets one that a
// stopped daemon left, and closing it cancels just that call.
func (c *Client) exchange(ctx context.Context, route *wire.Route, name string, body []byte) (_ *exchange, err error) {
	request, err := c.request(route, name, body)
	if err != nil {
		return nil, err
	}
	if phase.Watched(ctx) {
		request.Header.Set(wire.PhaseHeader, "send")
	}
	conn, err := c.connect(ctx, route)
	if err != nil {
		return nil, err
	}
	stop := context.AfterFunc(ctx, func() { conn.Close() })
	defer func() {
		if interrupted := !stop(); interrupted && (err != nil || body == nil) {
			err = ctx.Err()
		}
		if err != nil {
			conn.Close()
		}
	}()

	// A daemon that refuses a request may not read all of it, and its answer says more than the failed write.
	unsent := request.Write(conn)
	x := &exchange{conn: conn, reader: bufio.NewReaderSize(conn, readBuffer)}
	response, err := http.ReadResponse(x.reader, request)
	for err == nil && response.StatusCode == http.StatusProcessing {
		response.Body.Close()
		phase.Begin(ctx, response.Header.Get(wire.PhaseHeader))
		response, err = http.ReadResponse(x.reader, request)
	}
	if err != nil {
		return nil, c.target.lost(ctx, cmp.Or(unsent, err))
	}
	// Closing the body would read the rest of it, however long.
	defer func() {
		if err == nil {
			response.Body.Close()
		}
	}()
	c.compareVersions(response.Header.Get(wire.VersionHeader))
	if x.body, err = io.ReadAll(io.LimitReader(response.Body, wire.MaxResult)); err != nil {
		return nil, c.target.lost(ctx, err)
	}
	if body == nil && response.StatusCode == http.StatusSwitchingProtocols ||
		body != nil && response.StatusCode == http.StatusOK {
		return x, nil
	}
	return nil, failure(x.body, fmt.Sprintf("status %d", response.StatusCode))
}

func (c *Client) request(route *wire.Route, name string, body []byte) (*http.Request, error) {
	path := route.Path
	if strings.Contains(path, "{name}") {
		// No escape keeps these from meaning something else in a path.
		if strings.Trim(name, "./") == "" && strings.HasPrefix(path, wire.List.Path) {
			return nil, fault.New(fault.NotFound, "no sandbox is named %q", name)
		} else if strings.Trim(name, "./") == "" {
			kind := strings.TrimSuffix(strings.Split(path, "/")[2], "s")
			return nil, fault.New(fault.Invalid, "%q is not a valid %s name", name, kind)
		}
		path = strings.Replace(path, "{name}", url.PathEscape(name), 1)
	}
	var content io.Reader
	if body != nil && route.Method == http.MethodPost {
		content = bytes.NewReader(body)
	}
	request, err := http.NewRequest(route.Method, "http://localhost"+path, content)
	if err != nil {
		return nil, fault.New(fault.Invalid, "%w", err)
	}
	request.Host = cmp.Or(c.target.address, request.Host)
	request.Header.Set("User-Agent", "kosa8/"+version.String())
	if c.target.token != "" {
		request.Header.Set("Authorization", "Bearer "+c.target.token)
	}
	if body == nil {
		request.Header.Set("Connection", "Upgrade")
		request.Header.Set("Upgrade", wire.Protocol)
	} else if content != nil {
		request.Header.Set("Content-Type", "application/json")
	}
	return request, nil
}

func (c *Client) compareVersions(theirs string) {
	if theirs == "" || theirs == version.String() || c.options.Notice == nil {
		return
	}
	c.noticed.Do(func() {
		c.options.Notice(fmt.Sprintf("the daemon is kosa8 %s, and this client is %s; after an upgrade, "+
			"run `kosa8 daemon stop`, which saves the sandboxes for the next daemon",
			termtext.Line(theirs), version.String()))
	})
}

// failure returns the error that the daemon sent.
func failure(body []byte, context string) error {
	var f wire.Failure
	if json.Unmarshal(body, &f) != nil || f.Error.Code == "" {
		return fault.New(fault.Unavailable, "what answered is not a kosa8 daemon (%s, %.100q); check KOSA8_HOST",
			context, body)
	}
	return &Error{Code: string(f.Error.Code), Message: f.Error.Message}
}
