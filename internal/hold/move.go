package hold

import (
	"net/netip"

	"github.com/evenkeel-lb/evenkeel/internal/core/model"
	"github.com/evenkeel-lb/evenkeel/internal/datapath"
)

// A node's agent moves the UDP flows that the node keeps. But it may be
// down just then, as in an upgrade, and the flows would end with the pod.

// udpBackends lists the pod as the backend of each UDP port of these Services' balancers.
func udpBackends(pod *localPod, services []*model.Service) map[datapath.Address][]netip.AddrPort {
	backends := map[datapath.Address][]netip.AddrPort{}
	for _, svc := range services {
		for _, port := range svc.Ports {
			target, found := pod.Target(port)
			if !found || port.Protocol != model.UDP {
				continue
			}
			var ends []netip.AddrPort
			for _, ip := range pod.Addresses {
				ends = append(ends, netip.AddrPortFrom(ip, target))
			}
			for _, ingress := range svc.Ingress {
				backends[datapath.Address{IP: ingress.IP, Port: port.Number, Protocol: datapath.UDP}] = ends
			}
		}
	}
	return backends
}

// moveOwnFlows tries only once, as a flow that comes back to the pod has nowhere else to go.
func (d *podDrain) moveOwnFlows() {
	if d.movedOwn {
		return
	}
	err := d.mover.Move(udpBackends(d.state.pod, d.state.succeeded))
	d.movedOwn = err == nil
	if err != nil {
		d.log.Warn("cannot move the pod's UDP flows; trying again", "error", err)
	}
}
