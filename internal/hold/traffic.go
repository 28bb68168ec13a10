package hold

import (
	"net/netip"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/evenkeel-lb/evenkeel/internal/conntrack"
	"github.com/evenkeel-lb/evenkeel/internal/dataplane"
	"github.com/evenkeel-lb/evenkeel/internal/healthcheck"
	"github.com/evenkeel-lb/evenkeel/internal/lifecycle"
	"github.com/evenkeel-lb/evenkeel/internal/service"
)

type port struct {
	protocol dataplane.Protocol
	number   uint16
}

// traffic reads successive listings of one pod's flows.
type traffic struct {
	// served are the ports that balancers send to. Others, such as one that
	// Prometheus keeps a connection to, do not hold the pod.
	served map[port]bool
	probed map[uint16]bool
	host   map[netip.Addr]bool
	udp    conntrack.UDPTimeouts

	// seen has the flows of the last listing. It is nil before the first.
	seen map[flowKey]bool
	// open has those of them that were open, and have not been found closed since.
	open []conntrack.Flow
	// counted, unless it is nil, has the only flows that can be open.
	counted map[flowKey]bool
	// lastUDP is when open was last known to have a UDP flow.
	lastUDP time.Time
	// sighted is true once a flow from another host has shown up. One that this
	// node has translated proves nothing: it is tracked whatever the CNI does.
	sighted bool
}

type flowKey struct {
	id     uint32
	client netip.AddrPort
}

func servedPorts(pod *corev1.Pod, services []*corev1.Service) map[port]bool {
	ports := map[port]bool{}
	for _, svc := range services {
		for _, p := range svc.Spec.Ports {
			if number, ok := service.ResolvePort(pod, p.TargetPort, p.Protocol); ok {
				ports[port{dataplane.ProtocolNamed(string(p.Protocol)), number}] = true
			}
		}
	}
	return ports
}

func probedPorts(pod *corev1.Pod) map[uint16]bool {
	ports := map[uint16]bool{}
	for _, c := range slices.Concat(pod.Spec.Containers, pod.Spec.InitContainers) {
		for _, probe := range []*corev1.Probe{c.StartupProbe, c.ReadinessProbe, c.LivenessProbe} {
			var target intstr.IntOrString
			switch {
			case probe == nil:
				continue
			case probe.HTTPGet != nil:
				target = probe.HTTPGet.Port
			case probe.TCPSocket != nil:
				target = probe.TCPSocket.Port
			case probe.GRPC != nil:
				target = intstr.FromInt32(probe.GRPC.Port)
			}
			if number, ok := service.ResolvePort(pod, target, corev1.ProtocolTCP); ok {
				ports[number] = true
			}
		}
	}
	return ports
}

// observe counts the open connections, and reports whether any has arrived
// since the last listing. One that has come and gone in between still has its entry.
func (t *traffic) observe(flows []conntrack.Flow) (open int, arrived bool) {
	seen := make(map[flowKey]bool, len(flows))
	t.open = nil
	for _, f := range flows {
		fromHost := t.host[f.Client.Addr()]
		t.sighted = t.sighted || !fromHost && !f.Translated()
		if !t.served[port{dataplane.Protocol(f.Protocol), f.Server.Port()}] || healthcheck.IsSourcePort(f.Client.Port()) {
			continue
		}
		key := flowKey{f.ID, f.Client}
		mayBeCheck := healthcheck.MayBeSourcePort(f.Client.Port())
		if checkDatagram := mayBeCheck && dataplane.Protocol(f.Protocol) == dataplane.UDP && !f.Assured; t.isOpen(f) && !checkDatagram && (t.counted == nil || t.counted[key]) {
			t.open = append(t.open, f)
		}
		// Kubelet keeps probing a terminating pod. Its probes look just like a
		// client on the host's network, so they do count while they are open.
		mayBeProbe := fromHost && !f.Translated() && t.probed[f.Server.Port()]
		seen[key] = true
		arrived = arrived || t.seen != nil && !t.seen[key] && !mayBeProbe && !mayBeCheck
	}
	t.seen = seen
	return len(t.open), arrived
}

// rereadLimit is where a listing becomes the cheaper way to find an open flow.
const rereadLimit = 100

// stillOpen is true only if it finds one of the open flows to be so yet.
func (t *traffic) stillOpen(reread func(conntrack.Flow) (conntrack.Flow, bool, error)) bool {
	for range min(len(t.open), rereadLimit) {
		f, exists, err := reread(t.open[0])
		if err != nil || exists && t.isOpen(f) {
			return err == nil
		}
		t.open = t.open[1:]
	}
	return false
}

// recentUDP must be asked after each poll.
func (t *traffic) recentUDP(now time.Time) bool {
	if slices.ContainsFunc(t.open, func(f conntrack.Flow) bool { return dataplane.Protocol(f.Protocol) == dataplane.UDP }) {
		t.lastUDP = now
	}
	return now.Sub(t.lastUDP) < lifecycle.UDPExpiry
}

func (t *traffic) isOpen(f conntrack.Flow) bool {
	switch dataplane.Protocol(f.Protocol) {
	case dataplane.TCP:
		return f.Open()
	case dataplane.UDP:
		return t.udp.Idle(f) <= lifecycle.UDPIdle
	}
	// SCTP: only an association that is shutting down has so little time left.
	return f.Answered && f.Expires > 10*time.Second
}

// blind reports whether conntrack has missed checks that are known to have
// reached the pod from another node, as happens under CNIs that bypass netfilter.
func (t *traffic) blind(uid, node string, views []lifecycle.View) bool {
	return !t.sighted && len(t.served) > 0 && slices.ContainsFunc(views, func(v lifecycle.View) bool {
		return v.Node != node && v.Probes && v.Members[uid].Health == lifecycle.HealthPassing
	})
}
