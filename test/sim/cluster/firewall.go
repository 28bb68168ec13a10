package cluster

import (
	"net/netip"
	"slices"

	"github.com/evenkeel-lb/evenkeel/internal/datapath/fake"
)

// Firewall is what a node drops of the traffic between agents. It outlasts a reboot.
type Firewall struct {
	Tunnel     fake.Firewall
	Heartbeats bool
}

// Firewalls names those that occur.
var Firewalls = map[string]Firewall{
	"none":         {},
	"default-deny": {Tunnel: fake.DropsTunnel, Heartbeats: true},
	"tunnel":       {Tunnel: fake.DropsTunnel},
	"heartbeats":   {Heartbeats: true},
	"reverse-path": {Tunnel: fake.DropsRelayed},
	"forwarding":   {Tunnel: fake.DropsForwarded},
}

// SetFirewall replaces the node's with one of Firewalls.
func (n *Node) SetFirewall(name string) {
	n.act("its firewall is "+name, func() {
		n.firewall, n.cluster.hasHadFirewall = Firewalls[name], true
		n.Kernel.SetFirewall(n.firewall.Tunnel)
		n.Host.SetPortBlocked(n.cluster.values.Agent.HeartbeatPort, n.firewall.Heartbeats)
	})
}

// hasBrokenTunnel reports whether some pods may be out of the relay's reach.
func (c *Cluster) hasBrokenTunnel() bool {
	return c.hasHadFirewall && slices.ContainsFunc(c.nodes, func(n *Node) bool { return n.firewall.Tunnel != fake.NoFirewall })
}

// FilterSources has the switch let only the node that it last heard announce an address send from it.
func (c *Cluster) FilterSources() {
	c.Logf("the switch filters sources")
	c.kernels.SetSourceFilter(func(node, address netip.Addr) bool {
		return c.Network.HostAt(node).Name == c.Network.LastAnnouncer(address)
	})
}
