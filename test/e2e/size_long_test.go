//go:build e2e && long

package e2e

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sort"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/client-go/util/retry"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/evenkeel-lb/evenkeel/api/v1alpha1"
	"github.com/evenkeel-lb/evenkeel/test/harness"
)

const (
	// largestObject is etcd's default limit, less room for what the API server and the controller add.
	largestObject = 1536<<10 - 8<<10
	// These are the API's own limits.
	mostAnnotationBytes, mostPorts, mostSlicePorts, mostSliceEndpoints = 256 << 10, 65535, 20000, 1000
	// nowhere has the tenant's addresses. The nodes refuse to route it, so that no check leaves the lab.
	nowhere = "100.64.0.0/10"
)

// nowhereAt leaves gaps, so that no two ranges can be merged.
func nowhereAt(i int) string {
	return netip.AddrFrom4([4]byte{100, 64 + byte(i>>15), byte(i >> 7), byte(i << 1)}).String()
}

func repeated[T any](count int, one func(int) T) []T {
	all := make([]T, count)
	for i := range all {
		all[i] = one(i)
	}
	return all
}

// growth gives a Service n of something.
type growth func(svc *corev1.Service, n int)

func growPorts(svc *corev1.Service, n int) {
	svc.Spec.Ports = repeated(min(n, mostPorts), func(i int) corev1.ServicePort {
		return corev1.ServicePort{Name: fmt.Sprint("p", i), Port: int32(1 + i), TargetPort: intstr.FromInt(1 + i), Protocol: corev1.ProtocolTCP}
	})
}

func growRanges(svc *corev1.Service, n int) {
	svc.Spec.LoadBalancerSourceRanges = repeated(n, func(i int) string { return nowhereAt(i) + "/32" })
}

func growExternalIPs(svc *corev1.Service, n int) { svc.Spec.ExternalIPs = repeated(n, nowhereAt) }

func growMetadata(svc *corev1.Service, n int) {
	svc.Annotations = map[string]string{v1alpha1.AnnotationHealthCheckPath: strings.Repeat("/", mostAnnotationBytes-len(v1alpha1.AnnotationHealthCheckPath))}
	svc.Labels, svc.Spec.Selector = map[string]string{}, map[string]string{}
	for i := range n / 8 {
		key := fmt.Sprintf("k%062d", i)
		svc.Labels[key], svc.Spec.Selector[key] = key, key
	}
}

// dimension is one way for a Service to be large.
type dimension struct {
	name string
	grow []growth
	// Each slice has so many endpoints, and as many of the Service's ports as it can.
	slices, endpoints int
	// field is what a condition must name.
	field string
}

var dimensions = []dimension{
	{"ports times ranges", []growth{growPorts, growRanges}, 1, 1, "spec.ports"},
	{"source ranges", []growth{growRanges}, 1, 1, "spec.loadBalancerSourceRanges"},
	{"external IPs", []growth{growExternalIPs}, 1, mostSliceEndpoints, "spec.externalIPs"},
	{"ports times external IPs", []growth{growPorts, growExternalIPs}, 1, 1, "spec.externalIPs"},
	{"annotations, labels and selector", []growth{growMetadata}, 0, 0, v1alpha1.AnnotationHealthCheckPath},
	// Nothing bounds the number of slices. This is ten times the limit.
	{"endpoints", nil, 50, mostSliceEndpoints, "EndpointSlices"},
	{"ports times endpoints", []growth{growPorts}, 1, mostSliceEndpoints, "spec.ports"},
}

func smallService(namespace, name string) *corev1.Service {
	svc := &corev1.Service{
		ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name},
		Spec:       corev1.ServiceSpec{Type: corev1.ServiceTypeLoadBalancer, AllocateLoadBalancerNodePorts: new(false)},
	}
	growPorts(svc, 1)
	return svc
}

func (d dimension) resize(svc *corev1.Service, n int) *corev1.Service {
	for _, grow := range d.grow {
		grow(svc, n)
	}
	return svc
}

// largest is the n that fills an object.
func (d dimension) largest() int {
	return sort.Search(1<<17, func(n int) bool { return d.resize(smallService("", ""), n+1).Size() > largestObject })
}

func (d dimension) slicesOf(svc *corev1.Service) []*discoveryv1.EndpointSlice {
	return repeated(d.slices, func(number int) *discoveryv1.EndpointSlice {
		return &discoveryv1.EndpointSlice{
			ObjectMeta:  metav1.ObjectMeta{Namespace: svc.Namespace, Name: fmt.Sprint(svc.Name, "-", number), Labels: map[string]string{discoveryv1.LabelServiceName: svc.Name}},
			AddressType: discoveryv1.AddressTypeIPv4,
			Ports: repeated(min(len(svc.Spec.Ports), mostSlicePorts), func(i int) discoveryv1.EndpointPort {
				return discoveryv1.EndpointPort{Name: new(svc.Spec.Ports[i].Name), Port: new(svc.Spec.Ports[i].Port)}
			}),
			Endpoints: repeated(d.endpoints, func(i int) discoveryv1.Endpoint {
				return discoveryv1.Endpoint{Addresses: []string{nowhereAt(number*d.endpoints + i)}}
			}),
		}
	})
}

// enlarge makes a Service that has an address as large as can be.
func (d dimension) enlarge(ctx context.Context, api client.Client, n int, svc *corev1.Service) error {
	err := retry.RetryOnConflict(retry.DefaultBackoff, func() error {
		if err := api.Get(ctx, client.ObjectKeyFromObject(svc), svc); err != nil {
			return err
		}
		return api.Update(ctx, d.resize(svc, n))
	})
	for _, slice := range d.slicesOf(svc) {
		err = errors.Join(err, api.Create(ctx, slice))
	}
	return err
}

func awaitTold(s *harness.Scene, svc *corev1.Service, field string, wantsAddress bool) {
	s.T.Helper()
	s.Eventually("service/"+svc.Name+" to be told of "+field, func() error {
		s.Refresh(svc)
		configured := meta.FindStatusCondition(svc.Status.Conditions, v1alpha1.ConditionConfigured)
		if configured == nil || configured.Status != metav1.ConditionFalse || !strings.Contains(configured.Message, field) {
			return fmt.Errorf("it has %v", configured)
		}
		return nil
	})
	if harness.AddressOf(svc).IsValid() != wantsAddress {
		s.T.Errorf("service/%s has the addresses %v", svc.Name, svc.Status.LoadBalancer.Ingress)
	}
}

// Our proxy stands in for kube-proxy, which such Services would stall on its own account.
func theLargestServicesHoldUpNoOther(t *testing.T) {
	scene := exclusive(t)
	for _, node := range scene.Lab.Nodes() {
		scene.Must(node.Command(t.Context(), "ip", "route", "add", "unreachable", nowhere).Run())
		scene.Cleanup(func(ctx context.Context) error { return node.Command(ctx, "ip", "route", "del", nowhere).Run() })
	}
	// Kubelet gives each container variables for every port in its namespace, and could start none beside these.
	tenant := cluster.Scene(t)
	sizes := repeated(len(dimensions), func(i int) int { return dimensions[i].largest() })
	tooLarge := smallService(tenant.Namespace, "too-large")
	if growRanges(tooLarge, sizes[1]*102/100); scene.API.Create(t.Context(), tooLarge) == nil {
		t.Fatal("the API admits larger Services than these")
	}

	app := scene.Deploy(harness.Spec{Replicas: 3, EditDeployment: func(d *appsv1.Deployment) {
		d.Spec.Strategy.RollingUpdate = &appsv1.RollingUpdateDeployment{MaxSurge: new(intstr.FromString("100%"))}
	}})
	// On the announcer both loads would be masqueraded to one address, which costs second SYNs by itself.
	inside := nodeThatDoesNotAnnounce(app)
	fromOutside, fromInside := app.Load(app.Service), loadOnClusterIP(app, inside).Only(harness.NewConnections)
	// The two share one standard load's rate. The cores go to traffic first, and with too little
	// left, the API server cannot write such a Service before its own timeout.
	fromOutside.Rate /= 2
	fromInside.Rate /= 2
	loads := harness.Loads{app.Start(fromOutside), app.Start(fromInside)}
	roll := func() time.Duration {
		began := time.Now()
		app.Restart().Await()
		return time.Since(began).Round(time.Millisecond)
	}
	alone := roll()
	t.Logf("alone, the rollout took %v", alone)

	for i, d := range dimensions {
		grown, born := smallService(tenant.Namespace, fmt.Sprint("grown-", i)), smallService(tenant.Namespace, fmt.Sprint("born-", i))
		tenant.Create(grown)
		awaitAddress(tenant, grown)
		var writes errgroup.Group
		writes.Go(func() error { return d.enlarge(t.Context(), scene.API, sizes[i], grown) })
		if len(d.grow) > 0 {
			writes.Go(func() error { return scene.API.Create(t.Context(), d.resize(born, sizes[i])) })
		}
		took := roll()
		scene.Must(writes.Wait())
		t.Logf("%s, with n = %d: the rollout took %v", d.name, sizes[i], took)
		if took > 2*alone {
			t.Errorf("%s: the rollout took %v, against %v alone", d.name, took, alone)
		}
		awaitTold(scene, grown, d.field, true)
		if len(d.grow) > 0 {
			awaitTold(scene, born, d.field, false)
			scene.Delete(born)
		}
		scene.Must(scene.CheckEvenkeel(t.Context()))
		scene.Delete(grown)
		scene.Must(scene.API.DeleteAllOf(t.Context(), &discoveryv1.EndpointSlice{}, client.InNamespace(tenant.Namespace), client.MatchingLabels{discoveryv1.LabelServiceName: grown.Name}))
		harness.AwaitGone(scene, grown)
		loads.WantNoLossYet(d.name)
	}
	loads.WantNoLoss()
}
