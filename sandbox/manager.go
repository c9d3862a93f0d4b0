package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kosa8-vmm/kosa8/cow"
	"github.com/kosa8-vmm/kosa8/guest/bundle"
	"github.com/kosa8-vmm/kosa8/internal/api/local"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/lockfile"
	"github.com/kosa8-vmm/kosa8/internal/network"
	"github.com/kosa8-vmm/kosa8/internal/storage/image"
	"github.com/kosa8-vmm/kosa8/sandbox/internal/hostmem"
	"github.com/kosa8-vmm/kosa8/snapshot"
)

// The folders of a home.
const (
	recordsDir = "sandboxes"
	disksDir   = "disks"
	chunksDir  = "snapshots"
	imagesDir  = "images"
	scratchDir = "scratch"
)

// Options configure a Manager. The zero value is valid.
type Options struct {
	Home     string       // the folder that holds all state; default DefaultHome
	Bundle   string       // the guest bundle's folder; by default it is searched for
	Logger   *slog.Logger // nil logs nothing
	Observer func(Timing) // called, perhaps concurrently, as each operation ends; it must be quick
	// MemoryReserve is how much of the host's memory a new machine must leave available. The default is 256 MiB.
	MemoryReserve int64
}

// A Manager owns the sandboxes, snapshots and images in one home folder. Only one may have a home open.
type Manager struct {
	options Options
	log     *slog.Logger
	origin  string // this home's id, which tells its own snapshots from foreign ones
	lock    *lockfile.Lock
	disks   *cow.DiskStore
	chunks  *snapshot.Store
	images  *image.Store

	// Tests replace these.
	available    func() (int64, error)
	outside      network.Outside
	holdPatience time.Duration

	ctx     context.Context // ends when Close begins
	cancel  context.CancelCauseFunc
	close   func() error
	calls   tasks       // end soon after ctx does
	saves   tasks       // background writes, which Close lets finish
	chores  tasks       // short clean-ups that a reply does not wait for
	garbage atomic.Bool // the chunk store has something to collect

	mu        sync.Mutex
	names     map[string]*sandbox // a nil value reserves the name
	byID      map[string]*sandbox
	templates map[templateKey]*template
	pins      map[string]int         // images in use that no record may show yet, by digest
	files     map[string]*image.File // open images, by digest
	bundle    *bundle.Bundle         // set once a machine is first needed
	builtin   string                 // the built-in image's digest, once known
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
		options:      options,
		log:          cmp.Or(options.Logger, slog.New(slog.DiscardHandler)),
		available:    hostmem.Available,
		holdPatience: holdPatience,
		names:        map[string]*sandbox{},
		byID:         map[string]*sandbox{},
		templates:    map[templateKey]*template{},
		pins:         map[string]int{},
		files:        map[string]*image.File{},
	}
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
	m.calls.start(func() { m.every(m.housekeep) })
	m.calls.start(func() { m.every(m.collect) })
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
		return fault.New(fault.WrongState, "it is in use; stop the daemon or program that has it open, or choose another home")
	case err != nil:
		return fault.New(fault.Unavailable, "%w", err)
	}
	if m.origin, err = m.readOrigin(); err != nil {
		return err
	}
	if err := errors.Join(os.RemoveAll(m.path(scratchDir)), os.Mkdir(m.path(scratchDir), 0o700)); err != nil {
		return err
	}
	if m.disks, err = cow.OpenDiskStore(m.path(disksDir)); err != nil {
		return err
	}
	if m.chunks, err = snapshot.Open(m.path(chunksDir)); err != nil {
		return err
	}
	m.images, err = image.Open(m.path(imagesDir), "")
	return err
}

func (m *Manager) closeStores() error {
	var errs []error
	for _, file := range m.files {
		errs = append(errs, file.Close())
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

// Close ends the calls in flight, lets checkpoints become durable, and saves each running or paused sandbox for
// the next Open. One that cannot be saved is stopped with its disk intact, and named in the error.
func (m *Manager) Close() error { return m.close() }

func (m *Manager) shutDown() error {
	m.mu.Lock()
	m.cancel(errClosed)
	m.mu.Unlock()
	m.calls.drain()
	err := m.saveAll()
	m.saves.drain()
	for _, s := range m.all() {
		s.shedCheckpoints(func(*checkpoint) bool { return true })
	}
	m.dropTemplates(func(templateKey) bool { return true })
	m.chores.drain()
	m.syncRecords()
	return errors.Join(err, m.closeStores())
}

// enter begins a call that Close must cancel and wait for.
func (m *Manager) enter(ctx context.Context) (_ context.Context, leave func(), _ error) {
	if ctx.Err() != nil {
		return nil, nil, cause(ctx)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.ctx.Err() != nil {
		return nil, nil, errClosed
	}
	done := m.calls.add()
	ctx, cancel := join(ctx, m.ctx)
	return ctx, func() { cancel(); done() }, nil
}

// within runs a call that Close cancels and waits for.
func within[T any](ctx context.Context, m *Manager, call func(context.Context) (T, error)) (result T, err error) {
	ctx, leave, err := m.enter(ctx)
	if err != nil {
		return result, err
	}
	defer leave()
	result, err = call(ctx)
	return result, explain(ctx, err)
}

// do is within for a call with no result.
func (m *Manager) do(ctx context.Context, call func(context.Context) error) error {
	_, err := within(ctx, m, func(ctx context.Context) (any, error) { return nil, call(ctx) })
	return err
}

// Get returns the sandbox that has a name now. The handle follows it through Rename, Rewind and promotion.
func (m *Manager) Get(name string) (*Sandbox, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if s := m.names[name]; s != nil {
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
	m.mu.Lock()
	all := make([]*sandbox, 0, len(m.byID))
	for _, s := range m.byID {
		all = append(all, s)
	}
	m.mu.Unlock()
	slices.SortFunc(all, func(a, b *sandbox) int { return cmp.Or(a.created.Compare(b.created), cmp.Compare(a.id, b.id)) })
	return all
}

// admit makes sandboxes visible under the names that were reserved for them, all at once.
func (m *Manager) admit(sandboxes ...*sandbox) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, s := range sandboxes {
		m.names[s.Name()], m.byID[s.id] = s, s
	}
}

// note logs the failure of a step that nobody waits for, or whose failure does not undo the operation.
func (m *Manager) note(step string, err error) {
	if err != nil {
		m.log.Warn("could not "+step, "error", err)
	}
}
