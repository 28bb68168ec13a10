//go:build e2e

package e2e

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/evenkeel-lb/evenkeel/api/v1alpha1"
	"github.com/evenkeel-lb/evenkeel/test/app/wire"
	"github.com/evenkeel-lb/evenkeel/test/harness"
)

func TestEachPortReachesEachPodsOwnTarget(t *testing.T) {
	// The second pod is asked at once, when by default it would get no UDP flow yet.
	app := parallel(t).Deploy(harness.Spec{Replicas: 1, Annotations: map[string]string{v1alpha1.AnnotationDelayUDP: "false"}})
	other := app.Spec
	other.TargetPort = 7000
	firstPorts := map[string]int32{app.Pods()[0].Name: app.Spec.TargetPort}
	firstPorts[addPod(app, other.Pod("other-ports")).Name] = other.TargetPort
	// The announcer gives a node its share only after that node has put the pod in rotation.
	app.Eventually("the second pod to get a share", func() error {
		reply, err := app.Get(harness.PortHTTP)
		if app.Must(err); reply.Pod != "other-ports" {
			return errors.New("only the first pod answers")
		}
		return nil
	})

	for offset, ask := range map[int32]func() (wire.Reply, error){
		0:                     func() (wire.Reply, error) { return app.Get(harness.PortHTTP) },
		wire.SecondPortOffset: func() (wire.Reply, error) { return app.Get(harness.PortSecond) },
		wire.UDPPortOffset:    func() (wire.Reply, error) { return app.Echo("ping") },
	} {
		answered := map[string]bool{}
		for range 50 {
			reply, err := ask()
			app.Must(err)
			if want := firstPorts[reply.Pod] + offset; reply.Port != want {
				t.Fatalf("got %+v, want port %d", reply, want)
			}
			answered[reply.Pod] = true
		}
		if len(answered) != len(firstPorts) {
			t.Errorf("port number %d reached only %v", offset+1, answered)
		}
	}
}

func TestUDPOnlyServiceIsServed(t *testing.T) {
	scene := parallel(t)
	spec := harness.Spec{Namespace: scene.Namespace, EditService: func(s *corev1.Service) { s.Spec.Ports = s.Spec.Ports[2:] }}
	app := &harness.App{Scene: scene, Spec: spec, Service: awaitAddress(scene, createService(scene, "web", spec.EditService))}
	pod := addPod(app, spec.Pod("echo"))
	wantProtected(app, pod)
	reply, err := app.Echo("ping")
	if err != nil || reply.Pod != pod.Name || reply.Echo != "ping" {
		t.Errorf("got %+v, %v; want ping from %s", reply, err, pod.Name)
	}
}

func TestSourceRangesAdmitOnlyTheirClients(t *testing.T) {
	outside := cluster.Lab.Client()
	stranger := outside.ExtraIPv4[0]
	only := func(address netip.Addr) string { return netip.PrefixFrom(address, address.BitLen()).String() }
	app := parallel(t).Deploy(harness.Spec{Replicas: 1, EditService: func(s *corev1.Service) {
		s.Spec.LoadBalancerSourceRanges = []string{only(outside.IPv4)}
	}})
	getAsStranger := func() error {
		_, err := harness.Get(t.Context(), func(ctx context.Context, network, address string) (net.Conn, error) {
			return outside.DialFrom(ctx, stranger, network, address)
		}, harness.HostPort(app.Service, harness.PortHTTP))
		return err
	}

	app.Must(app.CheckAnswers())
	if getAsStranger() == nil {
		t.Fatalf("%s was let in", stranger)
	}

	app.Edit(app.Service, func() { app.Service.Spec.LoadBalancerSourceRanges = []string{only(stranger), "203.0.113.0/24"} })
	app.Eventually("the new range to be let in", getAsStranger)
	app.Eventually("the old range to be shut out", func() error {
		if app.CheckAnswers() == nil {
			return errors.New("it was answered")
		}
		return nil
	})
}

func TestAffinitySticksUntilItsPodTerminates(t *testing.T) {
	app := parallel(t).Deploy(harness.Spec{Replicas: 3, EditService: func(s *corev1.Service) { s.Spec.SessionAffinity = corev1.ServiceAffinityClientIP }})
	pinned := func() *corev1.Pod {
		reply, err := app.Get(harness.PortHTTP)
		app.Must(err)
		pod := app.Pod(reply.Pod)
		wantServedBy(app, pod)
		return pod
	}
	first := pinned()
	addPod(app, app.Spec.Pod("newcomer"))
	wantServedBy(app, first)

	// The pod is still there to answer, so only the balancer can move the client.
	stream := app.HoldOpen(first)
	second := pinned()
	if second.UID == first.UID {
		t.Fatalf("the client is still pinned to the terminating pod/%s", first.Name)
	}
	stream.Close()
	harness.AwaitGone(app.Scene, first)
	wantServedBy(app, second)
}

func TestLocalPolicyReachesEveryNodeAndRollsWithoutLoss(t *testing.T) {
	app := parallel(t).Deploy(harness.Spec{Replicas: 3, EditService: harness.Local})
	wantServedBy(app, app.Pods()...)
	traffic, flows := app.StartLoad(), app.StartFlows(harness.ShortFlows)
	app.Restart().Await()
	app.AwaitSettled()
	app.AwaitTraffic(app.Pods()...)
	flows.WantNoLoss()
	traffic.WantNoLoss()
}

func TestAPlannedMoveLosesNothing(t *testing.T) {
	app := exclusive(t).Deploy(harness.Spec{Replicas: 3})
	traffic, flows := app.StartLoad(), app.StartFlows(harness.EndlessFlows)
	owner := app.Announcer().Node
	app.Drain(owner)
	app.AwaitOwnerOtherThan(owner)
	wantOnlyTheAnnouncerInARP(app)
	flows.WantNoLoss()
	traffic.WantNoLoss()
}

func TestClientsInsideTheClusterReachTheAddress(t *testing.T) {
	scene := parallel(t)
	clients := scene.Deploy(harness.Spec{Name: "clients", Replicas: 3})
	app := scene.Deploy(harness.Spec{Replicas: 1})
	server := app.Pods()[0]
	address := harness.HostPort(app.Service, harness.PortHTTP)

	askers := map[string]func() (wire.Reply, error){}
	for _, node := range scene.Lab.Nodes() {
		askers["node/"+node.Name] = func() (wire.Reply, error) { return harness.Get(t.Context(), node.DialContext, address) }
	}
	// The server's own request comes back to it: a hairpin.
	for _, pod := range append(clients.Pods(), server) {
		askers["pod/"+pod.Name] = func() (wire.Reply, error) { return app.GetFrom(pod, address) }
	}
	for name, ask := range askers {
		// No report says when every node has learnt of a new Service.
		scene.Eventually("a first answer for "+name, func() error {
			_, err := ask()
			return err
		})
		for range 10 {
			if reply, err := ask(); err != nil || reply.Pod != server.Name {
				t.Fatalf("%s got %+v, %v; want an answer from %s", name, reply, err, server.Name)
			}
		}
	}
}
