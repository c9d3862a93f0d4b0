package agent

import (
	"encoding/binary"
	"errors"

	"golang.org/x/sys/unix"
)

// handle identifies a file of the data disk for all time: it is ext4's file handle, an inode number and a generation.
type handle uint64

// place is a name in a folder. The zero place is none.
type place struct {
	folder handle
	name   string
}

type event struct {
	mask   uint64
	thread uint32
	file   handle
	at, to place // to is set only for a rename
}

var errBadEvent = errors.New("malformed fanotify event")

// parseEvent reads a struct fanotify_event_metadata and the fanotify_event_info_fid records after it.
func parseEvent(data []byte) (e event, rest []byte, err error) {
	order := binary.NativeEndian
	if len(data) < unix.FAN_EVENT_METADATA_LEN {
		return e, nil, errBadEvent
	}
	size := int(order.Uint32(data))
	if size < unix.FAN_EVENT_METADATA_LEN || size > len(data) {
		return e, nil, errBadEvent
	}
	e.mask, e.thread = order.Uint64(data[8:]), order.Uint32(data[20:])
	// A record has a 4-byte header, an 8-byte file system id, the handle's size and type, the handle, then any name.
	const handleSizeAt, handleAt, nameAt = 12, 20, 28
	for records := data[unix.FAN_EVENT_METADATA_LEN:size]; len(records) > 0; {
		if len(records) < nameAt {
			return e, nil, errBadEvent
		}
		length := int(order.Uint16(records[2:]))
		if length < nameAt || length > len(records) || order.Uint32(records[handleSizeAt:]) != nameAt-handleAt {
			return e, nil, errBadEvent
		}
		h := handle(order.Uint64(records[handleAt:]))
		switch records[0] {
		case unix.FAN_EVENT_INFO_TYPE_FID:
			e.file = h
		case unix.FAN_EVENT_INFO_TYPE_DFID_NAME, unix.FAN_EVENT_INFO_TYPE_OLD_DFID_NAME:
			e.at = place{h, unix.ByteSliceToString(records[nameAt:length])}
		case unix.FAN_EVENT_INFO_TYPE_NEW_DFID_NAME:
			e.to = place{h, unix.ByteSliceToString(records[nameAt:length])}
		}
		records = records[length:]
	}
	return e, data[size:], nil
}

// journal is what the events say about the disk as it was when the recording began.
type journal struct {
	files map[place]*fileHistory
	// origins says where each folder that has been made, moved or removed was at first. A new one has the zero place.
	origins map[handle]place
	// renames holds each thread's latest event, if that moved a file to a place not seen before.
	renames    map[uint32]event
	overflowed bool
}

type fileHistory struct {
	existed bool // when the recording began
	touched bool // more happened than being opened for writing
}

func newJournal() *journal {
	return &journal{files: map[place]*fileHistory{}, origins: map[handle]place{}, renames: map[uint32]event{}}
}

func (j *journal) add(e event) {
	// A rename does not say whether it replaced a file. If it did, the next event is a drop in that file's link count.
	if rename, ok := j.renames[e.thread]; ok {
		delete(j.renames, e.thread)
		if e.mask&unix.FAN_ATTRIB != 0 && e.at == (place{}) && e.file != rename.file {
			j.files[rename.to].existed = true
		}
	}
	created := e.mask&unix.FAN_CREATE != 0
	switch {
	case e.mask&unix.FAN_Q_OVERFLOW != 0:
		j.overflowed = true
	case e.at == place{} || e.at.name == ".":
	case e.mask&unix.FAN_ONDIR != 0:
		if _, known := j.origins[e.file]; !known && created {
			j.origins[e.file] = place{}
		} else if !known {
			j.origins[e.file] = e.at
		}
	default:
		j.note(e.at, !created, e.mask != unix.FAN_CLOSE_WRITE)
		if e.to != (place{}) && j.note(e.to, false, true) {
			j.renames[e.thread] = e
		}
	}
}

// note reports whether this is the first event at a place, which is the one that tells whether a file was there.
func (j *journal) note(at place, existed, touched bool) (first bool) {
	history, known := j.files[at]
	if !known {
		history = &fileHistory{existed: existed}
		j.files[at] = history
	}
	history.touched = history.touched || touched
	return !known
}
