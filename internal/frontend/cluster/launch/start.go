package launch

import (
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/units"
	"github.com/kosa8-vmm/kosa8/internal/frontend/cluster/exchange"
	"github.com/kosa8-vmm/kosa8/internal/frontend/cluster/kube"
	"github.com/kosa8-vmm/kosa8/internal/frontend/cluster/workerimage"
)

// start pushes all that the pods will pull, and makes the Job.
func (r *run) start(ctx context.Context, spec *kube.Spec, earlier []string) (err error) {
	if r.Options.WorkerImage == "" {
		if spec.Image, err = r.pushWorker(ctx, spec.Arch); err != nil {
			return err
		}
	}
	origin, err := r.pushOrigin(ctx, earlier)
	if err == nil {
		spec.Plan, err = r.repository.PushPlan(ctx, &r.Plan, origin)
	}
	if err != nil {
		return fmt.Errorf("push the snapshot: %w", err)
	}
	what := "the snapshot"
	if len(origin) > 1 {
		what = "what has changed since the last snapshot"
	}
	r.notice(fmt.Sprintf("pushed %s: %s", what, units.FormatSize(origin[len(origin)-1].Size())))
	r.Created = time.Now().Round(0) // the cluster's clock goes on while this machine sleeps
	if err := r.cluster.Create(ctx, spec); err != nil {
		return err
	}
	r.notice(fmt.Sprintf("started Job %s in namespace %s", spec.Name, r.cluster.Namespace))
	return nil
}

// pushOrigin sends only a difference, if the repository has an origin that the daemon has too.
func (r *run) pushOrigin(ctx context.Context, earlier []string) (origin exchange.Origin, err error) {
	since := ""
	if len(earlier) > 0 {
		if since, origin, err = r.findOrigin(ctx, earlier); err != nil {
			r.notice(fmt.Sprintf("warning: the whole snapshot is pushed, since the last cannot be found: %v", err))
		}
	}
	export := func(w io.Writer) error { return r.home.ExportOrigin(ctx, r.Job, since, w) }
	stream, err := r.repository.Upload(ctx, origin.Next(), export, r.bar("snapshot", "uploading"))
	return append(origin, stream), err
}

func (r *run) findOrigin(ctx context.Context, earlier []string) (job string, _ exchange.Origin, _ error) {
	tags, err := r.repository.List(ctx)
	job, prefix := tags.Find(earlier, time.Now())
	if job == "" {
		if fault.CodeOf(err) == fault.NotFound { // a new repository
			err = nil
		}
		return "", nil, err
	}
	origin, err := r.repository.OriginOf(ctx, prefix)
	if err != nil || !origin.Extensible() {
		return "", nil, err
	}
	return job, origin, nil
}

// pushWorker sends the kosa8 that is installed beside this program, so that pods are of the same release.
func (r *run) pushWorker(ctx context.Context, arch string) (string, error) {
	self, err := os.Executable()
	if err != nil {
		return "", err
	}
	program := filepath.Join(filepath.Dir(self), "kosa8-full")
	if _, err := os.Stat(program); err != nil { // go install makes one kosa8 with everything
		program = filepath.Join(filepath.Dir(self), "kosa8")
	}
	image, err := workerimage.Build(program, arch)
	if err != nil {
		return "", fmt.Errorf("%w; push what `make image ARCH=%s` builds, and name it with --worker-image", err, arch)
	}
	ref, err := r.repository.PushImage(ctx, image)
	if err != nil {
		return "", fmt.Errorf("push the worker's image: %w", err)
	}
	return ref, nil
}
