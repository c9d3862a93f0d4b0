package sandbox

import (
	"cmp"
	"context"
	"errors"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/api/delegate"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/workspace/ledger"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/jobs"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/records"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/registry"
	"github.com/kosa8-vmm/kosa8/snapshot"
	"github.com/kosa8-vmm/kosa8/vmm"
)

// An origin is the snapshot that a delegated job's branches start from. It is stored as LINE.JOB.

// keptOrigins is how many of a line's stay after their jobs, for the next to be sent as a difference. The newest
// may never have been sent.
const keptOrigins = 2

// A heritage is what a fork has from its parent, and a snapshot lacks.
type heritage struct {
	Hostname   string `json:"hostname"`
	CopiedFrom string `json:"copied_from,omitempty"`
	ledger.Lineage
}

const heritageName = "heritage.json"

// storeOrigin fills in what begun says of the origin, and returns any warning about it.
func (s *sandbox) storeOrigin(ctx context.Context, job *jobs.Job,
	begun *delegate.Delegation) (warning string, _ error) {
	m, lineage := s.m, s.record().Fork(s.id, time.Now())
	for _, stored := range slices.Backward(m.chunks.List(snapshot.Jobs)) {
		if line, id, _ := strings.Cut(stored.Name, "."); line == lineage.Line {
			begun.Earlier = append(begun.Earlier, id)
		}
	}
	key := snapshot.Key{Namespace: snapshot.Jobs, Name: partName(lineage.Line, job.ID())}
	stored, r, err := s.storeSnapshot(ctx, key, begun.Image)
	if err == nil {
		err = job.Write(heritageName, heritage{r.Hostname, r.CopiedFrom, lineage})
	}
	if err != nil {
		return "", err
	}
	origin, err := m.chunks.Get(key)
	if err != nil {
		return "", err
	}
	defer origin.Close()
	begun.Resident, err = residentSize(origin)
	return stored.Warning, err
}

func (m *Manager) openOrigin(job string) (*snapshot.Snapshot, error) {
	for _, stored := range m.chunks.List(snapshot.Jobs) {
		if _, id, _ := strings.Cut(stored.Name, "."); id == job {
			return m.chunks.Get(stored.Key)
		}
	}
	return nil, fault.New(fault.NotFound, "the snapshot of job %.40q is gone", job)
}

func (m *Manager) exportOrigin(ctx context.Context, job, since string, w io.Writer) error {
	origin, err := m.openOrigin(job)
	if err != nil {
		return err
	}
	defer origin.Close()
	if since == "" {
		return origin.Export(ctx, w)
	}
	base, err := m.openOrigin(since)
	if err != nil {
		return err
	}
	defer base.Close()
	return origin.ExportDifference(ctx, w, base)
}

// trimOrigins leaves those of running jobs, and the newest few others of each line that has a sandbox.
func (m *Manager) trimOrigins(keep int) {
	kept := map[string]int{}
	for _, stored := range slices.Backward(m.chunks.List(snapshot.Jobs)) {
		line, id, _ := strings.Cut(stored.Name, ".")
		if job, err := m.jobs.Find(id); err == nil && !job.Ended() {
			continue
		}
		if kept[line]++; kept[line] > keep || !m.hasLine(line) {
			m.removeStored(stored.Key)
		}
	}
}

// adopt makes a provisional branch from what another host sent. Only the guest's memory, disk and devices come from
// there: its rules, secrets, environment and images are the origin's.
func (m *Manager) adopt(ctx context.Context, job *jobs.Job, o Outcome, difference io.Reader) (*Sandbox, error) {
	var from heritage
	if err := job.Read(heritageName, &from); err != nil {
		return nil, err
	}
	origin, err := m.openOrigin(job.ID())
	if err != nil {
		return nil, err
	}
	defer origin.Close()
	about, err := validateSnapshot(origin)
	if err != nil {
		return nil, err
	}
	branch, err := m.importBranch(ctx, origin, about, difference)
	if err != nil {
		return nil, err
	}
	defer branch.Close()
	source, err := m.loadSnapshot(ctx, branch, origin, about)
	if err != nil {
		return nil, err
	}
	defer source.Release()
	r := record{
		spec: about.spec, Hostname: from.Hostname, Parent: job.SandboxID(), Generation: about.Generation + 1,
		CopiedFrom: from.CopiedFrom, Lineage: from.Lineage, Provisional: true, Job: job.ID(), Label: o.Label,
	}
	if r.Name = o.Name; m.sandboxes.ByName(r.Name) != nil {
		r.Name = registry.Stem(r.Name) + "-" + registry.NewID()
	}
	return m.make(ctx, "restore", r.Name, func(ctx context.Context, _ string, watch *stopwatch) (*Sandbox, error) {
		return m.launch(ctx, source.consumeOne, r, Config{Ports: about.Ports}, watch)
	})
}

// importBranch returns a snapshot that lasts only until it is closed.
func (m *Manager) importBranch(ctx context.Context, origin *snapshot.Snapshot, about snapshotRecord,
	difference io.Reader) (*snapshot.Snapshot, error) {
	// If a crash leaves it, the next Open finds that no sandbox owns it.
	key := snapshot.Key{Namespace: snapshot.Sandboxes, Name: partName(registry.NewID(), "branch")}
	defer m.pacer.Hurry()()
	_, err := m.chunks.Import(ctx, key, difference, snapshot.ImportOptions{
		Base: origin, MaxSize: 2 * (about.Memory + about.DiskSize),
		Vet: func(blobs map[string][]byte, sizes map[string]int64) (unfit error) {
			var theirs, ours guestRecord
			err := cmp.Or(records.Decode("the branch", blobs[guestBlob], &theirs),
				records.Decode("the snapshot", origin.Blob(guestBlob), &ours))
			if len(sizes) != 2 || sizes[memoryStream] != about.Memory || sizes[diskStream] != about.DiskSize ||
				!slices.Equal(theirs.Slots, ours.Slots) || !about.describes(blobs[stateBlob]) {
				unfit = fault.New(fault.Corrupt, "what came back is no branch of this job")
			}
			blobs[guestBlob] = origin.Blob(guestBlob)
			return cmp.Or(err, vmm.CheckState(blobs[stateBlob]), unfit)
		},
	})
	if err != nil {
		return nil, err
	}
	defer m.removeStored(key)
	return m.chunks.Get(key)
}

// exportBranch is the reverse of importBranch.
func (s *sandbox) exportBranch(ctx context.Context, origin *snapshot.Snapshot, w io.Writer) error {
	m, key := s.m, snapshot.Key{Namespace: snapshot.Sandboxes, Name: partName(s.id, "branch")}
	snap, _, err := s.capture(ctx, nil)
	if err != nil {
		return err
	}
	defer snap.Release()
	contents, err := snap.contents()
	if err != nil {
		return err
	}
	contents.Streams[diskStream] = snap.vm.Disk(dataDisk).Writable
	if _, err := m.chunks.Replace(ctx, key, contents); err != nil {
		return err
	}
	branch, err := m.chunks.Get(key)
	if err != nil {
		return err
	}
	return errors.Join(branch.ExportDifference(ctx, w, origin), branch.Close())
}
