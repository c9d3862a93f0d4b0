package client

import (
	"context"

	"github.com/kosa8-vmm/kosa8/internal/api/wire"
	"github.com/kosa8-vmm/kosa8/internal/network/netrule"
)

// SetSecret stores a value that the gateway puts into HTTPS requests to hosts, each HOST or HOST:PORT, for sandboxes
// that were granted it. Setting it again takes effect at each one's next request; with no hosts, it keeps its own.
func (c *Client) SetSecret(ctx context.Context, name, value string, hosts []string) (Secret, error) {
	if err := netrule.CheckSecretName(name); err != nil { // the daemon logs names
		return Secret{}, typed(err)
	}
	return call(ctx, c, wire.SetSecret, name, wire.SecretRequest{Value: value, Hosts: hosts})
}

// Secrets describes the secrets, by name. Nothing returns a value.
func (c *Client) Secrets(ctx context.Context) ([]Secret, error) {
	return call(ctx, c, wire.Secrets, "", wire.None{})
}

// RemoveSecret withdraws a secret from every sandbox.
func (c *Client) RemoveSecret(ctx context.Context, name string) error {
	return only(call(ctx, c, wire.RemoveSecret, name, wire.None{}))
}
