//go:build e2e && long

package balancer

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	gatewayv1 "sigs.k8s.io/gateway-api/apis/v1"

	"github.com/evenkeel-lb/evenkeel/api/v1alpha1"
	"github.com/evenkeel-lb/evenkeel/internal/cli/drill"
	"github.com/evenkeel-lb/evenkeel/test/harness"
	"github.com/evenkeel-lb/evenkeel/tools/image/archive"
)

const gatewayClass = "evenkeel"

// installGatewayAPI does so under a running evenkeel, which must notice by itself.
var installGatewayAPI = sync.OnceValue(func() error {
	ctx := context.Background()
	module, err := exec.CommandContext(ctx, "go", "list", "-m", "-f", "{{.Dir}}", "sigs.k8s.io/gateway-api").Output()
	if err != nil {
		return err
	}
	crds := filepath.Join(strings.TrimSpace(string(module)), "config/crd/standard")
	if out, err := cluster.Lab.Kubectl(ctx, "apply", "--server-side", "-f", crds).CombinedOutput(); err != nil {
		return fmt.Errorf("installing the CRDs: %w\n%s", err, out)
	}
	// The API server begins to serve each kind in its own time.
	for _, list := range []client.ObjectList{&gatewayv1.GatewayList{}, &gatewayv1.TCPRouteList{}, &gatewayv1.UDPRouteList{}} {
		if err := harness.Poll(ctx, fmt.Sprintf("the API to serve a %T", list), func() error { return cluster.API.List(ctx, list) }); err != nil {
			return err
		}
	}
	class := &gatewayv1.GatewayClass{ObjectMeta: metav1.ObjectMeta{Name: gatewayClass}, Spec: gatewayv1.GatewayClassSpec{ControllerName: v1alpha1.GatewayController}}
	return harness.Poll(ctx, "the API to take a GatewayClass", func() error { return client.IgnoreAlreadyExists(cluster.API.Create(ctx, class)) })
})

// canary is a Gateway in front of two apps. As an App, it has the Gateway's address and the first app's pods.
type canary struct {
	*harness.App
	apps    [2]*harness.App
	gateway *gatewayv1.Gateway
	tcp     *gatewayv1.TCPRoute
	udp     *gatewayv1.UDPRoute
}

// newCanary sends everything to the first app. The annotations are those of both Services.
func newCanary(t *testing.T, annotations map[string]string) *canary {
	s := cluster.Scene(t)
	s.Must(installGatewayAPI())
	named := metav1.ObjectMeta{Namespace: s.Namespace, Name: "edge"}
	parent := gatewayv1.CommonRouteSpec{ParentRefs: []gatewayv1.ParentReference{{Name: "edge"}}}
	c := &canary{
		gateway: &gatewayv1.Gateway{ObjectMeta: named, Spec: gatewayv1.GatewaySpec{GatewayClassName: gatewayClass, Listeners: []gatewayv1.Listener{
			{Name: "web", Protocol: gatewayv1.TCPProtocolType, Port: harness.PortHTTP},
			{Name: "dns", Protocol: gatewayv1.UDPProtocolType, Port: harness.PortUDP},
		}}},
		tcp: &gatewayv1.TCPRoute{ObjectMeta: named, Spec: gatewayv1.TCPRouteSpec{CommonRouteSpec: parent}},
		udp: &gatewayv1.UDPRoute{ObjectMeta: named, Spec: gatewayv1.UDPRouteSpec{CommonRouteSpec: parent}},
	}
	var specs []harness.Spec
	for _, name := range []string{"old", "new"} {
		spec := harness.Spec{Namespace: s.Namespace, Name: name, Replicas: 2, Annotations: annotations, EditService: func(svc *corev1.Service) { svc.Spec.Type = "" }}
		s.Create(spec.Service())
		specs = append(specs, spec)
	}
	c.setBackends(map[string]int32{"old": 100, "new": 0})
	for _, object := range []client.Object{c.gateway, c.tcp, c.udp} {
		s.Create(object)
	}
	awaitProgrammed(s, c.gateway, gatewayv1.GatewayReasonProgrammed)
	for i, spec := range specs {
		if annotations[v1alpha1.AnnotationGate] != "false" {
			s.Must(s.AwaitWebhook(t.Context(), spec))
		}
		c.apps[i] = s.StartPods(spec)
	}
	c.App = new(*c.apps[0])
	c.Service = c.Service.DeepCopy()
	c.Service.Status.LoadBalancer.Ingress = []corev1.LoadBalancerIngress{{IP: c.gateway.Status.Addresses[0].Value}}
	c.Eventually("the Gateway to answer", c.CheckAnswers)
	return c
}

func awaitProgrammed(s *harness.Scene, gateway *gatewayv1.Gateway, reason gatewayv1.GatewayConditionReason) {
	s.T.Helper()
	s.Eventually(fmt.Sprint("the Gateway's reason ", reason), func() error {
		s.Refresh(gateway)
		if c := meta.FindStatusCondition(gateway.Status.Conditions, string(gatewayv1.GatewayConditionProgrammed)); c == nil || c.Reason != string(reason) {
			return fmt.Errorf("its status is %+v", gateway.Status)
		}
		return nil
	})
}

func (c *canary) setBackends(weights map[string]int32) {
	refs := func(port gatewayv1.PortNumber) (refs []gatewayv1.BackendRef) {
		for _, name := range slices.Sorted(maps.Keys(weights)) {
			backend := gatewayv1.BackendObjectReference{Name: gatewayv1.ObjectName(name), Port: &port}
			refs = append(refs, gatewayv1.BackendRef{BackendObjectReference: backend, Weight: new(weights[name])})
		}
		return refs
	}
	c.tcp.Spec.Rules = []gatewayv1.TCPRouteRule{{BackendRefs: refs(harness.PortHTTP)}}
	c.udp.Spec.Rules = []gatewayv1.UDPRouteRule{{BackendRefs: refs(harness.PortUDP)}}
}

// shift waits until new connections follow the weights, which add up to 100.
func (c *canary) shift(weights map[string]int32) {
	c.T.Helper()
	c.Edit(c.tcp, func() { c.setBackends(weights) })
	c.Edit(c.udp, func() { c.setBackends(weights) })
	const requests = 300
	c.Eventually(fmt.Sprint("the weights ", weights), func() error {
		toNew, share := 0, float64(weights["new"])/100
		for pod, count := range sample(c.App, requests) {
			if strings.HasPrefix(pod, "new-") {
				toNew += count
			}
		}
		if share == 1 {
			return checkShare(requests-toNew, requests, 0, 0)
		}
		return checkShare(toNew, requests, share, share)
	})
}

func TestShiftingAGatewaysWeightsDuringARolloutLosesNothing(t *testing.T) {
	c := newCanary(t, nil)
	if unprotected := harness.Filter(c.Pods(), func(pod *corev1.Pod) bool { return !harness.IsProtected(pod) }); len(unprotected) > 0 {
		t.Fatalf("pod/%s lacks the gate or the hook", unprotected[0].Name)
	}
	load := c.StartLoad()
	rollouts := []harness.Rollout{c.apps[0].Restart(), c.apps[1].Restart()}
	for _, toNew := range []int32{25, 50, 75, 100} {
		// Each step waits for another pod to have been replaced, so that the steps span the rollouts.
		c.Eventually("a pod to be leaving", func() error {
			all := slices.Concat(c.apps[0].Pods(), c.apps[1].Pods())
			if !slices.ContainsFunc(all, func(pod *corev1.Pod) bool { return pod.DeletionTimestamp != nil }) {
				return errors.New("none is")
			}
			return nil
		})
		c.shift(map[string]int32{"old": 100 - toNew, "new": toNew})
		load.WantNoLossYet(fmt.Sprint("the step to ", toNew))
	}
	for _, rollout := range rollouts {
		rollout.Await()
	}
	c.Launch("status", "gateway/edge").Want(0, `(?s)Backend: +\S+/new is held.*Port tcp-80: +100% to \S+/gateway-new-80-`)

	// A backend that leaves its route, and is deleted at once, still drains.
	c.shift(map[string]int32{"old": 100})
	pods := c.apps[1].Pods()
	c.apps[1].Scale(0)
	harness.AwaitGone(c.Scene, pods...)
	load.WantNoLoss()

	reply, err := c.GetFrom(c.Pods()[0], harness.HostPort(c.Service, harness.PortHTTP))
	if err != nil || !strings.HasPrefix(reply.Pod, "old-") {
		t.Errorf("a client inside the cluster got %+v, and the error %v", reply, err)
	}
	c.Delete(c.gateway)
	c.Eventually("the Gateway's Services to be gone", func() error {
		var made corev1.ServiceList
		c.Must(c.API.List(t.Context(), &made, client.InNamespace(c.Namespace), client.HasLabels{v1alpha1.LabelProxyName}))
		if len(made.Items) > 0 {
			return fmt.Errorf("service/%s is left", made.Items[0].Name)
		}
		return nil
	})
}

func TestWithoutTheHoldAGatewaysBackendLoses(t *testing.T) {
	c := newCanary(t, harness.ProtectionOff())
	load := c.StartLoad()
	began := time.Now()
	c.Delete(load.BusiestPod())
	load.WantLoss(drill.Long, began)
}

func TestAGatewayRefusesTheShareOfAMissingBackendAndSaysSo(t *testing.T) {
	c := newCanary(t, nil)
	c.Edit(c.tcp, func() { c.setBackends(map[string]int32{"old": 3, "missing": 1}) })
	c.Eventually("a quarter to be refused", func() error {
		const requests = 400
		refused := 0
		for range requests {
			if err := c.CheckAnswers(); errors.Is(err, syscall.ECONNREFUSED) {
				refused++
			} else if err != nil {
				return err
			}
		}
		return checkShare(refused, requests, 0.25, 0.25)
	})
	c.Launch("status", "gateway/edge").Want(0, `(?s)Problem: +TCPRoute \S+: BackendNotFound.*25% to an invalid backend`)
	c.Launch("doctor").Want(1, `BrokenRoute: tcproute/edge`)
}

func TestAGatewayGetsTheAddressThatItRequests(t *testing.T) {
	c := newCanary(t, nil)
	const requested = "192.168.77.175"
	c.Edit(c.gateway, func() { c.gateway.Spec.Addresses = []gatewayv1.GatewaySpecAddress{{Value: requested}} })
	awaitProgrammed(c.Scene, c.gateway, gatewayv1.GatewayReasonAddressNotUsable)
	c.Launch("doctor").Want(1, `BrokenGateway: gateway/edge`)
	c.Must(c.CheckAnswers())

	createPool(c.Scene, "requested", v1alpha1.AddressPoolSpec{Addresses: []string{requested}})
	awaitProgrammed(c.Scene, c.gateway, gatewayv1.GatewayReasonProgrammed)
	c.Must(checkEqual(c.gateway.Status.Addresses[0].Value, requested))
	c.Service.Status.LoadBalancer.Ingress[0].IP = requested
	c.Eventually("the new address to answer", c.CheckAnswers)
}

// The suite runs as a program of its own, on the outside client, as it dials the Gateways by itself.
func TestGatewayAPIConformance(t *testing.T) {
	s := cluster.Scene(t)
	s.Must(installGatewayAPI())
	module, err := filepath.Abs("../conformance")
	s.Must(err)
	image, suite := filepath.Join(t.TempDir(), "backend.tar"), filepath.Join(t.TempDir(), "suite")
	_, err = archive.Program{Root: module, Package: "./backend", Reference: "localhost/conformance-backend:1"}.Build(t.Context(), image)
	s.Must(err)
	s.Must(s.Lab.LoadImage(t.Context(), image))
	if out, err := exec.CommandContext(t.Context(), "go", "test", "-C", module, "-vet=off", "-c", "-o", suite).CombinedOutput(); err != nil {
		t.Fatalf("building the suite: %v\n%s", err, out)
	}

	run := s.Lab.Client().Command(t.Context(), suite, "-test.v", "-test.timeout=20m")
	run.Env = append(os.Environ(), "KUBECONFIG="+s.Lab.Kubeconfig())
	out, err := run.CombinedOutput()
	if err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	t.Logf("\n%s", bytes.Join(regexp.MustCompile(`(?m)^    --- PASS.*|^.*core tests.*`).FindAll(out, -1), []byte("\n")))
}
