package exchange

import (
	"context"
	"encoding/json"
	"io"
	"slices"
	"strconv"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/api/types"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/network/secret"
	"github.com/kosa8-vmm/kosa8/internal/storage/image"
)

// A Plan is what every pod of an explore is given, but for what is Private.
type Plan struct {
	Prefix   Prefix    `json:"prefix"`
	Parent   string    `json:"parent"`
	Variants []Variant `json:"variants"`
	Shares   int       `json:"shares"`

	Options   types.ExploreOptions `json:"options"` // its MaxConcurrency is for each pod
	Timeout   time.Duration        `json:"timeout"`
	Keep      []int                `json:"keep,omitempty"` // as in delegate.Delegation
	KeepBest  bool                 `json:"keep_best"`
	WholeLogs bool                 `json:"whole_logs"` // and not just their ends
}

// A Variant is a command, and the name of its branch.
type Variant struct {
	Name    string `json:"name"`
	Label   string `json:"label,omitempty"`
	Command string `json:"command"`
}

// Private is what goes in a Kubernetes Secret, and never in the registry.
type Private struct {
	Login   image.Login   `json:"login"`
	Env     []string      `json:"env,omitempty"`
	Secrets secret.Parcel `json:"secrets"`
}

// Share lists the indexes, from 1, of a pod's variants. They are dealt in turn, as neighbours tend to take as long.
func (p *Plan) Share(share int) (indexes []int) {
	for index := share + 1; index <= len(p.Variants); index += p.Shares {
		indexes = append(indexes, index)
	}
	return indexes
}

// An Origin is a whole snapshot, followed by any differences.
type Origin []Stream

// maxDifferences bounds the requests and the imports with which each pod starts.
const maxDifferences = 32

// Extensible reports whether one more difference would serve pods better than a whole snapshot.
func (o Origin) Extensible() bool {
	var changes int64
	for _, difference := range o[1:] {
		changes += difference.Size()
	}
	return len(o) <= maxDifferences && changes < o[0].Size()
}

// Next names the stream that would follow.
func (o Origin) Next() string { return "origin-" + strconv.Itoa(len(o)) }

const planStream = "plan"

// PushPlan returns the digest by which pods ask for it.
func (r *Repository) PushPlan(ctx context.Context, plan *Plan, origin Origin) (string, error) {
	encode := func(w io.Writer) error { return json.NewEncoder(w).Encode(plan) }
	stream, err := r.Upload(ctx, planStream, encode, nil)
	if err != nil {
		return "", err
	}
	return r.put(ctx, plan.Prefix.plan(), plan.Prefix, slices.Concat(origin, []Stream{stream}))
}

func splitPlan(streams []Stream, err error) (Origin, Stream, error) {
	last := len(streams) - 1
	if err == nil && (last < 1 || streams[last].Name != planStream) {
		err = fault.New(fault.Corrupt, "the registry holds no plan under the explore's name")
	}
	if err != nil {
		return nil, Stream{}, err
	}
	return streams[:last], streams[last], nil
}

// PullPlan undoes PushPlan.
func (r *Repository) PullPlan(ctx context.Context, digest string) (*Plan, Origin, error) {
	origin, stream, err := splitPlan(r.get(ctx, r.name.Digest(digest), new(Prefix)))
	if err != nil {
		return nil, nil, err
	}
	body := r.Download(ctx, stream, nil)
	defer body.Close()
	data, err := io.ReadAll(body)
	if err != nil {
		return nil, nil, err
	}
	plan := new(Plan)
	if json.Unmarshal(data, plan) != nil || plan.Shares < 1 || plan.Options.MaxConcurrency < 1 {
		return nil, nil, fault.New(fault.Corrupt, "the explore's plan is damaged")
	}
	return plan, origin, nil
}

// OriginOf returns an earlier explore's.
func (r *Repository) OriginOf(ctx context.Context, earlier Prefix) (Origin, error) {
	origin, _, err := splitPlan(r.get(ctx, r.name.Tag(earlier.plan()), new(Prefix)))
	return origin, err
}
