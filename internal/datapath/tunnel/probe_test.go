//go:build privileged

package tunnel

import (
	"fmt"
	"strings"
	"testing"

	"github.com/evenkeel-lb/evenkeel/internal/datapath"
)

// probe goes from the first node to the second's pod.
func (n *network) probe(protocol datapath.Protocol) (depth datapath.Depth) {
	from, to := n.nodes[0], n.nodes[1]
	must(n.t, from.host.Do(func() error {
		depth = from.tunnel.Probe(n.t.Context(), datapath.Probe{
			Node: to.tunnel.Node, Address: n.address().Addr(), Masquerade: true,
			Pod: datapath.Address{IP: to.backend.Addr(), Port: to.backend.Port(), Protocol: protocol},
		})
		return nil
	}))
	return depth
}

func TestAProbeTellsWhereAPathBreaks(t *testing.T) {
	eachFamily(t, func(t *testing.T, n *network) {
		n.apply(-1, 1, -1, -1)
		const count = "counter comment \"arrived\""
		run(t, n.nodes[1].pod, "nft", "add table inet t; add chain inet t c { type filter hook input priority 0; }; add rule inet t c th dport 8080 "+count)
		for _, wall := range []struct {
			on         int
			hook, rule string
			want       datapath.Depth
		}{
			{1, "forward", "accept", datapath.AtPod},
			// As firewalld does.
			{1, "forward", "ct status & dnat == 0 drop", datapath.AtPod},
			{1, "forward", "iifname evenkeel0 drop", datapath.PastFilters},
			{1, "prerouting", "fib saddr . iif oif missing drop", datapath.OutOfTunnel},
			{1, "input", "udp dport 19733 drop", datapath.Nowhere},
			{0, "input", "udp dport 19733 drop", datapath.Nowhere},
		} {
			host := n.nodes[wall.on].host
			run(t, host, "nft", fmt.Sprintf("add table inet wall; add chain inet wall c { type filter hook %s priority 10; }; add rule inet wall c %s", wall.hook, wall.rule))
			for _, protocol := range []datapath.Protocol{datapath.TCP, datapath.UDP} {
				if got := n.probe(protocol); got != wall.want {
					t.Errorf("%v, with %q in %s on node %d: the depth is %d, want %d", protocol, wall.rule, wall.hook, wall.on, got, wall.want)
				}
			}
			run(t, host, "nft", "delete table inet wall")
		}

		if rules := run(t, n.nodes[1].pod, "nft", "list", "ruleset"); !strings.Contains(rules, "packets 0 ") {
			t.Errorf("the pod has seen a probe:\n%s", rules)
		}
		family := map[bool]string{false: "ipv4", true: "ipv6"}[n.ipv6]
		if flows := run(t, n.nodes[1].host, "conntrack", "-L", "-f", family, "-d", n.address().Addr().String()); !strings.Contains(flows, " 0 flow entries") {
			t.Errorf("probes have left entries:\n%s", flows)
		}
	})
}

func TestAProbeFailsOnANodeThatHasNoRouteToTheClients(t *testing.T) {
	eachFamily(t, func(t *testing.T, n *network) {
		n.apply(-1, 1, -1, -1)
		host, family := n.nodes[1].host, map[bool]string{false: "-4", true: "-6"}[n.ipv6]
		run(t, host, "ip", family, "route", "add", ip(n.ipv6, 10, 2).String(), "via", ip(n.ipv6, 11, 1).String())
		run(t, host, "ip", family, "route", "delete", "default")
		if got := n.probe(datapath.TCP); got != datapath.OutOfTunnel {
			t.Errorf("the depth is %d", got)
		}
	})
}
