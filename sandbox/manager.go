package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/url"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kosa8-vmm/kosa8/cow"
	"github.com/kosa8-vmm/kosa8/guest/bundle"
	"github.com/kosa8-vmm/kosa8/internal/api/local"
	"github.com/kosa8-vmm/kosa8/internal/base/atomicfile"
	"github.com/kosa8-vmm/kosa8/internal/base/diskroom"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/lockfile"
	"github.com/kosa8-vmm/kosa8/internal/base/tasks"
	"github.com/kosa8-vmm/kosa8/internal/network"
	"github.com/kosa8-vmm/kosa8/internal/network/secret"
	"github.com/kosa8-vmm/kosa8/internal/storage/image"
	"github.com/kosa8-vmm/kosa8/internal/workspace/ledger"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/history"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/hostmem"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/images"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/jobs"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/pace"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/records"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/registry"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/templates"
	"github.com/kosa8-vmm/kosa8/snapshot"
)

// The folders of a home.
const (
	recordsDir = "sandboxes"
	disksDir   = "disks"
	chunksDir  = "snapshots"
	imagesDir  = "images"
	scratchDir = "scratch"
	ledgersDir = "applied"
	exportsDir = "exports"
	jobsDir    = "jobs"
)

// recordsRoom is how much of the home's file system no guest can take.
const recordsRoom = 32 << 20

// Options configure a Manager. The zero value is valid.
type Options struct {
	Home     string       // the folder that holds all state; default DefaultHome
	Bundle   string       // the guest bundle's folder; by default it is searched for
	Logger   *slog.Logger // nil logs nothing
	Observer func(Timing) // called, perhaps concurrently, as each operation ends; it must be quick
	// MemoryReserve is how much of the host's memory a new machine must leave available. The default is 256 MiB.
	MemoryReserve int64
	// Proxy says which HTTP proxy, if any, carries a guest's TCP connection to https://HOST:PORT. nil is none.
	Proxy func(*url.URL) (*url.URL, error)
}

// A Manager owns the sandboxes, snapshots and images in one home folder. Only one may have a home open.
type Manager struct {
	options Options
	log     *slog.Logger
	lock    *lockfile.Lock
	disks   *cow.DiskStore
	chunks  *snapshot.Store
	images  *image.Store

	sandboxes *registry.Registry[*sandbox]
	records   *records.Store
	ledgers   *ledger.Store
	jobs      *jobs.Store
	secrets   *secret.Store
	pulls     sync.Map // by pullKey
	builds    sync.Map // by a builder's name, a channel that is full while it builds
	delegated sync.Map // by id, each *explore.Delegated that is running
	templates *templates.Cache[templateKey, *memSnapshot]
	imagePool *images.Pool
	pacer     pace.Pacer
	room      diskroom.Guard
	promised  atomic.Int64 // memory that operations under way are about to take
	retries   retries

	bundle  atomic.Pointer[bundle.Bundle] // set once a machine is first needed
	builtin atomic.Value                  // the built-in image's digest, once known

	// Tests replace these.
	available   func() (int64, error)
	outside     network.Outside
	holdTimeout time.Duration
	slept       func() bool

	ctx        context.Context // ends when Close begins
	cancel     context.CancelCauseFunc
	close      func() error
	calls      tasks.Group // end soon after ctx does
	jobRunners tasks.Group // detached jobs, which end or are suspended once their machines are saved
	saves      tasks.Group // background writes, which Close lets finish
	cleanups   tasks.Group // short clean-ups that a reply does not wait for
	garbage    atomic.Bool // the chunk store has something to collect
}

// DefaultHome returns $KOSA8_HOME, or else ~/.kosa8.
func DefaultHome() (string, error) { return local.Home("") }

// Open locks a home folder, making it if need be, and clears up after any crash. It needs no hypervisor.
// Sandboxes that Close saved resume in the background, and calls on them wait for that.
func Open(options Options) (_ *Manager, err error) {
	if options.MemoryReserve < 0 {
		return nil, fault.New(fault.Invalid, "the memory reserve cannot be negative")
	}
	options.MemoryReserve = cmp.Or(options.MemoryReserve, defaultReserve)
	if options.Home, err = local.Home(options.Home); err != nil {
		return nil, err
	}
	_, notice, err := cow.DefaultStrategy()
	if err != nil {
		return nil, err
	}
	m := &Manager{
		options:     options,
		log:         cmp.Or(options.Logger, slog.New(slog.DiscardHandler)),
		pacer:       pace.Pacer{Cores: runtime.NumCPU()},
		available:   hostmem.Available,
		holdTimeout: holdTimeout,
		outside:     network.Outside{Proxy: options.Proxy},
		sandboxes:   registry.New[*sandbox](),
		slept:       watchSleep(),
		room:        diskroom.Guard{Dir: filepath.Join(options.Home, scratchDir), Keep: recordsRoom},
		ledgers:     &ledger.Store{Dir: filepath.Join(options.Home, ledgersDir)},
	}
	m.records = records.New(m.path(recordsDir), m.syncDiskName)
	m.templates = templates.New[templateKey, *memSnapshot](&m.calls)
	if notice != "" {
		m.log.Warn(notice)
	}
	m.ctx, m.cancel = context.WithCancelCause(context.Background())
	m.close = sync.OnceValue(m.shutDown)
	if err = m.openStores(); err == nil {
		err = m.recover()
	}
	if err != nil {
		m.cancel(errClosed)
		return nil, errors.Join(fmt.Errorf("open %s: %w", options.Home, err), m.closeStores())
	}
	m.calls.Go(func() { m.every(m.housekeep) })
	m.calls.Go(func() { m.every(m.collect) })
	return m, nil
}

func (m *Manager) path(elements ...string) string {
	return filepath.Join(m.options.Home, filepath.Join(elements...))
}

func (m *Manager) openStores() (err error) {
	if err := os.MkdirAll(m.path(recordsDir), 0o700); err != nil {
		return fault.New(fault.Unavailable, "%w", err)
	}
	switch m.lock, err = lockfile.TryAcquire(m.path("sandboxes.lock")); {
	case errors.Is(err, lockfile.ErrLocked):
		return fault.New(fault.WrongState,
			"it is in use; stop the daemon or program that has it open, or choose another home")
	case err != nil:
		return fault.New(fault.Unavailable, "%w", err)
	}
	if err := records.CheckHome(m.path("home.json")); err != nil {
		return err
	}
	if err := errors.Join(os.RemoveAll(m.path(scratchDir)), os.Mkdir(m.path(scratchDir), 0o700)); err != nil {
		return err
	}
	if m.disks, err = cow.OpenDiskStore(m.path(disksDir)); err != nil {
		return err
	}
	m.disks.KeepFree(recordsRoom)
	if m.chunks, err = snapshot.Open(m.path(chunksDir)); err != nil {
		return err
	}
	if m.images, err = image.Open(m.path(imagesDir), ""); err != nil {
		return err
	}
	if m.jobs, err = jobs.Open(m.path(jobsDir), &m.room); err != nil {
		return err
	}
	if m.secrets, err = secret.Open(m.path(secret.Folder)); err != nil {
		return err
	}
	m.imagePool = images.New(m.images, m.imageRecorded)
	return atomicfile.SyncDir(m.options.Home)
}

func (m *Manager) closeStores() error {
	var errs []error
	if m.imagePool != nil {
		errs = append(errs, m.imagePool.Close())
	}
	if m.chunks != nil {
		errs = append(errs, m.chunks.Close())
	}
	if m.disks != nil {
		errs = append(errs, m.disks.Close())
	}
	if m.lock != nil {
		errs = append(errs, m.lock.Close())
	}
	return errors.Join(errs...)
}

// Close ends the calls in flight, lets checkpoints become durable, and saves each running or paused sandbox, and
// each detached job, for the next Open. A sandbox that cannot be saved is stopped with its disk intact, and named in
// the error.
func (m *Manager) Close() error { return m.close() }

func (m *Manager) shutDown() error {
	defer m.pacer.Hurry()()
	m.cancel(errClosed)
	m.calls.Drain()
	err := m.saveAll()
	m.jobRunners.Drain()
	for _, job := range m.jobs.Running() {
		err = errors.Join(err, job.Suspend())
	}
	m.saves.Drain()
	for _, s := range m.all() {
		s.checkpoints.Evict(history.All)
	}
	m.templates.Drop(func(templateKey) bool { return true })
	m.cleanups.Drain()
	return errors.Join(err, m.records.SyncAll(), m.closeStores())
}

// within runs a call that Close cancels and waits for.
func within[T any](ctx context.Context, m *Manager, call func(context.Context) (T, error)) (result T, err error) {
	// The call is counted first, so either Close waits for it or it sees that Close has begun.
	defer m.calls.Add()()
	if err := cmp.Or(fault.Cause(ctx), fault.Cause(m.ctx)); err != nil {
		return result, err
	}
	ctx, cancel := join(ctx, m.ctx)
	defer cancel()
	result, err = call(ctx)
	return result, fault.Explain(ctx, err)
}

// do is within for a call with no result.
func (m *Manager) do(ctx context.Context, call func(context.Context) error) error {
	_, err := within(ctx, m, func(ctx context.Context) (any, error) { return nil, call(ctx) })
	return err
}

// Get returns the sandbox that has a name now. The handle follows it through Rename, Rewind and promotion.
func (m *Manager) Get(name string) (*Sandbox, error) {
	if s := m.sandboxes.ByName(name); s != nil {
		return s.handle, nil
	}
	return nil, errNoSandbox(name)
}

// List describes every sandbox, oldest first.
func (m *Manager) List() []Info {
	list := []Info{}
	for _, s := range m.all() {
		list = append(list, s.Info())
	}
	return list
}

// all returns every sandbox, oldest first.
func (m *Manager) all() []*sandbox {
	return slices.SortedFunc(slices.Values(m.sandboxes.All()), func(a, b *sandbox) int {
		return cmp.Or(a.created.Compare(b.created), cmp.Compare(a.id, b.id))
	})
}

// logErr logs the failure of a step that nobody waits for, or whose failure does not undo the operation.
func (m *Manager) logErr(step string, err error) {
	if err != nil {
		m.log.Warn("could not "+step, "error", err)
	}
}

// ErrorCode returns the stable code of an error from this package: invalid_argument, not_found, already_exists,
// wrong_state, conflict, unauthorized, forbidden, resource_exhausted, corrupt, incompatible, unavailable,
// guest_failed, timeout, canceled or internal. It returns "" for nil.
func ErrorCode(err error) string { return string(fault.CodeOf(err)) }

var errClosed = fault.New(fault.Unavailable, "kosa8 is shutting down")

func errNoSandbox(name string) error {
	return fault.New(fault.NotFound, "no sandbox is named %q", name)
}

func errRemoved(name string) error {
	return fault.New(fault.NotFound, "sandbox %s has been removed", name)
}

// join returns a context that also ends, with the same cause, when other does.
func join(ctx, other context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	stop := context.AfterFunc(other, func() { cancel(context.Cause(other)) })
	return ctx, func() { stop(); cancel(nil) }
}
