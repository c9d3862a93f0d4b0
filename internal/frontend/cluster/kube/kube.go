// Package kube makes, watches and deletes the Indexed Job of an explore. packaging/rbac.yaml allows its calls and no
// others. It holds no locks.
package kube

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/version"
)

const requestTimeout = 30 * time.Second

// A Cluster is one namespace. It has clients for two API groups alone, as all of them take minutes to compile.
type Cluster struct {
	Context, Namespace string
	batch, core        *rest.RESTClient
}

// Connect reads the user's kubeconfig. An empty namespace is the context's.
func Connect(context, namespace string) (*Cluster, error) {
	overrides := &clientcmd.ConfigOverrides{CurrentContext: context}
	overrides.Context.Namespace = namespace
	loader := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(clientcmd.NewDefaultClientConfigLoadingRules(),
		overrides)
	raw, err := loader.RawConfig()
	if err == nil && raw.Contexts[context] == nil {
		known := strings.Join(slices.Sorted(maps.Keys(raw.Contexts)), ", ")
		return nil, fault.New(fault.NotFound,
			"your kubeconfig ($KUBECONFIG, or ~/.kube/config) has no context %.100q; it has %.300s",
			context, cmp.Or(known, "none"))
	}
	c := &Cluster{Context: context}
	config, unusable := loader.ClientConfig()
	if err = cmp.Or(err, unusable); err == nil {
		c.Namespace, _, err = loader.Namespace()
	}
	if err == nil {
		c.batch, err = clientFor(*config, "/apis", batchv1.SchemeGroupVersion, batchv1.AddToScheme)
	}
	if err == nil {
		c.core, err = clientFor(*config, "/api", corev1.SchemeGroupVersion, corev1.AddToScheme)
	}
	if err != nil {
		return nil, fault.New(fault.Invalid, "cannot use your kubeconfig: %w", err)
	}
	return c, nil
}

func clientFor(config rest.Config, path string, group schema.GroupVersion,
	register func(*runtime.Scheme) error) (*rest.RESTClient, error) {
	scheme := runtime.NewScheme()
	if err := register(scheme); err != nil {
		return nil, err
	}
	config.APIPath, config.GroupVersion, config.Timeout = path, &group, requestTimeout
	config.NegotiatedSerializer = serializer.NewCodecFactory(scheme).WithoutConversion()
	config.UserAgent, config.WarningHandler = "kosa8/"+version.String(), rest.NoWarnings{}
	config.QPS = -1 // the polling sets its own pace
	return rest.RESTClientFor(&config)
}

func (c *Cluster) jobs(verb string) *rest.Request {
	return c.batch.Verb(verb).Namespace(c.Namespace).Resource("jobs")
}

func (c *Cluster) explain(err error) error {
	code, remedy := fault.Unavailable, ""
	switch {
	case err == nil || errors.Is(err, context.Canceled):
		return err
	case apierrors.IsUnauthorized(err):
		code, remedy = fault.Unauthorized, "; log in to the cluster again"
	case apierrors.IsForbidden(err):
		code, remedy = fault.Forbidden, "; share/kosa8/rbac.yaml has the role that kosa8 needs"
	case apierrors.IsNotFound(err):
		code = fault.NotFound
	case apierrors.IsInvalid(err), apierrors.IsBadRequest(err):
		code = fault.Invalid
	}
	return fault.New(code, "cluster %s: %w%s", c.Context, err, remedy)
}

// Check tries every call that an explore makes, and changes nothing.
func (c *Cluster) Check(ctx context.Context, spec *Spec) error {
	if err := c.create(ctx, spec, true); err != nil {
		return err
	}
	_, unseen := c.job(ctx, spec.Name)
	_, noPods := c.pods(ctx, spec.Name)
	_, noEvents := c.warnings(ctx, spec.Name)
	unpatched, undeleted := c.Extend(ctx, spec.Name, spec.TTL), c.Delete(ctx, spec.Name)
	for _, err := range []error{unseen, noPods, noEvents, unpatched, undeleted} {
		if err != nil && fault.CodeOf(err) != fault.NotFound {
			return err
		}
	}
	return nil
}

// Create starts the Job. Its pods wait for the Secret, which needs the Job as its owner.
func (c *Cluster) Create(ctx context.Context, spec *Spec) error { return c.create(ctx, spec, false) }

func (c *Cluster) create(ctx context.Context, spec *Spec, dryRun bool) error {
	job, err := spec.job()
	if err != nil {
		return err
	}
	post := func(request *rest.Request, object runtime.Object) error {
		if dryRun {
			request.Param("dryRun", metav1.DryRunAll)
		}
		return c.explain(request.Body(object).Do(ctx).Into(object))
	}
	if err := post(c.jobs("POST"), job); err != nil {
		return err
	}
	if job.Spec.BackoffLimitPerIndex == nil {
		return fault.New(fault.Incompatible, "cluster %s is too old: kosa8 needs Kubernetes 1.29", c.Context)
	}
	return post(c.core.Post().Namespace(c.Namespace).Resource("secrets"), spec.secret(job))
}

// Extend lets a Job run until it is that old. It is the client's lease.
func (c *Cluster) Extend(ctx context.Context, name string, age time.Duration) error {
	patch := fmt.Appendf(nil, `{"spec":{"activeDeadlineSeconds":%d}}`, seconds(age))
	request := c.jobs("PATCH").SetHeader("Content-Type", string(types.MergePatchType))
	return c.explain(request.Name(name).Body(patch).Do(ctx).Error())
}

// Delete has Kubernetes remove a Job with its pods and Secret, if it is there.
func (c *Cluster) Delete(ctx context.Context, name string) error {
	options := &metav1.DeleteOptions{PropagationPolicy: new(metav1.DeletePropagationBackground)}
	if err := c.jobs("DELETE").Name(name).Body(options).Do(ctx).Error(); !apierrors.IsNotFound(err) {
		return c.explain(err)
	}
	return nil
}

func (c *Cluster) job(ctx context.Context, name string) (*batchv1.Job, error) {
	job := new(batchv1.Job)
	return job, c.explain(c.jobs("GET").Name(name).Do(ctx).Into(job))
}

func (c *Cluster) list(ctx context.Context, resource, kind, selector string, into runtime.Object) error {
	return c.explain(c.core.Get().Namespace(c.Namespace).Resource(resource).Param(kind, selector).Do(ctx).Into(into))
}

func (c *Cluster) pods(ctx context.Context, job string) ([]corev1.Pod, error) {
	var pods corev1.PodList
	err := c.list(ctx, "pods", "labelSelector", batchv1.JobNameLabel+"="+job, &pods)
	return pods.Items, err
}

func (c *Cluster) warnings(ctx context.Context, about string) ([]corev1.Event, error) {
	var events corev1.EventList
	err := c.list(ctx, "events", "fieldSelector", "type=Warning,involvedObject.name="+about, &events)
	return events.Items, err
}
