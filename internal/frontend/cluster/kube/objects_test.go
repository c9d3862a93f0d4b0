package kube

import (
	"os"
	"strings"
	"testing"
	"time"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func sample(name string) *Spec {
	return &Spec{
		Name: name, Image: "example.com/kosa8", Arch: "amd64", Repository: "example.com/r", Plan: "sha256:0",
		Shares: 40, Pods: 2, CPUs: 8, Memory: 9 << 30, TTL: time.Hour,
		Private: []byte("hunter2"), DockerConfig: []byte(`{"auths": {}}`),
	}
}

func TestAnUnknownContextNamesTheKnownOnes(t *testing.T) {
	path := t.TempDir() + "/config"
	must(t, os.WriteFile(path, []byte("contexts: [{name: prod, context: {cluster: c}}]"), 0o600))
	t.Setenv("KUBECONFIG", path)
	_, err := Connect("typo", "")
	if fault.CodeOf(err) != fault.NotFound || !strings.Contains(err.Error(), "has prod") {
		t.Errorf("got %v", err)
	}
}

func TestAPodTemplateIsMergedOrRefused(t *testing.T) {
	spec := sample("job")
	spec.Template = `{kind: Pod, metadata: {labels: {team: a}}, spec: {nodeSelector: {pool: kvm},
  containers: [{name: worker, env: [{name: A, value: b}], resources: {requests: {cpu: 1}}}]}}`
	job, err := spec.job()
	must(t, err)
	pod := job.Spec.Template
	if len(pod.Labels) != 2 || len(pod.Spec.NodeSelector) != 3 || len(pod.Spec.Containers[0].Env) != 4 ||
		requests(&corev1.Pod{Spec: pod.Spec}) != "cpu=1, memory=9Gi" {
		t.Errorf("got %v", &pod)
	}
	for template, want := range map[string]string{
		"# nothing yet": "", "tolerations: []": `unknown field "tolerations"`, "spec:\n\thostNetwork: true": "line 2",
		"spec: {containers: [{name: main}]}": "the only one is worker", "spec: {containers: null}": "its container",
	} {
		spec.Template = template
		if _, err := spec.job(); (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%q: %v", template, err)
		}
	}
}

func TestAPodOnALostNodeIsNotWorking(t *testing.T) {
	for deleted, working := range map[time.Duration]bool{time.Second: true, 2 * lateEnd: false} {
		pod := corev1.Pod{Status: corev1.PodStatus{Phase: corev1.PodRunning}}
		pod.DeletionTimestamp = &metav1.Time{Time: time.Now().Add(-deleted)}
		if s, _ := judge(new(batchv1.Job), []corev1.Pod{pod}); s.Working != working || (s.Stuck == "") != working {
			t.Errorf("deleted %s ago: %+v", deleted, s)
		}
	}
}
