package fake

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/evenkeel-lb/evenkeel/internal/core/relay"
	"github.com/evenkeel-lb/evenkeel/internal/datapath"
)

// Rules describes what the kernel does with connections, in sorted lines. It is empty if that is nothing.
// Uplinks, peers and the tunnel are left out, as they would say the same in every story.
//
//	evenkeel-agent 192.0.2.1 exclusive, first 10.0.0.2
//	evenkeel-agent 192.0.2.1:80/TCP -> 10.1.0.5:8080 10.1.0.6:8080, masquerade, leaves alone 10.1.0.4:8080
//	evenkeel-hold redirect 10.1.0.4:19737
//	evenkeel-shield 10.1.0.4 from port 30080
func (k *Kernel) Rules() string {
	defer k.lock()()
	var lines []string
	add := func(format string, args ...any) { lines = append(lines, fmt.Sprintf(format+"\n", args...)) }
	for name, t := range k.node.tables {
		for _, ip := range t.exclusives() {
			add("%s %v exclusive%s", name, ip, describeRoutes(t.Exclusives[ip]))
		}
		for address, c := range t.frontends {
			add("%s %v -> %s", name, address, describeFrontend(c.Frontend))
		}
	}
	for port, addresses := range k.node.redirects {
		for _, ip := range addresses {
			add("%s redirect %v", datapath.HoldTable, netip.AddrPortFrom(ip, port))
		}
	}
	for shielded, until := range k.node.shields {
		if time.Now().Before(until) {
			add("%s %v from port %d", datapath.ShieldTable, shielded.Addr(), shielded.Port())
		}
	}
	slices.Sort(lines)
	return strings.Join(slices.Compact(lines), "")
}

// describeRoutes names the nodes that new connections are offered to first.
func describeRoutes(routes *relay.Routes) string {
	if routes == nil || routes.First == nil {
		return ""
	}
	return ", first " + strings.ReplaceAll(join(routes.First), netip.Addr{}.String(), "here")
}

func describeFrontend(f datapath.Frontend) string {
	parts := []string{describeRoute(f.Route)}
	if f.Inside.Pool != nil {
		parts = append(parts, "inside "+describeRoute(f.Inside))
	}
	if f.Sources != nil {
		parts = append(parts, "only from "+cmp.Or(join(f.Sources.Prefixes), "nobody"))
	}
	picked := slices.Concat(backendsOf(f.Route), backendsOf(f.Inside))
	isPicked := func(b netip.AddrPort) bool { return slices.Contains(picked, b) }
	if others := slices.DeleteFunc(slices.Clone(f.Serving), isPicked); len(others) > 0 {
		parts = append(parts, "leaves alone "+join(others))
	}
	if len(f.Moving) > 0 {
		parts = append(parts, "moving "+join(f.Moving))
	}
	return strings.Join(parts, ", ")
}

func describeRoute(r datapath.Route) string {
	backends := backendsOf(r)
	switch {
	case len(backends) == 0 && r.DropIfEmpty:
		return "drop"
	case len(backends) == 0:
		return "refuse"
	}
	text := join(backends)
	if r.Masquerade != 0 {
		text += ", masquerade"
	}
	if r.Pool.Affinity != 0 {
		text += ", affinity " + r.Pool.Affinity.String()
	}
	return text
}

func backendsOf(r datapath.Route) []netip.AddrPort {
	if r.Pool == nil {
		return nil
	}
	backends := make([]netip.AddrPort, len(r.Pool.Backends))
	for i, b := range r.Pool.Backends {
		backends[i] = b.AddrPort
	}
	return backends
}

// join names each value once, in order.
func join[T fmt.Stringer](values []T) string {
	texts := make([]string, len(values))
	for i, v := range values {
		texts[i] = v.String()
	}
	slices.Sort(texts)
	return strings.Join(slices.Compact(texts), " ")
}
