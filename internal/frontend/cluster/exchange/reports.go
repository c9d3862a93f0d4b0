package exchange

import (
	"archive/zip"
	"context"
	"encoding/json"
	"errors"
	"io"
	"io/fs"
	"os"
	"strconv"
	"strings"

	"github.com/kosa8-vmm/kosa8/internal/api/delegate"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/storage/parts"
)

// maxReport is above what the longest paths and tails come to.
const maxReport = 8 << 20

// A Result is a report with its logs.
type Result struct {
	delegate.Report
	Logs delegate.Logs
}

// WriteReports writes a zip archive, which has INDEX.json, INDEX.stdout, INDEX.stderr and INDEX.patch for each.
func WriteReports(w io.Writer, results []Result) error {
	archive := zip.NewWriter(w)
	for _, r := range results {
		add := func(suffix string, write func(io.Writer) error) error {
			file, err := archive.Create(strconv.Itoa(r.Outcome.Index) + "." + suffix)
			if err != nil {
				return err
			}
			return write(file)
		}
		err := add("json", func(w io.Writer) error { return json.NewEncoder(w).Encode(r.Report) })
		for i, stream := range delegate.Streams {
			err = errors.Join(err, add(stream, r.Logs[i]))
		}
		if err != nil {
			return err
		}
	}
	return archive.Close()
}

// Fetch downloads and checks a whole stream. The file has no name, since it may hold a guest's secrets.
func (r *Repository) Fetch(ctx context.Context, s Stream, progress parts.Progress) (*os.File, error) {
	file, err := os.CreateTemp("", "kosa8-pull-")
	if err != nil {
		return nil, err
	}
	body := r.Download(ctx, s, progress)
	defer body.Close()
	if err = os.Remove(file.Name()); err == nil {
		_, err = io.Copy(file, body)
	}
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

// ReadReports undoes WriteReports. The logs can be read any number of times, while r can.
func ReadReports(r io.ReaderAt, size int64) (results []Result, _ error) {
	damaged := func(err error) error { return fault.New(fault.Corrupt, "a pod's reports are damaged: %w", err) }
	archive, err := zip.NewReader(r, size)
	if err != nil {
		return nil, damaged(err)
	}
	for _, file := range archive.File {
		index, isReport := strings.CutSuffix(file.Name, ".json")
		if !isReport {
			continue
		}
		if file.UncompressedSize64 > maxReport {
			return nil, damaged(errors.New("one is too long"))
		}
		var result Result
		data, err := fs.ReadFile(archive, file.Name)
		if err := errors.Join(err, json.Unmarshal(data, &result.Report)); err != nil {
			return nil, damaged(err)
		}
		for i, stream := range delegate.Streams {
			result.Logs[i] = func(w io.Writer) error {
				log, err := archive.Open(index + "." + stream)
				if err != nil {
					return damaged(err)
				}
				defer log.Close()
				_, err = io.Copy(w, log)
				return err
			}
		}
		results = append(results, result)
	}
	return results, nil
}
