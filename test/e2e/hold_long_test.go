//go:build e2e && long

package e2e

import (
	"errors"
	"fmt"
	"net"
	"net/http"
	"sync"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/evenkeel-lb/evenkeel/api/v1alpha1"
	"github.com/evenkeel-lb/evenkeel/test/app/wire"
	"github.com/evenkeel-lb/evenkeel/test/harness"
)

func aKilledHoldReleasesItsPods(t *testing.T) {
	scene := exclusive(t)
	app := scene.Deploy(harness.Spec{Replicas: 2, Annotations: harness.PatientDrain()})
	pod := app.Pods()[0]
	stream := app.HoldOpen(pod)
	app.Kill(app.PodOn(pod.Spec.NodeName, app.PodsOf(harness.Hold)))
	harness.AwaitGone(scene, pod)
	if stream.CheckFlowing() == nil {
		t.Error("the stream was not cut")
	}
}

// restartUnderLoad has one pod fail its liveness probe once, while it serves as well as ever.
func restartUnderLoad(scene *harness.Scene) *harness.Traffic {
	var listener net.Listener
	scene.Must(scene.Lab.Control().Do(func() (err error) {
		listener, err = net.Listen("tcp", scene.Lab.Control().IPv4.String()+":0")
		return err
	}))
	var doomed sync.Map
	judge := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		ip, _, _ := net.SplitHostPort(r.RemoteAddr)
		if _, fails := doomed.LoadAndDelete(ip); fails {
			w.WriteHeader(http.StatusInternalServerError)
		}
	})}
	go func() { _ = judge.Serve(listener) }()
	scene.T.Cleanup(func() { judge.Close() })

	app := scene.Deploy(harness.Spec{Replicas: 3, EditDeployment: func(d *appsv1.Deployment) {
		ask := &corev1.HTTPGetAction{Path: fmt.Sprintf("%s?%s=%s", wire.PathFetch, wire.QueryAddress, listener.Addr()), Port: intstr.FromInt32(wire.ControlPort)}
		d.Spec.Template.Spec.Containers[0].LivenessProbe = &corev1.Probe{
			ProbeHandler: corev1.ProbeHandler{HTTPGet: ask}, InitialDelaySeconds: 2, PeriodSeconds: 1, TimeoutSeconds: 5, FailureThreshold: 1,
		}
	}})
	// A restart is not held for long requests.
	load := app.Load(app.Service)
	load.Long = 0
	traffic := app.Start(load)
	pod := app.Pods()[0]
	doomed.Store(pod.Status.PodIP, true)
	app.Eventually("the restart", func() error {
		if app.Refresh(pod); pod.Status.ContainerStatuses[0].RestartCount == 0 {
			return errors.New("it has not restarted")
		}
		return nil
	})
	app.AwaitSettled()
	app.AwaitTraffic(pod)
	var drains v1alpha1.DrainList
	if app.Must(app.API.List(scene.T.Context(), &drains, client.InNamespace(app.Namespace))); len(drains.Items) > 0 {
		scene.T.Errorf("a Drain is left: %+v", drains.Items[0].Spec)
	}
	return traffic
}

// It runs alone, because a restart is held for only 2 s, and other tests can starve the daemons for longer.
func TestAPodThatKubeletStopsLeavesTheRotationFirst(t *testing.T) {
	restartUnderLoad(exclusive(t)).WantNoLoss()
}

func kubeletStopsAPodInRotation(t *testing.T) {
	traffic := restartUnderLoad(exclusive(t))
	// The container is down so briefly that no one part of the load is sure to meet it.
	if tally := traffic.Stop(); tally.Lost() == 0 {
		t.Errorf("nothing was lost, so the scene proves nothing: %s", tally.Report())
	}
}

// connectTo opens a connection to the pod that says nothing, so that only the server can end it.
func connectTo(app *harness.App, pod *corev1.Pod) {
	conn, err := app.Lab.Control().DialContext(app.T.Context(), "tcp", net.JoinHostPort(pod.Status.PodIP, fmt.Sprint(app.Spec.TargetPort)))
	app.Must(err)
	app.T.Cleanup(func() { conn.Close() })
}

func TestAnOrderlyCloseIsNoWarningAndAGracefulServerIsNotWaitedFor(t *testing.T) {
	app := waiting(t).Deploy(harness.Spec{Replicas: 3, Annotations: map[string]string{v1alpha1.AnnotationDrainTimeout: "6s"}})
	plain, graceful := app.Pods()[0], app.Pods()[1]
	app.Annotate(graceful, v1alpha1.AnnotationGracefulShutdown, "true")
	for _, pod := range []*corev1.Pod{plain, graceful} {
		connectTo(app, pod)
		app.Delete(pod)
	}
	app.AwaitEvent(graceful, v1alpha1.ReasonDrained, "Drained after")
	app.AwaitEvent(plain, v1alpha1.ReasonDrained, "ended in order after SIGTERM")
	if app.CheckEvent(plain, v1alpha1.ReasonDrainTimeout, "") == nil {
		t.Error("it raised a warning too")
	}
}
