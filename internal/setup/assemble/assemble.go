// Package assemble makes a guest bundle from a distribution's packages, without root. It holds no locks.
package assemble

import (
	"bytes"
	"cmp"
	"context"
	"debug/elf"
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"

	"github.com/kosa8-vmm/kosa8/guest/bundle"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/guest/manifest"
	"github.com/kosa8-vmm/kosa8/internal/setup/debs"
	"github.com/kosa8-vmm/kosa8/internal/setup/initramfs"
)

var machines = map[string]elf.Machine{"amd64": elf.EM_X86_64, "arm64": elf.EM_AARCH64}

// Options say where the parts come from. By default the kernel and BusyBox come from apt, or else from this machine's
// own installation.
type Options struct {
	Arch    string   // amd64 or arm64; "" is this machine's
	Agent   string   // "" is kosa8-guest beside this program
	Mirror  string   // the URL of a Debian mirror, to use instead of apt; "" is $KOSA8_MIRROR
	Kernel  []string // the kernel and its modules: .deb files or URLs, or one folder laid out as / is
	Busybox string   // a static BusyBox: the program, a .deb file or the URL of one
	Refresh bool     // ask again, even if packages are cached

	debs.Downloader // its Progress may be nil, and also hears what the kernel lacks
	mirror          *debs.Mirror
}

// Bundle assembles a bundle in dir. One that is there already is replaced only on success.
func Bundle(ctx context.Context, dir string, o Options) (*bundle.Bundle, error) {
	o.Arch = cmp.Or(o.Arch, runtime.GOARCH)
	if machines[o.Arch] == 0 {
		return nil, fault.New(fault.Invalid, "unknown architecture %q: use amd64 or arm64", o.Arch)
	}
	if o.Progress == nil {
		o.Progress = func(string) {}
	}
	o.mirror = debs.NewMirror(o.Mirror, o.Downloader)
	dir, err := filepath.Abs(dir)
	if err != nil {
		return nil, err
	}
	if entries, _ := os.ReadDir(dir); len(entries) > 0 {
		if _, err := os.Stat(filepath.Join(dir, manifest.FileName)); err != nil {
			return nil, fault.New(fault.Exists,
				"%s holds something other than a guest bundle: remove it, or name another folder", dir)
		}
	}
	agent, err := o.agent()
	if err != nil {
		return nil, err
	}
	if err := os.MkdirAll(filepath.Dir(dir), 0o700); err != nil {
		return nil, err
	}
	work, err := os.MkdirTemp(filepath.Dir(dir), ".assemble-")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(work)

	staged := filepath.Join(work, "new")
	if err := o.stage(ctx, staged, work, agent); err != nil {
		return nil, err
	}
	if err := replace(dir, staged, filepath.Join(work, "old")); err != nil {
		return nil, err
	}
	m, err := manifest.Read(dir)
	if err != nil {
		return nil, err
	}
	return &bundle.Bundle{Dir: dir, Arch: m.Arch, KernelRelease: m.KernelRelease, Digest: m.Digest}, nil
}

func (o Options) agent() ([]byte, error) {
	if o.Agent == "" {
		self, err := os.Executable()
		if err == nil {
			self, err = filepath.EvalSymlinks(self)
		}
		if err != nil {
			return nil, err
		}
		o.Agent = filepath.Join(filepath.Dir(self), "kosa8-guest")
	}
	agent, err := readStatic(o.Agent, o.Arch)
	if err != nil {
		return nil, fault.New(fault.Unavailable, "no guest agent: %w; build it with "+
			"`CGO_ENABLED=0 GOOS=linux GOARCH=%s go build -o %s ./cmd/kosa8-guest`", err, o.Arch, o.Agent)
	}
	return agent, nil
}

// readStatic returns a Linux program for arch that needs no libraries.
func readStatic(path, arch string) ([]byte, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	program, err := elf.NewFile(bytes.NewReader(data))
	if err != nil || program.Machine != machines[arch] {
		return nil, fault.New(fault.Incompatible, "%s is not a program for linux/%s", path, arch)
	}
	for _, segment := range program.Progs {
		if segment.Type == elf.PT_INTERP {
			return nil, fault.New(fault.Incompatible, "%s is not statically linked", path)
		}
	}
	return data, nil
}

func (o Options) stage(ctx context.Context, dir, work string, agent []byte) error {
	kernel, err := o.kernel(ctx, work)
	if err != nil {
		return err
	}
	busybox, err := o.busybox(ctx, work)
	if err != nil {
		return err
	}
	if kernel.lacks != "" {
		o.Progress("warning: " + kernel.name + " lacks " + kernel.lacks)
	}
	files, err := notices(kernel, busybox)
	if err != nil {
		return err
	}
	files[manifest.KernelFile] = kernel.data
	contents, err := spareFiles(kernel.spare, kernel.modules)
	if err != nil {
		return err
	}
	contents["/init"] = agent
	if files[manifest.InitramfsFile], err = initramfs.Build(contents, kernel.modules); err != nil {
		return err
	}
	if files[manifest.BuiltinFile], err = builtinImage(busybox.data, o.Arch); err != nil {
		return err
	}
	// A bundle holds no secret, and an installed one serves every user.
	if err := os.MkdirAll(filepath.Join(dir, noticeDir), 0o755); err != nil {
		return err
	}
	for name, data := range files {
		if err := os.WriteFile(filepath.Join(dir, name), data, 0o644); err != nil {
			return err
		}
	}
	described, err := manifest.Describe(dir, o.Arch, kernel.release)
	if err != nil {
		return err
	}
	encoded, err := json.MarshalIndent(described, "", "  ")
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(dir, manifest.FileName), append(encoded, '\n'), 0o644)
}

// replace moves staged to dir. An equal, intact bundle is left in place, for the sake of those who are reading it.
func replace(dir, staged, trash string) error {
	next, err := manifest.Read(staged)
	if err != nil {
		return err
	}
	if old, err := manifest.Read(dir); err == nil && old.Digest == next.Digest && manifest.Verify(dir) == nil {
		return nil
	}
	if err := os.Rename(dir, trash); errors.Is(err, fs.ErrNotExist) {
		return os.Rename(staged, dir)
	} else if err != nil {
		return err
	}
	if err := os.Rename(staged, dir); err != nil {
		return errors.Join(err, os.Rename(trash, dir))
	}
	return nil
}
