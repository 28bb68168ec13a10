//go:build e2e

package e2e

import (
	"errors"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/evenkeel-lb/evenkeel/test/harness"
)

func TestKillingTheControllerMidRolloutLosesNothing(t *testing.T) {
	app := exclusive(t).Deploy(harness.Spec{Replicas: 4, EditDeployment: func(d *appsv1.Deployment) {
		// One pod at a time, so that the rollout has a middle.
		d.Spec.Strategy.RollingUpdate = &appsv1.RollingUpdateDeployment{MaxSurge: new(intstr.FromInt32(1)), MaxUnavailable: new(intstr.FromInt32(0))}
	}})
	old := app.Pods()
	untouched := func() int {
		return len(harness.Filter(app.PodsBesides(app.PodsBesides(old...)...), harness.IsServing))
	}
	leader := app.Leader()
	traffic := app.StartLoad()
	rollout := app.Restart()
	app.Eventually("the first old pod to terminate", func() error {
		if untouched() == len(old) {
			return errors.New("none has")
		}
		return nil
	})

	awaitRestart := app.Kill(leader)
	if untouched() == 0 {
		t.Fatal("the rollout was over before the controller died")
	}
	awaitRestart()
	rollout.Await()
	app.AwaitSettled()
	app.AwaitTraffic(app.Pods()...)
	traffic.WantNoLoss()
	wantAddressKept(app.Scene, app.Service)
}

func TestKillingTheAnnouncingAgentLosesNothing(t *testing.T) {
	app := exclusive(t).Deploy(harness.Spec{Replicas: 4, Annotations: harness.PatientDrain()})
	node := app.Announcer().Node
	held := app.PodOn(node, app.Pods())
	remote := harness.Filter(app.Pods(), func(pod *corev1.Pod) bool { return pod.Spec.NodeName != node })[0]
	traffic := app.StartLoad()
	crossing := app.StreamFrom(remote)
	holding := app.HoldOpen(held)

	app.Kill(app.PodOn(node, app.PodsOf(harness.Agent)))()

	app.WantHeldUntilClosed(held, holding)
	// The replacement gets traffic only if the new agent is at work.
	app.AwaitSettled()
	app.AwaitTraffic(app.Pods()...)
	traffic.WantNoLoss()
	app.Must(crossing.CheckFlowing())
}

func TestPodsComeAndGoWhileTheControllerIsDown(t *testing.T) {
	scene := exclusive(t)
	// A gap below the app's address tempts a controller that forgets to hand out that one.
	gap := awaitAddress(scene, createService(scene, "gap", nil))
	app := scene.Deploy(harness.Spec{Replicas: 2})
	scene.Delete(gap)
	harness.AwaitGone(scene, gap)
	old := app.Pods()
	traffic := app.StartLoad()
	startController := scene.StopController()

	victim := traffic.BusiestPod()
	app.Delete(victim)
	app.Scale(3)
	harness.AwaitGone(scene, victim)
	app.AwaitSettled()
	started := app.PodsBesides(old...)
	if len(started) != 2 {
		t.Fatalf("%d pods started, want 2", len(started))
	}
	for _, pod := range started {
		wantUntouched(scene, pod)
	}
	wantServedBy(app, app.Pods()...)

	// These sort before the app's Service, and outnumber the gap.
	waiting := []*corev1.Service{createService(scene, "a", nil), createService(scene, "b", nil)}
	startController()
	for _, service := range waiting {
		if address := harness.AddressOf(awaitAddress(scene, service)); address == harness.AddressOf(app.Service) {
			t.Errorf("service/%s was given %s, which is in use", service.Name, address)
		}
	}
	app.Must(app.AwaitWebhook(t.Context(), app.Spec))
	traffic.WantNoLoss()
	wantAddressKept(scene, app.Service)
}
