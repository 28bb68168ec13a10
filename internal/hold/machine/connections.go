package machine

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/evenkeel-lb/evenkeel/internal/core/lifecycle"
	"github.com/evenkeel-lb/evenkeel/internal/datapath"
)

const (
	// pooledAfter is when an HTTP connection that was used during the hold is taken to be back in its pool.
	// Its next response would tell the client to leave, which is safer than any close.
	pooledAfter = 3 * time.Second
	// movedAfter is when a UDP flow that the balancers move is taken to have gone. Conntrack counts in whole seconds.
	movedAfter = 2 * time.Second
	// moveLead is how long before the timeout UDP flows are moved, so that they are seen to have gone by then.
	moveLead = 2 * movedAfter
	// lastMove is when the hold moves those that are left. A running agent has had a second by then.
	lastMove = moveLead - time.Second
	// lastGoodbye is how long before the timeout clients are told to leave, even if the pod is a last resort.
	lastGoodbye = 5 * time.Second
	// overdue is when they are told even if a balancer has not confirmed. It may be down, or the API may be,
	// and most new connections go elsewhere all the same.
	overdue = 5 * time.Second

	// maxPeers is how many a message names.
	maxPeers = 3
)

// Connection is one to a port that is served.
type Connection struct {
	datapath.Connection
	// MayBeProbe is true if it may be kubelet's or a balancer's. Those never stop, so it is no sign of new traffic.
	MayBeProbe bool
	// MovesAtOnce is true for a UDP flow that the balancers move without being asked.
	MovesAtOnce bool
}

// Matters reports whether the connection alone is reason enough to wait, so that others need not be looked for.
func (m *Machine) Matters(now time.Time, c Connection) bool {
	return m.arrivalsOver(now) && m.holds(now, c)
}

func (m *Machine) holding(now time.Time) []Connection {
	return slices.DeleteFunc(slices.Clone(m.last.Connections), func(c Connection) bool { return !m.holds(now, c) })
}

func (m *Machine) holds(now time.Time, c Connection) bool {
	switch {
	case !c.Open || m.last.Graceful || m.snapshot != nil && !m.snapshot[c.ConnectionKey]:
		return false
	case c.IsUDP() && (c.MovesAtOnce || m.phase == MovingFlows):
		return c.InUse(movedAfter)
	case c.IsHTTP() && !c.Watched.Busy:
		// However short the hold has been, a client in full flow is no idle one.
		usedDuringHold := c.Quiet < max(now.Sub(m.start), lifecycle.Quiet)
		return usedDuringHold && c.Quiet < pooledAfter
	}
	return c.InUse(lifecycle.UDPIdle)
}

// Describe counts connections, and names the peers that have the most.
func Describe(connections []Connection) string {
	counts := map[netip.Addr]int{}
	for _, c := range connections {
		counts[c.Client.Addr()]++
	}
	peers := slices.SortedFunc(maps.Keys(counts), func(a, b netip.Addr) int { return cmp.Or(counts[b]-counts[a], a.Compare(b)) })
	var names []string
	for _, peer := range peers[:min(len(peers), maxPeers)] {
		if len(peers) == 1 {
			names = append(names, peer.String())
		} else {
			names = append(names, fmt.Sprintf("%v (%d)", peer, counts[peer]))
		}
	}
	text := fmt.Sprintf("%d open connections from %s", len(connections), strings.Join(names, ", "))
	if len(peers) > maxPeers {
		text += fmt.Sprintf(" and %d more peers", len(peers)-maxPeers)
	}
	return text
}
