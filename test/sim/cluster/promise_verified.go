package cluster

import (
	"net/netip"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/evenkeel-lb/evenkeel/api/v1alpha1"
	"github.com/evenkeel-lb/evenkeel/internal/datapath/fake"
	"github.com/evenkeel-lb/evenkeel/test/sim/apiserver"
	"github.com/evenkeel-lb/evenkeel/test/sim/network"
)

// OnlyVerifiedPods: a pod is verified once it has answered a health check from any agent.
//
//   - No kernel on a new connection's way may be able to pick an unverified pod while the Service has a pod in service.
//   - No gate may say Reached of an unverified pod.
//
// A pod is in service if it has been fit for checkTime, as of the last moment at which the agents
// concerned were sound: one that is down or behind cannot know better. Nothing is in service during
// a partition, or while a firewall breaks the tunnel. Services whose check is none, or that have no TCP port, are left out.

// checkTime is how long a pod may take to count as passing again: two results, a second apart, after one under way.
const checkTime = 3 * time.Second

func (c *Cluster) noteAnswer(ip netip.Addr) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if s := c.sandboxAt[ip]; s != nil && s.history.answeredAt.IsZero() {
		s.history.answeredAt = time.Now()
	}
}

func (s *sandbox) isVerified() bool { return !s.history.answeredAt.IsZero() }

// isFit is true of a verified pod that serves, and that nothing has asked to drain.
func (s *sandbox) isFit() bool {
	c := s.node.cluster
	if s.phase != running || !s.isVerified() || !s.isListening || !s.isReachable || c.partitioned || c.hasBrokenTunnel() {
		return false
	}
	pod := c.current(s.pod)
	return pod != nil && isStaying(pod) && IsReady(pod) && s.node.deletedAt.IsZero() &&
		apiserver.Get[*v1alpha1.Drain](c.API, pod.Namespace, string(pod.UID)) == nil
}

func (c *Cluster) followPodsLocked(services []*corev1.Service) {
	for _, s := range c.sandboxes {
		switch history := &s.history; {
		case !s.isFit():
			history.inServiceSince = time.Time{}
		case history.inServiceSince.IsZero():
			history.inServiceSince = time.Now()
		}
		c.followDrainLocked(s, services)
	}
}

// route is the way of a new connection.
type route struct {
	// entry is the node that the router sends it to, and via the one that picks among the backends.
	entry, via *Node
	backends   []netip.AddrPort
}

// routesLocked follows imaginary connections from so many clients, other ones at each step.
func (c *Cluster) routesLocked(svc *corev1.Service, clients int) []route {
	to := frontend(svc, corev1.ProtocolTCP)
	entry := c.entryLocked(to.IP)
	if entry == nil {
		return nil
	}
	var routes []route
	for i := range clients {
		client := netip.AddrPortFrom(netip.MustParseAddr("203.0.113.1"), uint16(1024+i+int(time.Since(c.trace.start)/Step)))
		verdict := entry.Kernel.Trace(fake.Packet{Client: client, To: to, Interface: network.Interface})
		if verdict.Action == fake.Forward {
			routes = append(routes, route{entry, c.nodeAtLocked(verdict.Node), verdict.Backends})
		}
	}
	return routes
}

// knownUntil is the last moment at which the agents of all these nodes were sound.
func knownUntil(nodes ...*Node) time.Time {
	until := time.Now()
	for _, n := range nodes {
		if sound := n.Agent.soundUntil(); sound.Before(until) {
			until = sound
		}
	}
	return until
}

// inServiceLocked returns a pod that this route should have known to be better, or nil.
func (c *Cluster) inServiceLocked(svc *corev1.Service, r route) *sandbox {
	isLocal := svc.Spec.ExternalTrafficPolicy == corev1.ServiceExternalTrafficPolicyLocal
	isRelayed := c.values.Agent.Relay && svc.Annotations[v1alpha1.AnnotationRelay] != "false"
	for _, s := range c.sandboxes {
		since := s.history.inServiceSince
		if since.IsZero() || !s.isFit() || !selects(svc, s.pod) || isLocal && !isRelayed && s.node != r.via {
			continue
		}
		known := knownUntil(r.entry, r.via)
		if isLocal || isRelayed {
			// It gets its traffic from its own node's agent, and the others go by that one's report.
			known = knownUntil(r.entry, r.via, s.node)
		}
		if known.Sub(since) >= checkTime {
			return s
		}
	}
	return nil
}

func isChecked(svc *corev1.Service) bool {
	return svc.Annotations[v1alpha1.AnnotationHealthCheck] != string(v1alpha1.HealthCheckNone) &&
		frontend(svc, corev1.ProtocolTCP).Port != 0
}

// checkChoiceLocked looks at all the pods that a connection could have gone to.
func (c *Cluster) checkChoiceLocked(svc *corev1.Service, r route) {
	for _, backend := range r.backends {
		s := c.sandboxAt[backend.Addr()]
		if s == nil {
			continue
		}
		c.checkNotReleasedLocked(svc, r, s)
		if s.isVerified() || !isChecked(svc) {
			continue
		}
		if better := c.inServiceLocked(svc, r); better != nil {
			c.violateLocked(OnlyVerifiedPods, "%s sends connections for %s to %s, which has never answered a check, while %s is in service",
				r.via.Name, svc.Name, s.pod.Name, better.pod.Name)
		}
	}
}

func (c *Cluster) checkGateLocked(s *sandbox) {
	gate := condition(s.pod, v1alpha1.GateReachable)
	// A pod keeps its gate through a reboot, but not its sandbox.
	isOfThisSandbox := s.phase != starting && gate.LastTransitionTime.After(s.history.startedAt.Add(-time.Second))
	if gate.Reason != v1alpha1.ReasonReached || s.isVerified() || !isOfThisSandbox {
		return
	}
	if slices.ContainsFunc(c.balancedServices(), func(svc *corev1.Service) bool { return selects(svc, s.pod) && isChecked(svc) }) {
		c.violateLocked(OnlyVerifiedPods, "the gate of %s says Reached, but the pod has never answered a check", s.pod.Name)
	}
}
