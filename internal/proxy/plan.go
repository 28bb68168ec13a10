package proxy

import (
	"errors"
	"net/netip"
	"slices"

	"github.com/evenkeel-lb/evenkeel/internal/core/model"
	"github.com/evenkeel-lb/evenkeel/internal/datapath"
	"github.com/evenkeel-lb/evenkeel/internal/proxy/config"
)

// Anyone who may write a Service can claim any external IP, so those lose every clash.
const (
	rankAllocated = iota
	rankBalancer
	rankExternal
)

// planner turns Services into forwarding, given what they all have in common.
type planner struct {
	gates         config.Gates
	masqueradeAll bool
	zone          string
	nodeIPs       []netip.Addr
	pods          datapath.PodMatch
	// nodePortRanges is nil for all addresses.
	nodePortRanges []netip.Prefix
}

func newPlanner(settings *config.Settings, node nodeFacts) *planner {
	p := &planner{
		gates: settings.Gates, masqueradeAll: settings.MasqueradeAll, zone: node.zone, nodeIPs: node.addresses,
		pods: settings.Pods, nodePortRanges: settings.NodePortRanges,
	}
	if own := settings.NodeIP; own.IsValid() {
		sameFamily := func(ip netip.Addr) bool { return ip.Is4() == own.Is4() }
		p.nodeIPs = append(slices.DeleteFunc(slices.Clone(p.nodeIPs), sameFamily), own)
	}
	if settings.PodsFromNode {
		p.pods.Ranges = node.podRanges
	}
	// While the node's addresses are unknown, too many node ports are better than none.
	if settings.PrimaryNodePorts {
		for _, ip := range p.nodeIPs {
			p.nodePortRanges = append(p.nodePortRanges, netip.PrefixFrom(ip, ip.BitLen()))
		}
	}
	return p
}

// familyIndex is 0 for IPv4 and 1 for IPv6.
func familyIndex(ip netip.Addr) int {
	if ip.Is4() {
		return 0
	}
	return 1
}

// plan is all that follows from one Service.
type plan struct {
	forwarding datapath.Service
	counts     gaugeCounts
	// health has the count of ready local endpoints, by family.
	health healthAnswers
	// excess says which limits the Service is past.
	excess error
}

func (p *planner) plan(spec *serviceSpec, all []*slice, leaving departures) plan {
	var result plan
	if spec == nil {
		return result
	}
	// Other ports of a cluster IP would otherwise follow the default route.
	result.forwarding.Exclusive = spec.ClusterIPs
	thinned, excess := p.thin(spec, all)
	result.excess = errors.Join(spec.excess, excess)
	listed := listingsOf(thinned)
	sources := p.sources(spec)
	for _, clusterIP := range spec.ClusterIPs {
		ready := map[netip.Addr]bool{}
		for _, port := range spec.Ports {
			targets := listed.targets(port, clusterIP)
			flows := leaving.flowRules(spec, port, clusterIP, targets)
			p.addPort(&result, spec, sources, familyPort{port, clusterIP, targets, flows})
			for _, t := range targets {
				if spec.HealthCheckNodePort != 0 && t.local && t.ready {
					ready[t.ip] = true
				}
			}
		}
		if spec.HealthCheckNodePort != 0 {
			result.health[familyIndex(clusterIP)] = healthAnswer{port: spec.HealthCheckNodePort, endpoints: len(ready)}
		}
	}
	if len(spec.ClusterIPs) > 0 {
		result.counts.countEndpoints(all)
	}
	return result
}

// familyPort is one of a Service's ports, in the family of one of its cluster IPs.
type familyPort struct {
	model.Port
	clusterIP netip.Addr
	targets   []target
	flows     flowRules
}

// addPort adds the port's frontends: on the cluster IP, the node port, external IPs and the balancer's addresses.
func (p *planner) addPort(result *plan, spec *serviceSpec, sources sourcesByAddress, port familyPort) {
	clusterIP, targets := port.clusterIP, port.targets
	protocol := datapath.Protocol(port.Protocol)
	for _, t := range targets {
		// Each node guards its own pods, which keeps the set small.
		if t.local && protocol == datapath.TCP {
			result.forwarding.Senders = append(result.forwarding.Senders, t.address())
		}
	}
	add := func(f datapath.Frontend, ip netip.Addr, number uint16, rank uint8) {
		f.Address = datapath.Address{IP: ip, Port: number, Protocol: protocol}
		f.Rank = rank
		f.Serving = port.flows.serving
		f.Terminating = port.flows.terminating
		f.Moving = port.flows.moving(f)
		f.MovesInherited = spec.moveUDP
		result.forwarding.Frontends = append(result.forwarding.Frontends, f)
	}

	cluster := p.choose(targets, p.hinted(targets))
	var local choice
	if spec.InternalLocal || spec.ExternalLocal {
		local = p.choose(targets, isLocal)
	}
	everywhere := datapath.Route{Pool: &datapath.Pool{Name: port.Name, Backends: cluster.backends, Affinity: spec.Affinity}}
	// With no local endpoint, drop and do not reject: the retransmission may find a node that has one.
	here := datapath.Route{
		Pool:        &datapath.Pool{Name: port.Name + "/local", Backends: local.backends, Affinity: spec.Affinity},
		DropIfEmpty: len(cluster.backends) > 0,
	}

	internal, chosen := everywhere, cluster
	if spec.InternalLocal {
		internal, chosen = here, local
	}
	internal.Masquerade = p.clusterIPMasquerade(clusterIP)
	add(datapath.Frontend{Route: internal}, clusterIP, port.Number, rankAllocated)
	result.counts.countRoute(policyInternal, clusterIP, chosen, spec.InternalLocal && here.DropIfEmpty)

	external, chosen := datapath.Frontend{Route: everywhere}, cluster
	external.Route.Masquerade = datapath.FromAnywhere
	if spec.ExternalLocal {
		external, chosen = datapath.Frontend{Route: here, Inside: everywhere}, local
		external.Inside.Masquerade = datapath.FromHost
	}
	before := len(result.forwarding.Frontends)
	if port.NodePort != 0 {
		add(external, unspecified(clusterIP), port.NodePort, rankAllocated)
	}
	for _, ip := range spec.ExternalIPs {
		if ip.Is4() == clusterIP.Is4() {
			add(external, ip, port.Number, rankExternal)
		}
	}
	for _, in := range spec.Ingress {
		if in.IP.Is4() == clusterIP.Is4() && (!in.Proxied || !p.gates.IPMode) {
			external.Sources = sources[in.IP]
			add(external, in.IP, port.Number, rankBalancer)
		}
	}
	if len(result.forwarding.Frontends) > before {
		result.counts.countRoute(policyExternal, clusterIP, chosen, spec.ExternalLocal && here.DropIfEmpty)
	}
}

func unspecified(like netip.Addr) netip.Addr {
	if like.Is4() {
		return netip.IPv4Unspecified()
	}
	return netip.IPv6Unspecified()
}

// clusterIPMasquerade says whose connections to a cluster IP are masqueraded. A pod
// may have another route to a client that is not a pod, and its replies must pass this node.
func (p *planner) clusterIPMasquerade(clusterIP netip.Addr) datapath.Origins {
	sameFamily := func(prefix netip.Prefix) bool { return prefix.Addr().Is4() == clusterIP.Is4() }
	switch {
	case p.masqueradeAll:
		return datapath.FromAnywhere
	case p.pods.Interface != "" || p.pods.InterfacePrefix != "" || slices.ContainsFunc(p.pods.Ranges, sameFamily):
		return datapath.FromHost | datapath.FromOutside
	}
	return 0
}

// sourcesByAddress has no entry for an address that is open to everyone.
type sourcesByAddress map[netip.Addr]*datapath.Sources

// sources has one list for each of the balancer's addresses, which all its ports share.
func (p *planner) sources(spec *serviceSpec) sourcesByAddress {
	if len(spec.SourceRanges) == 0 {
		return nil
	}
	lists := sourcesByAddress{}
	for _, in := range spec.Ingress {
		if admitted := p.admitted(spec.SourceRanges, in.IP); admitted != nil {
			lists[in.IP] = &datapath.Sources{Name: in.IP.String(), Prefixes: admitted}
		}
	}
	return lists
}

// admitted is nil, for everyone, if no range is of the address's family.
func (p *planner) admitted(ranges []netip.Prefix, address netip.Addr) []netip.Prefix {
	var admitted []netip.Prefix
	for _, prefix := range ranges {
		if prefix.Addr().Is4() != address.Is4() {
			continue
		}
		admitted = append(admitted, prefix)
		// A node that has the balancer's address also sends from it.
		if slices.ContainsFunc(p.nodeIPs, prefix.Contains) {
			admitted = append(admitted, netip.PrefixFrom(address, address.BitLen()))
		}
	}
	return admitted
}
