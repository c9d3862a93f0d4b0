package agent

import (
	"bytes"
	"errors"
	"os"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/guest/agentproto"
	"github.com/kosa8-vmm/kosa8/internal/network/netrule"
)

const (
	identityDir     = "/run/kosa8" // the same path in every container
	etcDir          = "/run/etc"   // holds etcFiles
	defaultHostname = "kosa8"
	maxHostname     = 64
)

// etcFiles are mounted into every container's /etc.
var etcFiles = []string{"hosts", "hostname", "resolv.conf"}

func (a *agent) wake(c *call, w *agentproto.Wake) error {
	return a.gate.wake(c.serial, c.header.Session, func() error {
		err := errors.Join(reseed(a.random, w.Entropy), setClock(w.Clock), a.setIdentity(c, &w.Identity))
		if w.KeepTracking {
			return err
		}
		if a.tracker.stop(); w.TrackChanges {
			a.tracker.start()
			a.atWake.Store(new(a.tally()))
		}
		return err
	})
}

func setClock(clock agentproto.Clock) error {
	now := unix.NsecToTimespec(clock.UnixNano)
	return os.NewSyscallError("setting the clock", unix.ClockSettime(unix.CLOCK_REALTIME, &now))
}

func (a *agent) setIdentity(_ *call, id *agentproto.Identity) error {
	renamed, err := a.identity.set(*id)
	if err != nil || !renamed {
		return err
	}
	for _, c := range a.registry.all() {
		if in, _ := c.current(); in != nil {
			// A container that has just exited needs no name.
			if err := in.adoptHostname(); err != nil && !errors.Is(err, errExited) {
				return err
			}
		}
	}
	return nil
}

// identity keeps the files that tell workloads which machine they are in.
type identity struct {
	mu       sync.Mutex // guards the fields below
	file     int
	size     int
	hostname string
}

func newIdentity() (*identity, error) {
	file, err := unix.Open(identityDir+"/identity", unix.O_CREAT|unix.O_WRONLY|unix.O_CLOEXEC, 0o644)
	if err != nil {
		return nil, err
	}
	err = errors.Join(
		os.WriteFile(etcDir+"/resolv.conf", []byte("nameserver "+netrule.GatewayAddr+"\n"), 0o644),
		os.WriteFile(etcDir+"/hosts", []byte("127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n"+
			netrule.HostAddr+"\t"+netrule.HostName+"\n"), 0o644),
	)
	if err != nil {
		return nil, err
	}
	i := &identity{file: file}
	_, err = i.set(agentproto.Identity{Hostname: defaultHostname})
	return i, err
}

// set reports whether the host name changed.
func (i *identity) set(id agentproto.Identity) (renamed bool, err error) {
	if strings.ContainsAny(id.Name, "\n\x00") || strings.ContainsAny(id.Hostname, " \t\n\x00#") {
		return false, fault.New(fault.Invalid, "%q with host name %q cannot name a guest", id.Name, id.Hostname)
	}
	i.mu.Lock()
	defer i.mu.Unlock()
	// Rewriting in place touches far fewer pages than replacing the file, and also serves readers that keep it open.
	text := append(append(make([]byte, 0, 128), "name="...), id.Name...)
	text = append(strconv.AppendUint(append(text, "\ngeneration="...), id.Generation, 10), '\n')
	if _, err = unix.Pwrite(i.file, text, 0); err == nil && len(text) < i.size {
		err = unix.Ftruncate(i.file, int64(len(text)))
	}
	if err != nil {
		return false, os.NewSyscallError("writing the identity file", err)
	}
	i.size = len(text)
	hostname := id.Hostname[:min(len(id.Hostname), maxHostname)]
	if hostname == "" || hostname == i.hostname {
		return false, nil
	}
	hosts, err := os.ReadFile(etcDir + "/hosts")
	if err != nil {
		return false, err
	}
	// Lines that the user added to the hosts file stay.
	hosts = bytes.Replace(hosts, hostsLine(i.hostname), nil, 1)
	i.hostname = hostname
	return true, errors.Join(
		unix.Sethostname([]byte(hostname)),
		os.WriteFile(etcDir+"/hostname", []byte(hostname+"\n"), 0o644),
		os.WriteFile(etcDir+"/hosts", append(hostsLine(hostname), hosts...), 0o644),
	)
}

func hostsLine(hostname string) []byte { return []byte("127.0.1.1\t" + hostname + "\n") }
