package kube

import (
	"encoding/json"
	"errors"
	"time"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/strategicpatch"
	"sigs.k8s.io/yaml"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/frontend/cluster"
)

const (
	containerName = "worker"
	homeDir       = "/var/lib/kosa8"
	privateDir    = "/run/kosa8"
	privateKey    = "private.json"

	// retries is how often a share may fail. An eviction does not count.
	retries = 3
	// afterEnd is how long a Job stays once it has ended, in seconds: enough for its client to read why.
	afterEnd = 30
	// killGrace is short, as a worker has nothing to save.
	killGrace = 5

	mib = 1 << 20
)

func labels() map[string]string { return map[string]string{"app.kubernetes.io/name": "kosa8"} }

// A Spec describes the Job of one explore.
type Spec struct {
	Name             string
	Image, Arch      string // the worker's
	Repository, Plan string
	Shares, Pods     int
	CPUs             int // for each pod, as is Memory
	Memory           int64
	KVMResource      string
	Template         string // YAML or JSON of a pod, which is laid over ours
	TTL              time.Duration

	Private      []byte // for the worker
	DockerConfig []byte // for the kubelet, to pull the worker's image
}

func (s *Spec) job() (*batchv1.Job, error) {
	pod, err := overlay(s.pod(), s.Template)
	if err != nil {
		return nil, err
	}
	return &batchv1.Job{
		ObjectMeta: metav1.ObjectMeta{Name: s.Name, Labels: labels()},
		Spec: batchv1.JobSpec{
			CompletionMode: new(batchv1.IndexedCompletion),
			Completions:    new(int32(s.Shares)), Parallelism: new(int32(s.Pods)),
			ActiveDeadlineSeconds: new(seconds(s.TTL)), TTLSecondsAfterFinished: new(int32(afterEnd)),
			BackoffLimitPerIndex: new(int32(retries)),
			// With this, a pod is also replaced only once it has stopped.
			PodFailurePolicy: &batchv1.PodFailurePolicy{Rules: []batchv1.PodFailurePolicyRule{{
				Action: batchv1.PodFailurePolicyActionIgnore,
				OnPodConditions: []batchv1.PodFailurePolicyOnPodConditionsPattern{
					{Type: corev1.DisruptionTarget, Status: corev1.ConditionTrue},
				},
			}, {
				Action: batchv1.PodFailurePolicyActionFailJob,
				OnExitCodes: &batchv1.PodFailurePolicyOnExitCodesRequirement{
					ContainerName: new(containerName),
					Operator:      batchv1.PodFailurePolicyOnExitCodesOpIn, Values: []int32{cluster.StatusUnfit},
				},
			}}},
			Template: corev1.PodTemplateSpec{ObjectMeta: pod.ObjectMeta, Spec: pod.Spec},
		},
	}, nil
}

func seconds(d time.Duration) int64 { return int64((d + time.Second - 1) / time.Second) }

func (s *Spec) pod() *corev1.Pod {
	worker := corev1.Container{
		Name: containerName, Image: s.Image,
		Args: []string{cluster.WorkerCommand, s.Repository, s.Plan, privateDir + "/" + privateKey},
		Env: []corev1.EnvVar{
			{Name: "KOSA8_HOME", Value: homeDir}, {Name: "TMPDIR", Value: homeDir},
			{Name: cluster.NodeVariable, ValueFrom: &corev1.EnvVarSource{
				FieldRef: &corev1.ObjectFieldSelector{FieldPath: "spec.nodeName"},
			}},
		},
		Resources: corev1.ResourceRequirements{Requests: corev1.ResourceList{
			corev1.ResourceCPU:    *resource.NewQuantity(int64(s.CPUs), resource.DecimalSI),
			corev1.ResourceMemory: *resource.NewQuantity((s.Memory+mib-1)/mib*mib, resource.BinarySI),
		}},
		VolumeMounts: []corev1.VolumeMount{
			{Name: "home", MountPath: homeDir}, {Name: "private", MountPath: privateDir, ReadOnly: true},
		},
		SecurityContext: &corev1.SecurityContext{Privileged: new(true), ReadOnlyRootFilesystem: new(true)},
		// So the reason for a failure reaches the client even where logs cannot be read.
		TerminationMessagePolicy: corev1.TerminationMessageFallbackToLogsOnError,
	}
	if s.KVMResource != "" {
		worker.Resources.Limits = corev1.ResourceList{corev1.ResourceName(s.KVMResource): resource.MustParse("1")}
		// It stays user 0, who owns the device, but has none of root's powers.
		worker.SecurityContext = &corev1.SecurityContext{
			ReadOnlyRootFilesystem: new(true), AllowPrivilegeEscalation: new(false),
			Capabilities:   &corev1.Capabilities{Drop: []corev1.Capability{"ALL"}},
			SeccompProfile: &corev1.SeccompProfile{Type: corev1.SeccompProfileTypeRuntimeDefault},
		}
	}
	private := &corev1.SecretVolumeSource{SecretName: s.Name}
	return &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Labels: labels()}, Spec: corev1.PodSpec{
		Containers: []corev1.Container{worker},
		Volumes: []corev1.Volume{
			{Name: "home", VolumeSource: corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}}},
			{Name: "private", VolumeSource: corev1.VolumeSource{Secret: private}},
		},
		ImagePullSecrets: []corev1.LocalObjectReference{{Name: s.Name}},
		NodeSelector:     map[string]string{corev1.LabelOSStable: "linux", corev1.LabelArchStable: s.Arch},
		RestartPolicy:    corev1.RestartPolicyNever, TerminationGracePeriodSeconds: new(int64(killGrace)),
		AutomountServiceAccountToken: new(false), EnableServiceLinks: new(false),
	}}
}

// overlay merges as kubectl patch does.
func overlay(pod *corev1.Pod, template string) (*corev1.Pod, error) {
	var given corev1.Pod
	if err := yaml.UnmarshalStrict([]byte(template), &given); err != nil {
		return nil, fault.New(fault.Invalid, "the pod template must be part of a Pod, such as its spec: %w", err)
	}
	for _, c := range given.Spec.Containers {
		if c.Name != containerName {
			return nil, fault.New(fault.Invalid, "the pod template has a container named %.100q; the only one is %s",
				c.Name, containerName)
		}
	}
	patch, err := yaml.YAMLToJSON([]byte(template))
	if err != nil || string(patch) == "null" {
		return pod, err
	}
	merged, err := json.Marshal(pod)
	if err == nil {
		merged, err = strategicpatch.StrategicMergePatch(merged, patch, pod)
	}
	if pod = new(corev1.Pod); err == nil {
		err = json.Unmarshal(merged, pod)
	}
	if err == nil && len(pod.Spec.Containers) == 0 {
		err = errors.New("it leaves the pod without its container")
	}
	if err != nil {
		return nil, fault.New(fault.Invalid, "the pod template does not fit: %w", err)
	}
	return pod, nil
}

// secret goes when its owner does.
func (s *Spec) secret(owner *batchv1.Job) *corev1.Secret {
	return &corev1.Secret{
		ObjectMeta: metav1.ObjectMeta{Name: s.Name, Labels: labels(), OwnerReferences: []metav1.OwnerReference{
			{APIVersion: batchv1.SchemeGroupVersion.String(), Kind: "Job", Name: owner.Name, UID: owner.UID},
		}},
		Type: corev1.SecretTypeDockerConfigJson, Immutable: new(true),
		Data: map[string][]byte{corev1.DockerConfigJsonKey: s.DockerConfig, privateKey: s.Private},
	}
}
