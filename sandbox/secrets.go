package sandbox

import (
	"bytes"
	"context"
	"os"
	"slices"

	"github.com/kosa8-vmm/kosa8/internal/api/local"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/guest/agentproto"
	"github.com/kosa8-vmm/kosa8/internal/network/secret"
)

// SetSecret stores a value that the gateway puts into HTTPS requests to hosts, each HOST or HOST:PORT, for sandboxes
// that were granted it. Setting it again takes effect at each one's next request; with no hosts, it keeps its own.
func (m *Manager) SetSecret(name, value string, hosts []string) (Secret, error) {
	return within(context.Background(), m, func(context.Context) (Secret, error) {
		return m.secrets.Set(name, value, hosts)
	})
}

// Secrets describes the secrets, by name. Nothing returns a value.
func (m *Manager) Secrets() ([]Secret, error) { return m.secrets.List() }

// RemoveSecret withdraws a secret from every sandbox, which then sends only its placeholder.
func (m *Manager) RemoveSecret(name string) error {
	return m.do(context.Background(), func(context.Context) error { return m.secrets.Remove(name) })
}

// environment is what every command and container of the sandbox gets.
func (s spec) environment() (env []string) {
	if len(s.Rules.Secrets) == 0 {
		return s.Env
	}
	env = append(agentproto.TrustEnv(), s.Env...)
	for _, name := range s.Rules.Secrets {
		env = append(env, name+"="+secret.Placeholder(name))
	}
	return env
}

// maxBundle keeps the host's and the image's together within what the guest has room for.
const maxBundle = 768 << 10

// trustGateway has a running guest trust the gateway, if it has secrets. The bundle takes the place of the image's own,
// so it has those too, and the host's for an image that gets its own only later.
func (i *instance) trustGateway(ctx context.Context, r *record) error {
	if len(r.Rules.Secrets) == 0 {
		return nil
	}
	authority, err := i.m.secrets.Authority()
	if err != nil {
		return err
	}
	err = i.ask(ctx, func(ctx context.Context) error {
		ofHost := firstBundle(os.ReadFile)
		ofImage := firstBundle(func(path string) ([]byte, error) {
			content := local.Bounded{Room: maxBundle}
			err := i.agent.ReadFile(ctx, "", path, &content)
			return content.Data, err
		})
		return i.agent.Trust(
			ctx,
			authority,
			bytes.Join(slices.CompactFunc([][]byte{ofImage, ofHost}, bytes.Equal), []byte("\n")),
		)
	})
	if fault.CodeOf(err) == fault.Incompatible {
		return fault.New(fault.Incompatible, "a snapshot from an older release cannot be given secrets; "+
			"restore it without, stop and start that sandbox, and take a new snapshot")
	}
	return err
}

func firstBundle(read func(path string) ([]byte, error)) []byte {
	for _, path := range secret.SystemBundles {
		if data, err := read(path); err == nil && len(data) <= maxBundle {
			return data
		}
	}
	return nil
}
