package plan

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/evenkeel-lb/evenkeel/api/v1alpha1"
	"github.com/evenkeel-lb/evenkeel/internal/core/lifecycle"
	"github.com/evenkeel-lb/evenkeel/internal/core/model"
	"github.com/evenkeel-lb/evenkeel/internal/datapath"
)

// backend is an endpoint that this node could send one port's traffic to.
type backend struct {
	*model.Endpoint
	// index is its place in serviceOnAddress.endpoints, if it is one of those.
	index   int
	target  netip.AddrPort
	verdict lifecycle.Verdict
	// isKept is false if its new connections are another node's to take. This one may still have older ones.
	isKept bool
}

// isPicked reports whether a backend gets new connections from this node.
func (b backend) isPicked(rotation lifecycle.Rotation) bool {
	return b.isKept && rotation.Includes(b.verdict)
}

// frontend forwards one port, and marks the endpoints that get its new connections.
func (s *serviceOnAddress) frontend(found Checks, port model.Port, inRotation []bool) datapath.Frontend {
	pool := &datapath.Pool{Name: port.Name, Affinity: s.service.Affinity}
	frontend := datapath.Frontend{
		Address:        datapath.Address{IP: s.address, Port: port.Number, Protocol: datapath.Protocol(port.Protocol)},
		Route:          datapath.Route{Pool: pool},
		KeepDeadFlows:  !s.retriesRefused && port.Protocol == model.TCP && s.service.Routes == nil,
		MovesInherited: s.movesUDP,
		ServesInside:   s.service.IsOnNodes() || s.service.IsGateways(),
	}
	if !s.service.ExternalLocal {
		frontend.Route.Masquerade = datapath.FromAnywhere
	}

	backends, rotation := s.backends(found, port)
	hidesRefusals := s.retriesRefused && port.Protocol == model.TCP && s.canTakeRetry(backends)
	sparesNewcomers := port.Protocol == model.UDP && s.sparesNewcomers
	leavesOutNewcomers := sparesNewcomers && s.hasOlderPod(backends, rotation)
	var picked []weighted
	for _, b := range backends {
		e := b.Endpoint
		if e.Node == s.node {
			frontend.OnHost = append(frontend.OnHost, b.target)
		}
		// Even a pod that has just left the rotation may yet refuse a SYN that was on its way.
		if hidesRefusals {
			frontend.Retryable = append(frontend.Retryable, b.target)
		}
		if b.isPicked(rotation) {
			frontend.Welcome = s.welcome(b.verdict)
			inRotation[b.index] = inRotation[b.index] || frontend.Welcome == datapath.Eager
			// A newcomer is reported in rotation all the same, so that the wait changes nothing for other agents.
			if !leavesOutNewcomers || !s.newcomers[e.UID] {
				mayBeLocal := e.Node == s.node || e.Node == ""
				share := cmp.Or(s.warming[e.UID], v1alpha1.FullShare)
				picked = append(picked, weighted{datapath.Backend{AddrPort: b.target, Local: mayBeLocal}, float64(share)})
			}
		} else if !b.verdict.KeepsFlows() {
			frontend.Resting = append(frontend.Resting, b.target)
			continue
		}
		frontend.Serving = append(frontend.Serving, b.target)
		if s.expiresIdleUDP && e.Terminating {
			frontend.Terminating = append(frontend.Terminating, b.target)
		}
		if s.movesFlows(b, port, rotation) {
			frontend.Moving = append(frontend.Moving, b.target)
		}
	}
	pool.Backends = repeat(picked, entriesPerPort(s.service))
	if sparesNewcomers && !leavesOutNewcomers && s.hasOlderPodElsewhere() {
		// All this node's pods are newcomers, so the relay asks the other nodes first.
		frontend.Welcome = min(frontend.Welcome, datapath.Willing)
	}
	frontend.Serving = append(frontend.Serving, s.proxysTargets(port)...)
	slices.SortFunc(frontend.Serving, netip.AddrPort.Compare)
	return frontend
}

// backends judges each endpoint by this port alone. Under the policy Local, only this node's count.
func (s *serviceOnAddress) backends(found Checks, port model.Port) ([]backend, lifecycle.Rotation) {
	backends := make([]backend, 0, len(s.endpoints))
	var rotation lifecycle.Rotation
	for i, e := range s.endpoints {
		target, hasPort := e.Target(port)
		if !hasPort || s.service.ExternalLocal && e.Node != s.node {
			continue
		}
		verdict := s.judge(s.asSeenBy(port, e), s.portStatus(found, e, port).Health)
		isKept := e.Node == s.node || s.leavesTo == nil || !s.leavesTo(e.Node)
		backends = append(backends, backend{e, i, target, verdict, isKept})
		if isKept {
			rotation = rotation.With(verdict)
		}
	}
	return append(backends, s.uncheckedBackends(port)...), rotation
}

// uncheckedBackends are the pods on other nodes of a Cluster Service, if this node checks only its own.
// It may have flows to them from when it announced, and so may its proxy.
func (s *serviceOnAddress) uncheckedBackends(port model.Port) (backends []backend) {
	if s.service.ExternalLocal || s.checksEveryMember {
		return nil
	}
	for _, e := range s.usable {
		if target, hasPort := e.Target(port); hasPort && e.Node != s.node {
			seen := s.asSeenBy(port, e)
			backends = append(backends, backend{Endpoint: e, target: target, verdict: lifecycle.JudgeUnchecked(seen.Ready, seen.Serving, seen.Terminating)})
		}
	}
	return backends
}

// proxysTargets are the pods on other nodes of a Local Service. The node's proxy
// takes its own clients to those too, and their flows are not ours to clear.
func (s *serviceOnAddress) proxysTargets(port model.Port) []netip.AddrPort {
	if !s.service.ExternalLocal {
		return nil
	}
	var targets []netip.AddrPort
	for _, e := range s.usable {
		if target, hasPort := e.Target(port); hasPort && e.Node != s.node {
			targets = append(targets, target)
		}
	}
	return targets
}

// yields reports whether another node has a better pod for new connections.
func (s *serviceOnAddress) yields(verdict lifecycle.Verdict) bool {
	return verdict.State.Yields(s.bestElsewhere) || verdict.LeavesTo(s.rotationElsewhere)
}

func (s *serviceOnAddress) welcome(best lifecycle.Verdict) datapath.Welcome {
	switch {
	case s.invites && !s.yields(best):
		return datapath.Eager
	case s.carrying && best.KeepsFlows():
		return datapath.Willing
	}
	return datapath.Unwilling
}

// canTakeRetry reports whether a retransmitted SYN has a sound pod to go to, here or by the relay.
func (s *serviceOnAddress) canTakeRetry(backends []backend) bool {
	isSoundHere := slices.ContainsFunc(backends, func(b backend) bool { return b.verdict.KeepsFlows() })
	isSoundElsewhere := lifecycle.Failed.Yields(s.bestElsewhere)
	return isSoundHere || isSoundElsewhere
}

// movesFlows reports whether a pod's UDP flows should leave it now. They stay
// unless a better pod is here, or on a node that the relay would take them to.
func (s *serviceOnAddress) movesFlows(b backend, port model.Port, rotation lifecycle.Rotation) bool {
	isDue := s.movesUDP && b.Terminating && port.Protocol == model.UDP && (port.IsDNS || s.moving[b.UID])
	hasBetterHere := b.isKept && !rotation.Includes(b.verdict) || b.verdict.LeavesTo(rotation)
	return isDue && (hasBetterHere || s.yields(b.verdict))
}
