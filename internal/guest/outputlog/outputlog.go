// Package outputlog keeps the end of a command's output on disk, for the agent and for the host. Its one lock is a
// leaf.
package outputlog

import (
	"errors"
	"io"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"strconv"
	"sync"

	"github.com/kosa8-vmm/kosa8/internal/guest/agentproto"
)

const defaultSegmentSize = 4 << 20

// Log keeps the end of a command's output, as protocol frames in files numbered from zero. Only the last two
// files are kept.
type Log struct {
	dir         string
	segmentSize int64

	mu      sync.Mutex // guards the fields below
	live    bool       // more may come
	file    *os.File   // the last segment, once there is something to write
	segment int
	size    int64         // of the last segment's whole frames
	changed chan struct{} // closed at the next change; nil if nobody waits
}

// Load finds the end of an existing log. It skips a last frame that a crash left incomplete.
func Load(dir string) *Log {
	l := &Log{dir: dir, segmentSize: defaultSegmentSize}
	entries, _ := os.ReadDir(dir) // there may be no log yet
	for _, entry := range entries {
		if n, err := strconv.Atoi(entry.Name()); err == nil {
			l.segment = max(l.segment, n)
		}
	}
	file, err := os.Open(l.path(l.segment))
	if err != nil {
		return l
	}
	defer file.Close()
	for frames := agentproto.NewConn(file, nil); ; {
		kind, payload, err := frames.Receive()
		if err != nil || kind != agentproto.Data && kind != agentproto.Stderr {
			return l
		}
		l.size += int64(agentproto.HeaderSize + len(payload))
	}
}

func (l *Log) path(segment int) string { return filepath.Join(l.dir, strconv.Itoa(segment)) }

// Open makes the log writable, and makes followers wait for more. It touches no file.
func (l *Log) Open() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.live = true
}

func (l *Log) openSegment() bool {
	if os.MkdirAll(l.dir, 0o700) != nil {
		return false
	}
	file, err := os.OpenFile(l.path(l.segment), os.O_WRONLY|os.O_CREATE, 0o600)
	if err == nil && file.Truncate(l.size) != nil {
		file.Close()
	} else if err == nil {
		l.file = file
	}
	return l.file != nil
}

// Close lets followers end.
func (l *Log) Close() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.file.Close()
	l.file, l.live = nil, false
	l.announce()
}

// Write adds one whole frame. It never fails: while the disk is full, output is dropped and the command runs on.
func (l *Log) Write(frame []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.live && (l.file != nil || l.openSegment()) && (l.size < l.segmentSize || l.rotate()) {
		if _, err := l.file.WriteAt(frame, l.size); err == nil {
			l.size += int64(len(frame))
		} else {
			_ = l.file.Truncate(l.size)
		}
		l.announce()
	}
	return len(frame), nil
}

func (l *Log) rotate() bool {
	_ = os.Remove(l.path(l.segment - 1))
	next, err := os.OpenFile(l.path(l.segment+1), os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return false
	}
	l.file.Close()
	l.file, l.size = next, 0
	l.segment++
	return true
}

func (l *Log) announce() {
	if l.changed != nil {
		close(l.changed)
		l.changed = nil
	}
}

// Send writes the log's frames to w. With follow it goes on until the log or cancel is closed. A reader that is slower
// than the command misses the segments that are deleted meanwhile, and never holds the command up.
func (l *Log) Send(w io.Writer, follow bool, cancel <-chan struct{}) error {
	var segment int
	var offset int64
	for {
		l.mu.Lock()
		last, size, live := l.segment, l.size, l.live
		if l.changed == nil {
			l.changed = make(chan struct{})
		}
		changed := l.changed
		l.mu.Unlock()

		if segment < last-1 {
			segment, offset = last-1, 0
		}
		if segment < last {
			if err := l.copy(w, segment, offset, math.MaxInt64); err != nil {
				return err
			}
			segment, offset = last, 0
		}
		if err := l.copy(w, segment, offset, size); err != nil || !follow || !live {
			return err
		}
		offset = size
		select {
		case <-changed:
		case <-cancel:
			return nil
		}
	}
}

func (l *Log) copy(w io.Writer, segment int, from, to int64) error {
	file, err := os.Open(l.path(segment))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	defer file.Close()
	chunk := agentproto.NewChunk()
	defer chunk.Release()
	_, err = io.CopyBuffer(struct{ io.Writer }{w}, io.NewSectionReader(file, from, to-from), chunk.Space())
	return err
}
