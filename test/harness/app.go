package harness

import (
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/evenkeel-lb/evenkeel/api/v1alpha1"
	"github.com/evenkeel-lb/evenkeel/internal/cli/drill"
)

// App is the test app, deployed.
type App struct {
	*Scene
	Spec    Spec
	Service *corev1.Service
}

// appsDeployed gives each app ports of its own, so that a Cut can single it out.
var appsDeployed atomic.Int32

// Deploy creates the app, by default in the scene's namespace, and waits until
// every pod takes traffic.
func (s *Scene) Deploy(spec Spec) *App {
	s.T.Helper()
	app := s.newApp(spec)
	var err error
	app.Service, err = s.Cluster.Deploy(s.T.Context(), app.Spec)
	s.Must(err)
	return app
}

func (s *Scene) newApp(spec Spec) *App {
	if spec.Namespace == "" {
		spec.Namespace = s.Namespace
	}
	if spec.Namespace != s.Namespace {
		s.deleteAtEnd(spec.Deployment())
		s.deleteAtEnd(spec.Service())
	}
	spec.TargetPort = 10000 + 10*appsDeployed.Add(1)
	return &App{Scene: s, Spec: spec, Service: spec.Service()}
}

// StartPods creates the Deployment alone, and waits until its pods are ready.
func (s *Scene) StartPods(spec Spec) *App {
	s.T.Helper()
	app := s.newApp(spec)
	app.startPods()
	return app
}

func (a *App) startPods() {
	a.T.Helper()
	a.Create(a.Spec.Deployment())
	a.Eventually("the pods to be ready", func() error {
		if ready := len(Filter(a.Pods(), IsServing)); ready != int(a.Spec.Replicas) {
			return fmt.Errorf("%d are", ready)
		}
		return nil
	})
}

// DeployUnserved is Deploy for a Service that is not evenkeel's.
func (s *Scene) DeployUnserved(spec Spec) *App {
	s.T.Helper()
	app := s.newApp(spec)
	s.Create(app.Service)
	if spec.Annotations[v1alpha1.AnnotationHold] == "true" {
		s.Eventually("the webhook to know the Service", func() error {
			pod := app.Spec.Pod("dry-run")
			if err := s.API.Create(s.T.Context(), pod, client.DryRunAll); err != nil || pod.Annotations[v1alpha1.AnnotationGraceAdded] != "" {
				return err
			}
			return errors.New("a pod gets no room for the hold")
		})
	}
	app.startPods()
	return app
}

// AwaitServing waits until the Service has an address, and every pod takes traffic.
func (a *App) AwaitServing() {
	a.T.Helper()
	_, err := a.AwaitAddress(a.T.Context(), a.Service)
	a.Must(err)
	a.AwaitSettled()
	a.Eventually("the Service to answer", a.CheckAnswers)
}

// Pods returns the app's pods, terminating ones included.
func (a *App) Pods() []*corev1.Pod {
	a.T.Helper()
	pods, err := a.Cluster.Pods(a.T.Context(), a.Service)
	a.Must(err)
	return pods
}

// PodsBesides returns the app's pods other than the given ones.
func (a *App) PodsBesides(known ...*corev1.Pod) []*corev1.Pod {
	a.T.Helper()
	return Filter(a.Pods(), func(pod *corev1.Pod) bool {
		return !slices.ContainsFunc(known, func(k *corev1.Pod) bool { return k.UID == pod.UID })
	})
}

// Pod returns the pod of that name.
func (a *App) Pod(name string) *corev1.Pod {
	a.T.Helper()
	pod := &corev1.Pod{}
	pod.Namespace, pod.Name = a.Spec.Namespace, name
	a.Refresh(pod)
	return pod
}

// AwaitSettled waits until the Deployment has its size, no pod terminates, and
// every pod is in rotation.
func (a *App) AwaitSettled() {
	a.T.Helper()
	a.Eventually("every pod to be in rotation", func() error { return a.checkSettled(a.T.Context(), a.Service) })
}

// Scale sets the number of replicas, without waiting.
func (a *App) Scale(replicas int32) {
	a.T.Helper()
	deployment := &appsv1.Deployment{ObjectMeta: a.Spec.Deployment().ObjectMeta}
	a.Edit(deployment, func() { deployment.Spec.Replicas = &replicas })
}

// Rollout is a restart of the app that has begun.
type Rollout struct {
	app     *App
	rollout *drill.Rollout
}

// Restart begins a rolling update.
func (a *App) Restart() Rollout {
	a.T.Helper()
	rollout, err := a.beginRollout(a.T.Context(), a.Service)
	a.Must(err)
	return Rollout{a, rollout}
}

// Await waits until the old pods are gone and the new ones are available.
func (r Rollout) Await() {
	r.app.T.Helper()
	r.app.Eventually("the rollout", func() error { return checkDone(r.app.T.Context(), r.rollout) })
}

// Reports returns the report of each agent that serves the app.
func (a *App) Reports() []v1alpha1.BalancerReport {
	a.T.Helper()
	reports, err := a.reports(a.T.Context(), a.Service)
	a.Must(err)
	return reports
}

// Announcer returns the report of the agent that announces the app's address.
func (a *App) Announcer() v1alpha1.Report {
	a.T.Helper()
	var report v1alpha1.Report
	a.Eventually("an announcer", func() (err error) {
		report, err = ownerOf(a.Reports())
		return err
	})
	return report
}

// AwaitOwnerOtherThan waits until the address has left a node, and returns its new one.
func (a *App) AwaitOwnerOtherThan(node string) (owner string) {
	a.T.Helper()
	a.Eventually("the address to leave "+node, func() error {
		if owner = a.Announcer().Node; owner == node {
			return errors.New("it is still there")
		}
		return nil
	})
	return owner
}

// AwaitInRotation waits until the announcer gives the pod new connections.
func (a *App) AwaitInRotation(pod *corev1.Pod) {
	a.T.Helper()
	a.AwaitMember(pod, "to be in rotation", func(m v1alpha1.Member) bool { return m.InRotation })
}

// AwaitOutOfRotation waits until the announcer gives the pod no new connection.
func (a *App) AwaitOutOfRotation(pod *corev1.Pod) {
	a.T.Helper()
	a.AwaitMember(pod, "to leave rotation", func(m v1alpha1.Member) bool { return !m.InRotation })
}

// AwaitMember waits until CheckMember passes. It looks often enough for the benchmarks to time it.
func (a *App) AwaitMember(pod *corev1.Pod, what string, wanted func(v1alpha1.Member) bool) {
	a.T.Helper()
	a.Must(poll(a.T.Context(), "pod/"+pod.Name+" "+what, 50*time.Millisecond, func() error { return a.CheckMember(pod, wanted) }))
}

// CheckMember judges the pod by the account of the agent that would send to it.
func (a *App) CheckMember(pod *corev1.Pod, wanted func(v1alpha1.Member) bool) error {
	reports := a.Reports()
	report, err := ownerOf(reports)
	report = senderTo(pod, report, reports)
	if member := MemberOf(report, pod); err == nil && !wanted(member) {
		return fmt.Errorf("%s reports %+v", report.Node, member)
	}
	return err
}

// AwaitGate refreshes the pod until its gate has the status and the reason.
func (a *App) AwaitGate(pod *corev1.Pod, status corev1.ConditionStatus, reason string) corev1.PodCondition {
	a.T.Helper()
	a.Eventually(fmt.Sprintf("the gate of pod/%s to be %s (%s)", pod.Name, status, reason), func() error {
		a.Refresh(pod)
		if gate := Condition(pod, v1alpha1.GateReachable); gate.Status != status || gate.Reason != reason {
			return fmt.Errorf("it is %q (%s): %s", gate.Status, gate.Reason, gate.Message)
		}
		return nil
	})
	return Condition(pod, v1alpha1.GateReachable)
}
