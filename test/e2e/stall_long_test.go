//go:build e2e && long

package e2e

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/evenkeel-lb/evenkeel/api/v1alpha1"
	"github.com/evenkeel-lb/evenkeel/test/harness"
)

func TestAPodOnTheHostsNetworkIsStalled(t *testing.T) {
	scene := parallel(t)
	namespace := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: scene.Namespace}}
	scene.Edit(namespace, func() { namespace.Labels["pod-security.kubernetes.io/enforce"] = "privileged" })
	app := scene.Deploy(harness.Spec{Replicas: 3, EditDeployment: func(d *appsv1.Deployment) { d.Spec.Template.Spec.HostNetwork = true }})
	// Such a pod has no interface of its own to watch, so its keep-alive clients cannot be told to leave.
	traffic := app.Start(app.Load(app.Service).Only(harness.NewConnections, harness.UDP))
	victim := traffic.BusiestPod()
	scaleTo(2)(app, victim)
	app.AwaitEvent(victim, v1alpha1.ReasonDrained, "before it was deleted")
	harness.AwaitGone(scene, victim)
	traffic.WantNoLoss()
}

// deployOlder makes pods that the webhook has passed over, as they had no Service yet.
func deployOlder(s *harness.Scene, spec harness.Spec) *harness.App {
	s.T.Helper()
	spec.EditDeployment = annotatePods(v1alpha1.AnnotationHookLikelyPods, "false")
	app := s.StartPods(spec)
	s.Create(app.Service)
	app.AwaitServing()
	if slices.ContainsFunc(app.Pods(), func(pod *corev1.Pod) bool { return harness.HasHook(pod.Spec.Containers[0]) }) {
		s.T.Fatal("a pod has the hook")
	}
	return app
}

// countPodsWithEvent makes one request. On full cores, one for each pod can outlast a stall.
func countPodsWithEvent(scene *harness.Scene, pods []*corev1.Pod, reason, text string) (n int) {
	var events corev1.EventList
	scene.Must(scene.API.List(scene.T.Context(), &events, client.InNamespace(scene.Namespace), client.MatchingFields{"reason": reason}))
	for _, pod := range pods {
		if slices.ContainsFunc(events.Items, func(e corev1.Event) bool {
			return e.InvolvedObject.UID == pod.UID && strings.Contains(e.Message, text)
		}) {
			n++
		}
	}
	return n
}

// Each old pod has an endless connection, so each stall would keep one of the
// ReplicaSet controller's five workers for as long as it may.
func TestTwentyStalledRolloutsDoNotStarveAnother(t *testing.T) {
	scene := exclusive(t)
	unrelated := scene.StartPods(harness.Spec{Name: "unrelated", Replicas: 1})
	specs := repeated(20, func(i int) harness.Spec { return harness.Spec{Name: fmt.Sprint("older-", i), Replicas: 1} })
	apps := harness.Together(t, specs, func(spec harness.Spec) *harness.App { return deployOlder(scene, spec) })
	var old []*corev1.Pod
	var streams []*harness.Stream
	for _, app := range apps {
		old, streams = append(old, app.Pods()[0]), append(streams, app.StreamFrom(app.Pods()[0]))
	}
	// One by one, the first stalls could run out before the last rollout has begun.
	rollouts := harness.Together(t, apps, (*harness.App).Restart)
	count := func(reason, text string) int { return countPodsWithEvent(scene, old, reason, text) }
	scene.Eventually("more deletions than there are workers", func() error {
		if count(v1alpha1.ReasonStallCutShort, "") < 3 {
			return errors.New("too few have been cut short")
		}
		return nil
	})
	unrelated.Scale(2)
	scene.Eventually("the unrelated Deployment to scale", func() error {
		if len(unrelated.Pods()) < 2 {
			return errors.New("it has one pod")
		}
		return nil
	})
	if n := count(v1alpha1.ReasonDrainTimeout, "Not drained after"); n > 0 {
		t.Errorf("it had to wait until %d stalls had run out", n)
	}
	for _, stream := range streams {
		stream.Close()
	}
	for _, rollout := range rollouts {
		rollout.Await()
	}
	if count(v1alpha1.ReasonDrained, "before it was deleted") == 0 {
		t.Error("no pod was stalled until it had drained")
	}
	if n := count(v1alpha1.ReasonDrained, "no connection in use"); n > 0 {
		t.Errorf("%d pods are said to have had no connection", n)
	}
}

// forbidEvictions covers the app's namespace, until the function returned is called.
func forbidEvictions(app *harness.App, witness *corev1.Pod) (permit func()) {
	meta := metav1.ObjectMeta{Name: app.Namespace}
	app.Create(&admissionv1.ValidatingAdmissionPolicy{ObjectMeta: meta, Spec: admissionv1.ValidatingAdmissionPolicySpec{
		MatchConstraints: &admissionv1.MatchResources{ResourceRules: []admissionv1.NamedRuleWithOperations{{RuleWithOperations: admissionv1.RuleWithOperations{
			Operations: []admissionv1.OperationType{admissionv1.Create},
			Rule:       admissionv1.Rule{APIGroups: []string{""}, APIVersions: []string{"v1"}, Resources: []string{"pods/eviction"}},
		}}}},
		Validations: []admissionv1.Validation{{Expression: fmt.Sprintf("request.namespace != %q", app.Namespace)}},
	}})
	binding := &admissionv1.ValidatingAdmissionPolicyBinding{ObjectMeta: meta, Spec: admissionv1.ValidatingAdmissionPolicyBindingSpec{
		PolicyName: meta.Name, ValidationActions: []admissionv1.ValidationAction{admissionv1.Deny},
	}}
	await := func(forbidden bool) {
		app.Eventually(fmt.Sprint("evictions to be forbidden: ", forbidden), func() error {
			if err := app.Evict(witness, &metav1.DeleteOptions{DryRun: []string{metav1.DryRunAll}}); (err != nil) != forbidden {
				return fmt.Errorf("a dry run gives %w", err)
			}
			return nil
		})
	}
	app.Create(binding)
	await(true)
	return func() {
		app.Delete(binding)
		await(false)
	}
}

func TestOnlyAnEvictionThatWillBeGrantedDrains(t *testing.T) {
	app := deployOlder(parallel(t), harness.Spec{Replicas: 3})
	traffic, pods := app.StartLoad(), app.Pods()
	wantUndrained := func(pods ...*corev1.Pod) {
		t.Helper()
		for _, pod := range pods {
			if err := app.API.Get(t.Context(), client.ObjectKey{Namespace: pod.Namespace, Name: string(pod.UID)}, &v1alpha1.Drain{}); !apierrors.IsNotFound(err) {
				t.Fatalf("pod/%s has a Drain: %v", pod.Name, err)
			}
		}
		app.AwaitTraffic(pods...)
	}
	app.Must(app.API.Delete(t.Context(), pods[0], client.DryRunAll))
	app.Must(app.Evict(pods[0], &metav1.DeleteOptions{DryRun: []string{metav1.DryRunAll}}))
	wantUndrained(pods...)

	budget := allowDisruptions(app, 0)
	if err := app.Evict(pods[0], nil); !apierrors.IsTooManyRequests(err) {
		t.Fatalf("an eviction beyond the budget gave %v", err)
	}
	wantUndrained(pods...)
	app.Delete(budget)

	permit := forbidEvictions(app, pods[0])
	if err := app.Evict(pods[0], nil); !apierrors.IsInvalid(err) {
		t.Fatalf("an eviction against a policy gave %v", err)
	}
	wantUndrained(pods...)
	permit()

	// A pod that is being drained has spent the budget, though Kubernetes cannot know.
	app.Scale(4)
	app.AwaitSettled()
	hooked := app.PodsBesides(pods...)[0]
	allowDisruptions(app, 1)
	stream, evicted := app.StreamFrom(pods[0]), make(chan error, 1)
	go func() { evicted <- app.Evict(pods[0], nil) }()
	app.AwaitOutOfRotation(pods[0])
	for _, pod := range []*corev1.Pod{pods[1], hooked} {
		if err := app.Evict(pod, nil); !apierrors.IsTooManyRequests(err) {
			t.Fatalf("evicting pod/%s as well gave %v", pod.Name, err)
		}
	}
	wantUndrained(pods[1:]...)
	app.Must(stream.CheckFlowing())
	stream.Close()
	app.Must(<-evicted)
	harness.AwaitGone(app.Scene, pods[0])
	traffic.WantNoLoss()
}
