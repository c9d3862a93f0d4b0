//go:build vm

package kube

import (
	"encoding/json"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	"sigs.k8s.io/yaml"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/dev/testcluster"
)

// The control plane is real, and has no node. The user has only the role that we ship.
func TestAgainstAnAPIServer(t *testing.T) {
	plane := testcluster.Start(t)
	t.Setenv("KUBECONFIG", plane.Kubeconfig)
	in := func(namespace string, labels map[string]string) *Cluster {
		plane.AddNamespace(namespace, labels)
		c, err := Connect(testcluster.Context, namespace)
		must(t, err)
		return c
	}
	await := func(c *Cluster, name, text string) {
		t.Helper()
		testcluster.Until(t, "the status has "+text, func() bool {
			s, err := c.Status(t.Context(), name)
			must(t, err)
			return strings.Contains(s.Stuck+s.Ended, text)
		})
	}
	ctx := t.Context()

	c := in("plain", nil)
	must(t, c.Check(ctx, sample("dry")))
	if plane.Left("plain") != 0 {
		t.Error("a check left something")
	}
	must(t, c.Create(ctx, sample("job")))
	await(c, "job", "cpu=8, memory=9Gi: no nodes available")
	var job batchv1.Job
	var secret corev1.Secret
	plane.Get("/apis/batch/v1/namespaces/plain/jobs/job", &job)
	plane.Get("/api/v1/namespaces/plain/secrets/job", &secret)
	if text, _ := json.Marshal(job); strings.Contains(string(text), "hunter2") ||
		*job.Spec.CompletionMode != batchv1.IndexedCompletion || string(secret.Data[privateKey]) != "hunter2" {
		t.Errorf("got %s and %v", text, &secret)
	}
	must(t, c.Extend(ctx, "job", time.Second))
	await(c, "job", "longer than --cluster-ttl")
	must(t, c.Delete(ctx, "job"))
	testcluster.Until(t, "the pods and the Secret have gone too", func() bool { return plane.Left("plain") == 0 })

	c = in("baseline", map[string]string{"pod-security.kubernetes.io/enforce": "baseline"})
	plugin := sample("plugin")
	plugin.KVMResource = "example.com/kvm"
	must(t, c.Create(ctx, plugin))
	must(t, c.Create(ctx, sample("privileged")))
	await(c, "privileged", "with --kvm-resource")
	await(c, "plugin", "example.com/kvm=1")

	pods, err := c.pods(ctx, "plugin")
	must(t, err)
	plane.Send("PATCH", "/api/v1/namespaces/baseline/pods/"+pods[0].Name+"/status", `status: {phase: Failed,
  containerStatuses: [{name: worker, state: {terminated: {exitCode: 3, message: "kosa8: it lacks avx2"}}}]}`)
	await(c, "plugin", ": it lacks avx2")

	wantEveryVerbNeeded(t, plane, in("least", nil))
}

func wantEveryVerbNeeded(t *testing.T, plane *testcluster.ControlPlane, c *Cluster) {
	text, err := os.ReadFile("../../../../packaging/rbac.yaml")
	must(t, err)
	var shipped rbacv1.Role
	must(t, yaml.UnmarshalStrict(text, &shipped))
	var single []rbacv1.PolicyRule
	for _, rule := range shipped.Rules {
		for _, resource := range rule.Resources {
			for _, verb := range rule.Verbs {
				single = append(single,
					rbacv1.PolicyRule{APIGroups: rule.APIGroups, Resources: []string{resource}, Verbs: []string{verb}})
			}
		}
	}
	for i, rule := range single {
		shipped.Rules = slices.Delete(slices.Clone(single), i, i+1)
		plane.Send("PUT", "/apis/rbac.authorization.k8s.io/v1/namespaces/least/roles/kosa8", shipped)
		refusal := "cannot " + rule.Verbs[0] + ` resource "` + rule.Resources[0]
		testcluster.Until(t, "the user "+refusal, func() bool {
			err := c.Check(t.Context(), sample("dry"))
			return fault.CodeOf(err) == fault.Forbidden && strings.Contains(err.Error(), refusal)
		})
	}
}
