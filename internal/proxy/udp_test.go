package proxy

import (
	"fmt"
	"testing"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/evenkeel-lb/evenkeel/api/v1alpha1"
	"github.com/evenkeel-lb/evenkeel/internal/proxy/config"
)

func udpSlice(pods ...discoveryv1.Endpoint) []*slice {
	ports := []discoveryv1.EndpointPort{{Port: new(int32(9)), Protocol: new(corev1.ProtocolUDP)}}
	return []*slice{readSlice(&discoveryv1.EndpointSlice{Ports: ports, Endpoints: pods}, "me")}
}

func udpPod(n int, terminating bool) discoveryv1.Endpoint {
	return discoveryv1.Endpoint{
		Addresses: []string{fmt.Sprint("10.0.0.", n)}, NodeName: new("me"),
		Conditions: discoveryv1.EndpointConditions{Ready: new(!terminating), Terminating: &terminating},
		TargetRef:  &corev1.ObjectReference{Kind: "Pod", Name: "pod", UID: types.UID(fmt.Sprint(n))},
	}
}

func TestWhenUDPFlowsMove(t *testing.T) {
	const moves, stays = "[10.0.0.1:9] of [10.0.0.1:9 10.0.0.2:9]", "[] of [10.0.0.1:9 10.0.0.2:9]"
	draining := udpSlice(udpPod(1, true), udpPod(2, false))
	asItIs, session := func(*corev1.Service) {}, func(s *corev1.Service) { s.Spec.Ports[0].Port = 27015 }
	for name, c := range map[string]struct {
		edit  func(*corev1.Service)
		pods  []*slice
		drain v1alpha1.DrainSpec
		want  string
	}{
		"DNS": {edit: asItIs, pods: draining, want: moves},
		"switched off": {
			edit: func(s *corev1.Service) { s.Annotations = map[string]string{v1alpha1.AnnotationMoveUDP: "false"} },
			pods: draining,
			want: stays,
		},
		"not evenkeel's":             {edit: func(s *corev1.Service) { s.Status.Conditions = nil }, pods: draining, want: stays},
		"nowhere to go":              {edit: asItIs, pods: udpSlice(udpPod(1, true), udpPod(2, true)), want: stays},
		"a session":                  {session, draining, v1alpha1.DrainSpec{Node: "me"}, stays},
		"a session whose time is up": {session, draining, v1alpha1.DrainSpec{Node: "me", MoveFlows: true}, moves},
		"another node's Drain":       {session, draining, v1alpha1.DrainSpec{Node: "other", MoveFlows: true}, stays},
		"a pod deleted by force":     {edit: session, pods: udpSlice(udpPod(2, false)), want: moves},
		"a pod left by a new selector": {
			edit: func(s *corev1.Service) {
				session(s)
				s.Spec.Selector = map[string]string{"colour": "green"}
			},
			pods: udpSlice(udpPod(2, false)),
			want: moves,
		},
	} {
		svc := &corev1.Service{
			Spec: corev1.ServiceSpec{
				Type:       corev1.ServiceTypeLoadBalancer,
				ClusterIPs: []string{"10.96.0.9"},
				Ports:      []corev1.ServicePort{{Port: 53, Protocol: corev1.ProtocolUDP}},
			},
			Status: corev1.ServiceStatus{
				Conditions: []metav1.Condition{
					{Type: v1alpha1.ConditionAccepted, Status: metav1.ConditionTrue, Reason: v1alpha1.ReasonBuiltin},
				},
			},
		}
		l := &loop{cache: newCache(newMetrics()), leavers: map[key]*leavers{}}
		l.departures(key{}, readService(svc), udpSlice(udpPod(1, false)))
		c.edit(svc)
		l.cache.onDrain(nil, &v1alpha1.Drain{ObjectMeta: metav1.ObjectMeta{Name: "1"}, Spec: c.drain})
		spec, planner := readService(svc), newPlanner(&config.Settings{Gates: config.Gates{TerminatingEndpoints: true}}, nodeFacts{})
		f := planner.plan(spec, c.pods, l.departures(key{}, spec, c.pods)).forwarding.Frontends[0]
		if got := fmt.Sprint(f.Moving, " of ", f.Serving); got != c.want {
			t.Errorf("%s: got %s, want %s", name, got, c.want)
		}
		if want := name != "switched off" && name != "not evenkeel's"; f.MovesInherited != want {
			t.Errorf("%s: a new process would move flows: %t", name, f.MovesInherited)
		}
	}
}
