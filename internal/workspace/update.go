package workspace

import (
	"bufio"
	"cmp"
	"errors"
	"io"
	"os"

	"github.com/kosa8-vmm/kosa8/internal/base/extent"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

const (
	baselineIncoming = "incoming"
	baselineNewIndex = "index.new"
	maxNamesInError  = 100 // it must fit in one of the agent's messages
)

// UpdateOptions adjusts Update.
type UpdateOptions struct {
	Owner   *Owner // of all that is made; nil leaves it to the caller
	Edition uint64 // of this sync; it is raised if an earlier one had as much
	// Discard, if set, is given each stretch of the baseline's contents that is no longer needed.
	Discard func(*os.File, extent.Extent)
}

// SyncConflict is the error of a sync that found files changed on both sides.
func SyncConflict(paths []string) error {
	return fault.New(fault.Conflict, "nothing was written, as these changed both on the host and in the sandbox: %s; "+
		"bring the sandbox's side home first with kosa8 apply --merge, or make the two the same with kosa8 sandbox cp",
		Names(paths))
}

// Update is the guest's half of a sync. It reads a whole ChangeSet from the host, and then turns each Old in dir into
// its New, all of them or none. Each known Host becomes the baseline. An empty store stands for an empty baseline.
// No other call may use the store meanwhile.
func Update(r io.Reader, dir string, store *os.Root, o UpdateOptions) error {
	err := update(r, dir, store, o)
	if conflict, ok := errors.AsType[*ConflictError](err); ok {
		return SyncConflict(conflict.Paths[:min(len(conflict.Paths), maxNamesInError)])
	}
	return userError(err)
}

func update(r io.Reader, dir string, store *os.Root, o UpdateOptions) (err error) {
	set := &ChangeSet{}
	if set.spool, err = store.Create(baselineIncoming); err != nil {
		return err
	}
	defer set.Close()
	if err := store.Remove(baselineIncoming); err != nil {
		return err
	}
	if err := set.read(newDecoder(r, changesFormat), newBudget(unlimited), true); err != nil {
		return err
	}
	b, err := readBaseline(store, nil)
	if err != nil && fault.CodeOf(err) != fault.NotFound {
		return err
	}
	contents, err := store.OpenFile(baselineContents, os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	defer contents.Close()
	end, err := contents.Seek(0, io.SeekEnd)
	if err != nil {
		return err
	}
	b.about = about{set.Fingerprint, max(o.Edition, b.edition+1)}
	// The new baseline is ready first, so that a full disk stops the sync before it has changed a file.
	replaced, err := b.absorb(set, contents, end)
	if err == nil {
		err = b.write(store)
	}
	if err == nil {
		_, err = set.Apply(dir, ApplyOptions{inGuest: true, owner: o.Owner})
	}
	if err != nil {
		return errors.Join(err, contents.Truncate(end))
	}
	if err := store.Rename(baselineNewIndex, baselineIndex); err != nil || o.Discard == nil {
		return err
	}
	for _, stretch := range replaced {
		o.Discard(contents, stretch)
	}
	return nil
}

// absorb appends the host's versions to the contents, which end where it is told, and returns what they replace.
func (b *baseline) absorb(set *ChangeSet, contents *os.File, end int64) (replaced []extent.Extent, _ error) {
	out, buffer := bufio.NewWriterSize(contents, bufferSize), make([]byte, bufferSize)
	drop := func(_ string, o *original) {
		if o.size > 0 {
			replaced = extent.Append(replaced, o.offset, int64(o.size))
		}
		o.stamp, o.token = stamp{}, Absent
	}
	for _, c := range set.Changes {
		if !c.HostKnown {
			continue
		}
		node, host := b.top.at(c.Path), c.Host.stamp()
		node.token, node.edition = c.Token, b.edition
		if node.mode == host.mode && node.size == host.size {
			if same, err := sameContents(node.open(contents), c.Host.Open(), buffer); err != nil {
				return nil, err
			} else if same {
				continue
			}
		}
		drop(c.Path, node)
		if c.Host != nil { // ignored files may be recorded where this one now is
			node.walk(c.Path, drop)
			for above, _ := split(c.Path); above != ""; above, _ = split(above) {
				drop(above, b.top.at(above))
			}
		}
		// Without an inode the stamp matches no file, so a diff compares the contents.
		node.stamp, node.token, node.offset, end = host, c.Token, end, end+int64(host.size)
		if err := copyExactly(out, c.Host.Open(), int64(host.size), c.Path, buffer); err != nil {
			return nil, err
		}
	}
	return replaced, cmp.Or(out.Flush(), contents.Sync())
}

func (b *baseline) write(store *os.Root) error {
	file, err := store.Create(baselineNewIndex)
	if err != nil {
		return err
	}
	out := newIndexEncoder(file, b.about)
	b.top.walk("", func(path string, o *original) {
		if o.changed >= b.ended {
			o.inode = 0 // the old index was too young to vouch for this stamp, and the new one must not
		}
		out.original(path, o)
	})
	out.numbers(tagEnd)
	return cmp.Or(out.Flush(), file.Sync(), file.Close())
}
