package worker

import (
	"fmt"
	"io"
	"os"
	"slices"

	"github.com/kosa8-vmm/kosa8/internal/api/delegate"
	"github.com/kosa8-vmm/kosa8/internal/base/units"
)

const (
	// maxLog keeps a guest from filling its node's disk.
	maxLog = 256 << 20
	// keptEnd is as much of a stream as a job keeps.
	keptEnd = 4 << 20
)

// A spool holds one branch's logs until they are uploaded.
type spool struct {
	dir   string
	whole bool
	files [len(delegate.Streams)]*logFile
}

// open is an explore's Log.
func (s *spool) open(_, stream string) (io.WriteCloser, error) {
	file, err := os.CreateTemp(s.dir, "log-")
	if err != nil {
		return nil, err
	}
	log := &logFile{file: file, endOnly: !s.whole && stream != "patch"}
	s.files[slices.Index(delegate.Streams[:], stream)] = log
	return log, os.Remove(file.Name())
}

func (s *spool) logs() (logs delegate.Logs) {
	for i, log := range s.files {
		logs[i] = func(w io.Writer) (err error) {
			if log != nil {
				_, err = io.Copy(w, io.NewSectionReader(log.file, 0, log.size))
			}
			return err
		}
	}
	return logs
}

func (s *spool) close() {
	for _, log := range s.files {
		if log != nil {
			log.file.Close()
		}
	}
}

type logFile struct {
	file    *os.File
	size    int64
	endOnly bool
}

func (l *logFile) Write(p []byte) (int, error) {
	if l.endOnly && l.size >= 2*keptEnd {
		_, err := io.Copy(io.NewOffsetWriter(l.file, 0), io.NewSectionReader(l.file, l.size-keptEnd, keptEnd))
		if l.size = keptEnd; err != nil {
			return 0, err
		}
	}
	if l.size+int64(len(p)) > maxLog {
		return 0, fmt.Errorf("it is over %s", units.FormatSize(maxLog))
	}
	n, err := l.file.WriteAt(p, l.size)
	l.size += int64(n)
	return n, err
}

// Close leaves the file open for logs.
func (l *logFile) Close() error { return nil }
