package agent

import (
	"cmp"
	"encoding/binary"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/kosa8-vmm/kosa8/internal/guest/agentproto"
	"github.com/kosa8-vmm/kosa8/internal/workspace"
)

func (a *agent) changes(c *call, request *agentproto.ListChanges) error {
	defer a.heap.bulk()()
	in, err := a.registry.running(request.Container)
	if err != nil {
		return err
	}
	disk, err := os.Open(dataDir)
	if err != nil {
		return err
	}
	defer disk.Close()
	s := changeResolver{
		disk: int(disk.Fd()), upper: containerDir(in.spec.ID) + "/upper", lower: imageDir(in.spec.Slot),
		nowPaths: map[handle]string{}, firstPaths: map[handle]string{}, existed: map[string]bool{},
	}
	var list agentproto.ChangeList
	err = a.tracker.read(func(j *journal, since unix.Timespec) error {
		s.journal, list.Truncated = j, j.overflowed
		s.collect(since)
		return nil
	})
	if err != nil {
		return err
	}
	if len(s.existed) > 0 {
		if err := in.inside(func() error { list.Changes = classify(s.existed); return nil }); err != nil {
			return err
		}
	}
	room := agentproto.MaxMessage / 2
	for i, change := range list.Changes {
		if room -= len(change.Path) + 32; i >= request.Limit || room < 0 {
			list.Changes, list.Truncated = list.Changes[:i], true
			break
		}
	}
	c.answer(&list, nil)
	return nil
}

// changeResolver turns a journal into paths of one container. It looks only at what the journal leads it to.
type changeResolver struct {
	journal      *journal
	disk         int
	upper, lower string

	// The paths of folders on the data disk, now and when the recording began. Empty means that there is or was none.
	nowPaths, firstPaths map[handle]string

	// existed has every path in the container that may have changed, and says whether a file was there at first.
	existed map[string]bool
}

func (s *changeResolver) collect(since unix.Timespec) {
	for at, history := range s.journal.files {
		now := s.pathOf(at, s.nowPath)
		if history.touched || changedSince(now, since) {
			s.mark(now, false)
			if history.existed {
				s.mark(s.pathOf(at, s.firstPath), true)
			}
			s.markHidden(now)
		}
	}
	for folder, origin := range s.journal.origins {
		now := s.nowPath(folder)
		s.markHidden(now)
		if origin != (place{}) && s.firstPath(folder) != now && now != "" {
			s.markMoved(folder)
		}
	}
}

// changedSince catches writes through a mapping, which cause no event but the close.
func changedSince(path string, since unix.Timespec) bool {
	var stat unix.Stat_t
	return unix.Lstat(path, &stat) == nil && stat.Ctim.Nano() >= since.Nano()
}

// mark takes a path on the data disk, and skips one that the container does not see.
func (s *changeResolver) mark(path string, existed bool) {
	if rest, ok := strings.CutPrefix(path, workspaceDir+"/"); ok {
		path = agentproto.Workspace + "/" + rest
	} else if rest, ok := strings.CutPrefix(path, s.upper+"/"); ok {
		path = "/" + rest
		existed = existed || isFile(s.lower+path)
	} else {
		return
	}
	s.existed[path] = s.existed[path] || existed
}

// markHidden marks the files of an image folder that has been removed or replaced. Overlayfs sweeps away their own
// whiteouts, and leaves a single whiteout or an opaque folder.
func (s *changeResolver) markHidden(path string) {
	rest, ok := strings.CutPrefix(path, s.upper+"/")
	if !ok {
		return
	}
	if _, err := unix.Lgetxattr(path, "trusted.overlay.opaque", nil); err != nil && !isFile(path) {
		return
	}
	// A folder that cannot be read has nothing to list.
	_ = filepath.WalkDir(s.lower+"/"+rest, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			s.existed[strings.TrimPrefix(path, s.lower)] = true
		}
		return nil
	})
}

// markMoved marks the files that moved with a folder, and so have no event of their own.
func (s *changeResolver) markMoved(folder handle) {
	now, first := s.nowPath(folder), s.firstPath(folder)
	entries, _ := os.ReadDir(now)
	for _, entry := range entries {
		if entry.IsDir() {
			// A folder with an origin is new, or has a move of its own.
			if child, ok := handleOf(now + "/" + entry.Name()); ok {
				if _, own := s.journal.origins[child]; !own {
					s.markMoved(child)
				}
			}
		} else if history := s.journal.files[place{folder, entry.Name()}]; history == nil || !history.touched {
			s.mark(now+"/"+entry.Name(), false)
			s.mark(first+"/"+entry.Name(), true)
		}
	}
}

func (s *changeResolver) pathOf(at place, folderPath func(handle) string) string {
	if folder := folderPath(at.folder); folder != "" {
		return folder + "/" + at.name
	}
	return ""
}

func (s *changeResolver) nowPath(folder handle) string {
	path, known := s.nowPaths[folder]
	if known {
		return path
	}
	const inodeAndGeneration = 1 // FILEID_INO32_GEN
	id := unix.NewFileHandle(inodeAndGeneration, binary.NativeEndian.AppendUint64(nil, uint64(folder)))
	if fd, err := unix.OpenByHandleAt(s.disk, id, unix.O_PATH|unix.O_CLOEXEC); err == nil {
		var stat unix.Stat_t
		if unix.Fstat(fd, &stat) == nil && stat.Nlink > 0 {
			path, _ = os.Readlink("/proc/self/fd/" + strconv.Itoa(fd))
		}
		unix.Close(fd)
	}
	s.nowPaths[folder] = path
	return path
}

func (s *changeResolver) firstPath(folder handle) string {
	if path, known := s.firstPaths[folder]; known {
		return path
	}
	s.firstPaths[folder] = "" // ends a cycle, which lost events could make
	var path string
	if origin, ok := s.journal.origins[folder]; ok {
		if origin != (place{}) {
			path = s.pathOf(origin, s.firstPath)
		}
	} else if now := s.nowPath(folder); now == dataDir {
		path = now
	} else if parent, ok := handleOf(filepath.Dir(now)); ok && now != "" {
		path = s.pathOf(place{parent, filepath.Base(now)}, s.firstPath)
	}
	s.firstPaths[folder] = path
	return path
}

func handleOf(path string) (handle, bool) {
	id, _, err := unix.NameToHandleAt(unix.AT_FDCWD, path, 0)
	if err != nil || id.Size() != 8 {
		return 0, false
	}
	return handle(binary.NativeEndian.Uint64(id.Bytes())), true
}

// isFile reports whether something other than a folder is at path, and not by way of a link to a folder.
func isFile(path string) bool {
	how := unix.OpenHow{Flags: unix.O_PATH | unix.O_NOFOLLOW | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS}
	fd, err := unix.Openat2(unix.AT_FDCWD, path, &how)
	if err != nil {
		return false
	}
	defer unix.Close(fd)
	var stat unix.Stat_t
	return unix.Fstat(fd, &stat) == nil && stat.Mode&unix.S_IFMT != unix.S_IFDIR
}

// classify runs inside the container. It puts ignored files last, and otherwise the workspace first.
func classify(existed map[string]bool) []agentproto.Change {
	var inWorkspace, elsewhere []agentproto.Change
	for path, before := range existed {
		change := agentproto.Change{Path: path}
		switch now := isFile(path); {
		case before && now:
			change.Kind = agentproto.Modified
		case now:
			change.Kind = agentproto.Added
		case before:
			change.Kind = agentproto.Deleted
		default:
			continue
		}
		if rest, ok := strings.CutPrefix(path, agentproto.Workspace+"/"); ok {
			change.Path = rest
			inWorkspace = append(inWorkspace, change)
		} else if !isMountPoint(path) {
			elsewhere = append(elsewhere, change)
		}
	}
	changes := append(sortAndFlag(agentproto.Workspace, inWorkspace), sortAndFlag("/", elsewhere)...)
	rank := map[bool]int{true: 1}
	slices.SortStableFunc(changes, func(a, b agentproto.Change) int { return rank[a.Ignored] - rank[b.Ignored] })
	return changes
}

// isMountPoint picks out the files that the agent itself makes in a container started during the recording.
func isMountPoint(path string) bool {
	name, ok := strings.CutPrefix(path, "/etc/")
	return ok && slices.Contains(etcFiles, name) || path == containerMarker || path == mountTable
}

func sortAndFlag(dir string, changes []agentproto.Change) []agentproto.Change {
	if len(changes) == 0 {
		return nil
	}
	slices.SortFunc(changes, func(a, b agentproto.Change) int { return cmp.Compare(a.Path, b.Path) })
	paths := make([]string, len(changes))
	for i, change := range changes {
		paths[i] = change.Path
	}
	for i, ignored := range workspace.Ignored(dir, paths) {
		changes[i].Ignored = ignored
	}
	return changes
}
