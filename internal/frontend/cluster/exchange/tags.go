package exchange

import (
	"context"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"time"

	"github.com/google/go-containerregistry/pkg/v1/remote"
	"golang.org/x/sync/errgroup"
)

// Life is how long an explore's tags are left alone. A registry has no TTL, so later explores delete them.
const Life = 7 * 24 * time.Hour

// Requests is how many a client has under way at once.
const Requests = 8

// A Prefix starts the tags of one explore.
type Prefix string

var ourTag = regexp.MustCompile(`^(kosa8-(\d{10})-([0-9a-f]{12}))-(plan|\d+)$`)

// NewPrefix is for a job that starts now.
func NewPrefix(job string, now time.Time) Prefix {
	return Prefix(fmt.Sprintf("kosa8-%d-%s", now.Unix(), job))
}

func (p Prefix) plan() string           { return string(p) + "-plan" }
func (p Prefix) share(share int) string { return fmt.Sprintf("%s-%d", p, share) }

// A Listing is the tags of a repository.
type Listing []string

// List asks for them.
func (r *Repository) List(ctx context.Context) (Listing, error) {
	tags, err := r.puller.List(ctx, r.name)
	return tags, r.registry.Explain(err)
}

// Find returns the prefix of the first of some jobs that has a plan which is not about to expire.
func (l Listing) Find(jobs []string, now time.Time) (job string, _ Prefix) {
	for _, job := range jobs {
		for _, tag := range l {
			if m := ourTag.FindStringSubmatch(tag); m != nil && m[3] == job && m[4] == "plan" &&
				!expired(m, now.Add(Life/2)) {
				return job, Prefix(m[1])
			}
		}
	}
	return "", ""
}

func expired(match []string, now time.Time) bool {
	started, _ := strconv.ParseInt(match[2], 10, 64) // it is 10 digits
	return now.Sub(time.Unix(started, 0)) > Life
}

// Clean deletes the progress of an explore that has ended, and all that has expired of any. Its plan stays, since the
// next explore builds on that origin.
func (r *Repository) Clean(ctx context.Context, ended Prefix, now time.Time) error {
	tags, err := r.List(ctx)
	if err != nil {
		return err
	}
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(Requests)
	options := append(slices.Clip(r.registry.Options), remote.WithContext(ctx))
	for _, tag := range tags {
		m := ourTag.FindStringSubmatch(tag)
		if m != nil && (Prefix(m[1]) == ended && m[4] != "plan" || expired(m, now)) {
			group.Go(func() error {
				digest, err := r.head(ctx, tag)
				if digest == "" {
					return err
				}
				return r.registry.Explain(remote.Delete(r.name.Digest(digest), options...))
			})
		}
	}
	return group.Wait()
}
