package guest

import "context"

// CallFromALaterHost makes a request that no agent knows yet.
func (c *Client) CallFromALaterHost(ctx context.Context) error { return c.call(ctx, exchange{op: 250}) }
