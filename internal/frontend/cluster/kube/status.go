package kube

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/frontend/cluster"
)

// lateEnd is how long a pod may take to stop, before its node counts as gone.
const lateEnd = 2 * time.Minute

// Status is how a Job stands. Its text comes from the cluster, and is not escaped.
type Status struct {
	Ended   string   // why no more pods will run, if none will
	Working bool     // a pod is running, or about to
	Stuck   string   // why some pod cannot start
	Failed  []string // how each pod ended that failed
}

// Status asks the API server.
func (c *Cluster) Status(ctx context.Context, name string) (s Status, _ error) {
	job, err := c.job(ctx, name)
	if fault.CodeOf(err) == fault.NotFound {
		return Status{Ended: "the Job was deleted, or its client was away for longer than --cluster-ttl"}, nil
	} else if err != nil {
		return s, err
	}
	pods, err := c.pods(ctx, name)
	if err != nil {
		return s, err
	}
	s, starting := judge(job, pods)
	if s.Working || s.Ended != "" {
		return s, nil
	}
	// What keeps a pod from being made, or from getting as far as its image, is told only in events.
	about := cmp.Or(starting, name)
	events, err := c.warnings(ctx, about)
	s.Working = starting != ""
	for _, event := range events {
		repeated := event.Count > 2 && slices.Contains([]string{"FailedCreatePodSandBox", "FailedMount"}, event.Reason)
		if event.Reason == "FailedCreate" {
			s.Stuck = "no pod can be made: " + event.Message
			if strings.Contains(event.Message, "privileged") {
				s.Stuck += "; with --kvm-resource, pods are not privileged"
			}
		} else if repeated {
			s.Working, s.Stuck = false, fmt.Sprintf("pod %s cannot start: %s", about, event.Message)
		}
	}
	return s, err
}

// judge also names a pod that has a node, and shows neither progress nor trouble.
func judge(job *batchv1.Job, pods []corev1.Pod) (s Status, starting string) {
	var unfit string
	slices.SortStableFunc(pods, func(a, b corev1.Pod) int {
		return a.CreationTimestamp.Compare(b.CreationTimestamp.Time)
	})
	for i := range pods {
		switch pod := &pods[i]; pod.Status.Phase {
		case corev1.PodRunning:
			if pod.DeletionTimestamp == nil || time.Since(pod.DeletionTimestamp.Time) < lateEnd {
				s.Working = true
			} else {
				s.Stuck = fmt.Sprintf("node %s has not stopped pod %s, so nothing takes its place",
					pod.Spec.NodeName, pod.Name)
			}
		case corev1.PodFailed:
			text, status := failure(pod)
			if s.Failed = append(s.Failed, text); status == cluster.StatusUnfit {
				unfit = text
			}
		case corev1.PodPending:
			if why := obstacle(pod); why != "" {
				s.Stuck = why
			} else if pod.Spec.NodeName != "" {
				starting = pod.Name
			}
		case corev1.PodSucceeded, corev1.PodUnknown:
		}
	}
	for _, condition := range job.Status.Conditions {
		switch {
		case condition.Status != corev1.ConditionTrue:
		case condition.Type == batchv1.JobComplete:
			s.Ended = "the Job completed"
		case condition.Type != batchv1.JobFailed && condition.Type != batchv1.JobFailureTarget:
		case condition.Reason == batchv1.JobReasonDeadlineExceeded:
			s.Ended = "the Job was ended, since its client was away for longer than --cluster-ttl"
		case unfit == "" && len(s.Failed) > 0:
			s.Ended = fmt.Sprintf("a share failed %d times; %s", retries+1, s.Failed[len(s.Failed)-1])
		default:
			s.Ended = cmp.Or(unfit, "the Job failed: "+condition.Message)
		}
	}
	return s, starting
}

func failure(pod *corev1.Pod) (text string, status int32) {
	why := strings.TrimSpace(pod.Status.Reason + " " + pod.Status.Message)
	for _, condition := range pod.Status.Conditions {
		if condition.Type == corev1.DisruptionTarget && condition.Status == corev1.ConditionTrue {
			why = cmp.Or(why, condition.Message)
		}
	}
	for _, container := range pod.Status.ContainerStatuses {
		if end := container.State.Terminated; end != nil && container.Name == containerName {
			said := strings.Join(strings.Fields(strings.TrimPrefix(end.Message, "kosa8: ")), " ")
			why, status = cmp.Or(why, said, fmt.Sprintf("%s, with status %d", end.Reason, end.ExitCode)), end.ExitCode
		}
	}
	why = cmp.Or(why, "it was deleted")
	return fmt.Sprintf("pod %s failed on node %s: %s", pod.Name, pod.Spec.NodeName, why), status
}

// obstacle says why a pending pod does not start, if its status tells.
func obstacle(pod *corev1.Pod) string {
	for _, condition := range pod.Status.Conditions {
		if condition.Type == corev1.PodScheduled && condition.Status == corev1.ConditionFalse {
			return fmt.Sprintf("no node takes a pod that asks for %s: %s A lower --max-concurrency asks for less, "+
				"and --schedule-timeout waits for an autoscaler",
				requests(pod), cmp.Or(condition.Message, condition.Reason))
		}
	}
	for _, container := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
		switch waiting := container.State.Waiting; {
		case waiting == nil || waiting.Reason == "ContainerCreating" || waiting.Reason == "PodInitializing":
		case strings.Contains(waiting.Reason, "Image"):
			return fmt.Sprintf("node %s cannot pull the worker's image: %s", pod.Spec.NodeName, waiting.Message)
		default:
			return fmt.Sprintf("node %s cannot start the worker: %s: %s",
				pod.Spec.NodeName, waiting.Reason, waiting.Message)
		}
	}
	return ""
}

func requests(pod *corev1.Pod) string {
	var amounts []string
	for name, amount := range pod.Spec.Containers[0].Resources.Requests {
		amounts = append(amounts, fmt.Sprintf("%s=%s", name, &amount))
	}
	slices.Sort(amounts)
	return strings.Join(amounts, ", ")
}
