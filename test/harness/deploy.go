package harness

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/evenkeel-lb/evenkeel/api/v1alpha1"
	"github.com/evenkeel-lb/evenkeel/internal/cli/drill"
)

// CreateNamespace makes a namespace that enforces Pod Security "restricted",
// and returns its name once pods can be created in it.
func (c *Cluster) CreateNamespace(ctx context.Context, prefix string) (string, error) {
	namespace := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{
		GenerateName: prefix + "-",
		Labels:       map[string]string{"pod-security.kubernetes.io/enforce": "restricted"},
	}}
	if err := c.API.Create(ctx, namespace); err != nil {
		return "", err
	}
	return namespace.Name, Poll(ctx, "the default service account", func() error {
		return c.API.Get(ctx, client.ObjectKey{Namespace: namespace.Name, Name: "default"}, &corev1.ServiceAccount{})
	})
}

// Deploy creates the app, and returns its Service once every pod takes traffic.
func (c *Cluster) Deploy(ctx context.Context, spec Spec) (*corev1.Service, error) {
	// Only pods that are created after their Service get the gate and the hook.
	service := spec.Service()
	if err := c.API.Create(ctx, service); err != nil {
		return nil, err
	}
	if _, err := c.AwaitAddress(ctx, service); err != nil {
		return nil, err
	}
	if err := c.API.Create(ctx, spec.Deployment()); err != nil {
		return nil, err
	}
	if err := Poll(ctx, "every pod to be in rotation", func() error { return c.checkSettled(ctx, service) }); err != nil {
		return nil, err
	}
	return service, Poll(ctx, "the Service to answer", func() error {
		_, err := Get(ctx, c.Lab.Client().DialContext, HostPort(service, PortHTTP))
		return err
	})
}

// AwaitAddress refreshes service until it has an address.
func (c *Cluster) AwaitAddress(ctx context.Context, service *corev1.Service) (netip.Addr, error) {
	err := Poll(ctx, "an address for service/"+service.Name, func() error {
		if err := c.API.Get(ctx, client.ObjectKeyFromObject(service), service); err != nil {
			return err
		}
		if !AddressOf(service).IsValid() {
			return fmt.Errorf("it has none; conditions: %v", service.Status.Conditions)
		}
		return nil
	})
	return AddressOf(service), err
}

// AwaitWebhook waits until a new pod of the app would get the gate and the hook.
func (c *Cluster) AwaitWebhook(ctx context.Context, spec Spec) error {
	return Poll(ctx, "the webhook to protect new pods", func() error {
		pod := spec.Pod("dry-run")
		if err := c.API.Create(ctx, pod, client.DryRunAll); err != nil || IsProtected(pod) {
			return err
		}
		return fmt.Errorf("one has gates %v and hooks %v", pod.Spec.ReadinessGates, pod.Spec.Containers[0].Lifecycle)
	})
}

// AddressOf returns a Service's address, or the zero value if it has none.
func AddressOf(service *corev1.Service) netip.Addr {
	if len(service.Status.LoadBalancer.Ingress) == 0 {
		return netip.Addr{}
	}
	address, _ := netip.ParseAddr(service.Status.LoadBalancer.Ingress[0].IP)
	return address
}

// HostPort returns a Service's address with a port, ready to dial.
func HostPort(service *corev1.Service, port uint16) string {
	return netip.AddrPortFrom(AddressOf(service), port).String()
}

// Roll restarts the Service's Deployment, and waits until the old pods are gone.
func (c *Cluster) Roll(ctx context.Context, service *corev1.Service) error {
	rollout, err := c.beginRollout(ctx, service)
	if err != nil {
		return err
	}
	return Poll(ctx, "the rollout", func() error { return checkDone(ctx, rollout) })
}

func (c *Cluster) beginRollout(ctx context.Context, service *corev1.Service) (*drill.Rollout, error) {
	rollout, err := drill.NewRollout(ctx, c.Kube, service)
	if err != nil {
		return nil, err
	}
	return rollout, rollout.Begin(ctx)
}

func checkDone(ctx context.Context, rollout *drill.Rollout) error {
	progress, err := rollout.Progress(ctx)
	if err == nil && !progress.Done {
		return errors.New(progress.Summary)
	}
	return err
}

// Pods returns the pods that a Service selects, terminating ones included.
func (c *Cluster) Pods(ctx context.Context, service *corev1.Service) ([]*corev1.Pod, error) {
	return c.listPods(ctx, service.Namespace, service.Spec.Selector)
}

func (c *Cluster) listPods(ctx context.Context, namespace string, labels client.MatchingLabels) ([]*corev1.Pod, error) {
	var list corev1.PodList
	err := c.API.List(ctx, &list, client.InNamespace(namespace), labels)
	pods := make([]*corev1.Pod, len(list.Items))
	for i := range list.Items {
		pods[i] = &list.Items[i]
	}
	return pods, err
}

// checkSettled wants the Deployment at its size, no pod terminating, and every
// pod ready and in rotation. Under policy Local without the relay, only the announcer's need be.
func (c *Cluster) checkSettled(ctx context.Context, service *corev1.Service) error {
	var deployment appsv1.Deployment
	if err := c.API.Get(ctx, client.ObjectKeyFromObject(service), &deployment); err != nil {
		return err
	}
	want, status := *deployment.Spec.Replicas, deployment.Status
	if status.ObservedGeneration < deployment.Generation || status.Replicas != want || status.UpdatedReplicas != want || status.AvailableReplicas != want {
		return fmt.Errorf("of %d replicas, %d exist, %d are updated and %d available", want, status.Replicas, status.UpdatedReplicas, status.AvailableReplicas)
	}
	pods, err := c.Pods(ctx, service)
	if err != nil {
		return err
	}
	if len(pods) < int(want) {
		return fmt.Errorf("%d of %d pods exist", len(pods), want)
	}
	reports, err := c.reports(ctx, service)
	if err != nil {
		return err
	}
	announcer, err := ownerOf(reports)
	if err != nil {
		return err
	}
	stays := service.Spec.ExternalTrafficPolicy == corev1.ServiceExternalTrafficPolicyLocal && !announcer.NodeLocal && announcer.Node != ""
	for _, pod := range pods {
		if !IsServing(pod) {
			return fmt.Errorf("pod/%s is terminating or not ready", pod.Name)
		}
		if member := MemberOf(senderTo(pod, announcer, reports), pod); !member.InRotation && (!stays || pod.Spec.NodeName == announcer.Node) {
			return fmt.Errorf("pod/%s is not in rotation: %+v", pod.Name, member)
		}
	}
	return nil
}

// senderTo finds the report of the agent that gives a pod its connections.
func senderTo(pod *corev1.Pod, announcer v1alpha1.Report, reports []v1alpha1.BalancerReport) v1alpha1.Report {
	if !announcer.NodeLocal || announcer.FallsBack && MemberOf(announcer, pod).InRotation {
		return announcer
	}
	for _, r := range reports {
		if r.Report.Node == pod.Spec.NodeName {
			return r.Report
		}
	}
	return v1alpha1.Report{Node: pod.Spec.NodeName}
}

func (c *Cluster) reports(ctx context.Context, service *corev1.Service) ([]v1alpha1.BalancerReport, error) {
	var list v1alpha1.BalancerReportList
	err := c.API.List(ctx, &list, client.InNamespace(service.Namespace), client.MatchingLabels{v1alpha1.LabelServiceUID: string(service.UID)})
	return list.Items, err
}

// ownerOf finds a cloud's report, or the one with the newest claim on the Service's first address.
func ownerOf(reports []v1alpha1.BalancerReport) (v1alpha1.Report, error) {
	var owner v1alpha1.Report
	var epoch int64
	for _, r := range reports {
		if r.Report.Node == "" {
			return r.Report, nil
		}
		if role := r.Report.Addresses[0]; role.Owner && role.Epoch > epoch {
			owner, epoch = r.Report, role.Epoch
		}
	}
	if epoch == 0 {
		return owner, fmt.Errorf("none of the %d reports announces", len(reports))
	}
	return owner, nil
}

// MemberOf returns a pod's entry in a report, or the zero value if it has none.
func MemberOf(report v1alpha1.Report, pod *corev1.Pod) v1alpha1.Member {
	if i := slices.IndexFunc(report.Members, func(m v1alpha1.Member) bool { return m.UID == pod.UID }); i >= 0 {
		return report.Members[i]
	}
	return v1alpha1.Member{}
}
