package debs

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/url"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/units"
)

const (
	maxDownload     = 1 << 30
	downloadTimeout = 30 * time.Minute
)

// A Downloader fetches files over HTTP.
type Downloader struct {
	Progress func(step string)
	Transfer func(done, total int64) // the bytes of the latest step; may be nil
}

// Get returns the file at a URL, and the URL without its login and query, which may be secret.
func (d Downloader) Get(ctx context.Context, address string) (data []byte, shown string, err error) {
	ctx, cancel := context.WithTimeout(ctx, downloadTimeout)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, address, nil)
	if err != nil {
		return nil, "", fault.New(fault.Invalid, "bad URL: %w", errors.Unwrap(err))
	}
	shown = (&url.URL{Scheme: request.URL.Scheme, Host: request.URL.Host, Path: request.URL.Path}).String()
	d.Progress("fetching " + shown)
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return nil, shown, fault.New(fault.Unavailable, "%s: %w", shown, errors.Unwrap(err))
	}
	defer response.Body.Close()
	if status := response.StatusCode; status == http.StatusNotFound {
		return nil, shown, fault.New(fault.Unavailable, "%s: %w", shown, errAbsent)
	} else if status != http.StatusOK {
		return nil, shown, fault.New(fault.Unavailable, "%s: %d %s", shown, status, http.StatusText(status))
	}
	if response.ContentLength <= maxDownload {
		counted := &counter{total: response.ContentLength, report: d.Transfer}
		data, err = io.ReadAll(io.TeeReader(io.LimitReader(response.Body, maxDownload+1), counted))
	}
	if err != nil {
		return nil, shown, fault.New(fault.Unavailable, "%s was cut short, so try again: %w", shown, err)
	} else if max(response.ContentLength, int64(len(data))) > maxDownload {
		return nil, shown, fault.New(fault.Invalid, "%s is larger than %s", shown, units.FormatSize(maxDownload))
	}
	return data, shown, nil
}

var errAbsent = errors.New("404 Not Found")

type counter struct {
	done, total int64
	report      func(done, total int64)
}

func (c *counter) Write(p []byte) (int, error) {
	if c.done += int64(len(p)); c.report != nil {
		c.report(c.done, c.total)
	}
	return len(p), nil
}
