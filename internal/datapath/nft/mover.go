package nft

import (
	"errors"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/google/nftables"

	"github.com/evenkeel-lb/evenkeel/internal/datapath"
	"github.com/evenkeel-lb/evenkeel/internal/datapath/conntrack"
)

// Deleting a UDP flow's entry has its next datagram balanced afresh. But a reply
// that is still to come would leave with the backend's own address, and be lost.
// So the entry is retired: replaced with one that only replies can find.
//
// The kernel cannot do that in one step, and a busy flow would hit the gap.
// A detour covers it: a copy of the entry in another conntrack zone, and a
// table of its own that sends the flow's replies there meanwhile.

const (
	// detourLasts matters if the process stops halfway. The rule must end before the copy does.
	detourLasts = datapath.LateReplies - time.Second

	detourSuffix = "-detour"
	setDetoured  = "detoured" // backend address . port . the client as it sees it . port

	// flowsPerDetour keeps one far shorter than detourLasts.
	flowsPerDetour = 1024

	// Each detour takes the next pair of zones, as a flow may move again while
	// its last copies are there.
	zonePairs = 512
)

// Each process that moves flows has its own zones. These are the first.
const (
	primaryZones = 0xe000 + 2*zonePairs*iota
	secondaryZones
	holdZones
)

// mover sends UDP flows to other backends without losing a datagram.
type mover struct {
	table     string
	netNS     int
	firstZone uint16

	mu   sync.Mutex // guards turn, and the detour's table
	turn uint16
}

func newMover(table string, firstZone uint16, netNS int) *mover {
	return &mover{table: table + detourSuffix, netNS: netNS, firstZone: firstZone, turn: rand.N[uint16](zonePairs)}
}

func zonesOf(config datapath.Config) uint16 {
	if config.Secondary {
		return secondaryZones
	}
	return primaryZones
}

// move moves flows of one family. It does so even if their replies cannot be
// saved, as on a kernel without zones: staying would cost them more.
func (m *mover) move(f family, flows []conntrack.Flow) error {
	if len(flows) == 0 {
		return nil
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	k, err := dialKernel(m.table, m.netNS)
	if err != nil {
		return err
	}
	defer k.close()
	table := conntrack.Open(m.netNS)
	var detourErr, retireErr error
	for some := range slices.Chunk(flows, flowsPerDetour) {
		m.turn = (m.turn + 1) % zonePairs
		zone := m.firstZone + 2*m.turn
		if detourErr == nil {
			detourErr = table.Copy(some, zone, datapath.LateReplies)
		}
		if detourErr == nil {
			detourErr = k.detour(f, some, zone)
		}
		if err := table.Retire(some, zone+1, datapath.LateReplies); err != nil {
			retireErr = err
		}
	}
	k.deleteTable(f)
	return errors.Join(detourErr, retireErr, k.commit())
}

// detour sends the replies of these flows, and of no others, to a zone.
func (k *kernel) detour(f family, flows []conntrack.Flow, zone uint16) error {
	// The first zone that is chosen stands.
	const beforeConntrack = beforeExemptions - 10
	ip, port := f.addressType(), nftables.TypeInetService
	set := &nftables.Set{Name: setDetoured, KeyType: concat(ip, port, ip, port), HasTimeout: true, Timeout: detourLasts}
	rules := []clause{rule(
		isProtocol(datapath.UDP), load(f.source(), sourcePort, f.destination(), destinationPort).in(setDetoured), inZone(zone),
	)}
	k.deleteTable(f)
	err := k.create(f, []chain{
		{"prerouting", nftables.ChainTypeFilter, nftables.ChainHookPrerouting, beforeConntrack, rules},
		// A backend on the host's network replies from here.
		{"output", nftables.ChainTypeFilter, nftables.ChainHookOutput, beforeConntrack, rules},
	}, []*nftables.Set{set})
	elements := make([]element, len(flows))
	for i, flow := range flows {
		elements[i] = element{family: f, set: setDetoured, key: encodeBackend(flow.Server) + encodeBackend(flow.Seen)}
	}
	if err := errors.Join(err, k.addElements(slices.Values(elements))); err != nil {
		return err
	}
	return k.commit()
}
