package launch

import (
	"cmp"
	"context"
	"encoding/json"
	"os"
	"path/filepath"
	"slices"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/internal/api/local"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/frontend/cluster/exchange"
	"github.com/kosa8-vmm/kosa8/internal/frontend/cluster/kube"
	"github.com/kosa8-vmm/kosa8/internal/network/secret"
	"github.com/kosa8-vmm/kosa8/internal/storage/image/source"
)

// addPrivate gives a spec what goes in its Secret.
func (r *run) addPrivate(ctx context.Context, spec *kube.Spec, daemon client.Status, granted, env []string) error {
	login, err := source.FindLogin(ctx, r.Options.Registry)
	if err != nil {
		return err
	}
	private := exchange.Private{Login: *cmp.Or(login, &source.Login{}), Env: env}
	if len(granted) > 0 {
		if private.Secrets, err = r.packSecrets(ctx, daemon, granted); err != nil {
			return err
		}
	}
	logins := map[string]any{}
	if l := private.Login; l.Password != "" {
		logins[r.repository.Host()] = map[string]string{"username": l.Username, "password": l.Password}
	}
	if spec.DockerConfig, err = json.Marshal(map[string]any{"auths": logins}); err != nil {
		return err
	}
	spec.Private, err = json.Marshal(private)
	return err
}

// packSecrets does not ask the daemon for values, since its API gives none. If its home is not here to be read, they
// come from the environment, as they do for kosa8 secret set.
func (r *run) packSecrets(ctx context.Context, daemon client.Status, granted []string) (p secret.Parcel, _ error) {
	if home, err := local.Home(""); err == nil && home == daemon.Home && os.Getenv("KOSA8_HOST") == "" {
		return secret.Pack(filepath.Join(home, secret.Folder), granted)
	}
	stored, err := r.daemon.Secrets(ctx)
	for _, s := range stored {
		if !slices.Contains(granted, s.Name) {
			continue
		}
		value := os.Getenv(s.Name)
		if value == "" {
			return p, fault.New(fault.Invalid, "the sandbox has the secret %s, and its daemon is elsewhere and "+
				"gives out no value; set the variable %[1]s for this command", s.Name)
		}
		p.Secrets = append(p.Secrets, secret.Packed{Name: s.Name, Value: value, Hosts: s.Hosts})
	}
	return p, err
}
