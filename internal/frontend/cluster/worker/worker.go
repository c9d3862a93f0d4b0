// Package worker runs one share of an explore, in a pod: it restores the origin, forks a branch for each variant, and
// commits what comes of them to the registry. It holds no locks.
package worker

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/url"
	"path/filepath"
	"slices"
	"strings"

	"github.com/kosa8-vmm/kosa8/internal/api/delegate"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/remedy"
	"github.com/kosa8-vmm/kosa8/internal/frontend/cluster/exchange"
	"github.com/kosa8-vmm/kosa8/internal/network/secret"
	"github.com/kosa8-vmm/kosa8/sandbox"
	"github.com/kosa8-vmm/kosa8/vmm"
)

// Config says which share to run.
type Config struct {
	Repository, Plan string // the plan by its digest
	Share            int
	Node             string
	Private          exchange.Private
	Home             string // an empty folder
	Proxy            func(*url.URL) (*url.URL, error)
}

// Unfit is a failure that another try on this node would meet again.
type Unfit struct{ error }

func (u Unfit) Unwrap() error { return u.error }

// Run returns once every variant of the share has an outcome, or one has passed and that is enough.
func Run(ctx context.Context, c Config) error {
	if err := vmm.Check(); err != nil {
		return Unfit{fault.New(fault.CodeOf(err), "%sA pod gets KVM from its node, by privilege or --kvm-resource, "+
			"and --pod-template can choose the nodes", strings.TrimSuffix(err.Error(), remedy.TryLab()))}
	}
	repository, err := exchange.Open(ctx, c.Repository, &c.Private.Login)
	if err != nil {
		return cannotPull(ctx, err)
	}
	plan, origin, err := repository.PullPlan(ctx, c.Plan)
	if err != nil {
		return cannotPull(ctx, err)
	}
	s := &share{Config: c, repository: repository, plan: plan}
	todo, err := s.takeOver(ctx)
	if len(todo) == 0 {
		return err
	}
	if err := secret.Unpack(filepath.Join(c.Home, secret.Folder), c.Private.Secrets); err != nil {
		return err
	}
	manager, err := sandbox.Open(sandbox.Options{Home: c.Home, Proxy: c.Proxy})
	if err != nil {
		return err
	}
	s.runner = delegate.RunnerOfManager(manager)
	if err = s.restore(ctx, origin); err == nil {
		err = s.run(ctx, todo)
	}
	return errors.Join(err, s.runner.Close(), manager.Close())
}

// cannotPull leaves it to Kubernetes to try again only if the registry was reached, and was busy.
func cannotPull(ctx context.Context, err error) error {
	_, unreachable := errors.AsType[*net.OpError](err)
	err = fmt.Errorf("cannot pull the snapshot: %w", fault.Explain(ctx, err))
	if ctx.Err() != nil || fault.CodeOf(err) == fault.Unavailable && !unreachable {
		return err
	}
	return Unfit{err}
}

func (s *share) restore(ctx context.Context, origin exchange.Origin) (err error) {
	for _, stream := range origin {
		body := s.repository.Download(ctx, stream, nil)
		if err = errors.Join(s.runner.Receive(ctx, body), body.Close()); err != nil {
			break
		}
	}
	if err == nil {
		err = s.runner.Restore(ctx, s.plan.Parent)
	}
	lasting := []fault.Code{fault.Incompatible, fault.Conflict, fault.NotFound, fault.Unauthorized}
	if slices.Contains(lasting, fault.CodeOf(err)) {
		return Unfit{err}
	}
	return err
}
