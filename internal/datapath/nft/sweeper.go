package nft

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/evenkeel-lb/evenkeel/internal/core/wake"
	"github.com/evenkeel-lb/evenkeel/internal/datapath"
	"github.com/evenkeel-lb/evenkeel/internal/datapath/conntrack"
)

const (
	// A pass walks the kernel's whole table, so passes are spaced: by at least
	// sweepGap, and so that they take a tenth of the time at most.
	sweepGap       = 250 * time.Millisecond
	sweepRestRatio = 9
	// handshakeTakes is ample for a backend's answer, and well short of the second that a client waits for it.
	handshakeTakes = 250 * time.Millisecond
)

type passKind int

const (
	// firstPass judges the flows that an earlier process left.
	firstPass passKind = iota
	laterPass
)

// sweeper deletes the conntrack entries that would keep sending packets past a
// frontend, or to a backend that has gone. Established connections are never
// among them.
type sweeper struct {
	netNS   int
	log     *slog.Logger
	observe func(datapath.Sweep)
	due     wake.Signal
	mover   *mover

	mu      sync.Mutex // guards the fields below
	kept    map[datapath.Address]keptFlows
	pending map[datapath.Address]struct{}
}

// keptFlows mirrors the fields of a Frontend, as committed.
type keptFlows struct {
	serving        []netip.AddrPort
	movesInherited bool
}

func newSweeper(mover *mover, log *slog.Logger) *sweeper {
	return &sweeper{
		netNS: mover.netNS, mover: mover, log: log, observe: func(datapath.Sweep) {}, due: wake.New(),
		kept: map[datapath.Address]keptFlows{}, pending: map[datapath.Address]struct{}{},
	}
}

// follow writes to the kernel and takes over the state's changes as one step,
// so that a pass never judges a new backend's flows by the old list.
func (s *sweeper) follow(st *state, write func() error) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := write(); err != nil {
		return err
	}
	for address := range st.changes.touched {
		if frontend := st.winner(address).frontend; frontend != nil {
			s.kept[address] = keptFlows{frontend.Serving, frontend.MovesInherited}
		} else {
			delete(s.kept, address)
		}
	}
	s.scheduleLocked(st.changes.sweep)
	return nil
}

func (s *sweeper) scheduleLocked(addresses map[datapath.Address]struct{}) {
	if len(addresses) == 0 {
		return
	}
	maps.Copy(s.pending, addresses)
	s.due.Notify()
}

func (s *sweeper) run(ctx context.Context) {
	pass := firstPass
	for {
		select {
		case <-ctx.Done():
			return
		case <-s.due:
		}
		s.mu.Lock()
		addresses := s.pending
		s.pending = map[datapath.Address]struct{}{}
		s.mu.Unlock()

		start := time.Now()
		suspects, err := s.sweep(addresses, pass)
		if err == nil {
			pass = laterPass
		}
		busy := time.Since(start)
		if len(suspects) > 0 {
			// The answer may be on its way, and a deletion would then cut an open connection.
			time.Sleep(handshakeTakes)
			err = errors.Join(err, s.deleteIfUnanswered(suspects))
			busy = time.Since(start) - handshakeTakes
		}
		rest := sweepGap
		if err != nil {
			s.log.Error("clearing stale flows failed; trying again", "error", err)
			rest = time.Second
			s.mu.Lock()
			s.scheduleLocked(addresses)
			s.mu.Unlock()
		}
		select {
		case <-ctx.Done():
		case <-time.After(max(rest, sweepRestRatio*busy)):
		}
	}
}

// sweep deletes the stale UDP flows, and returns the stale connections that have had no answer yet.
func (s *sweeper) sweep(addresses map[datapath.Address]struct{}, pass passKind) (suspects []conntrack.Flow, err error) {
	queries := map[conntrack.Query]struct{}{}
	nodePorts := false
	for a := range addresses {
		query := conntrack.Query{IPv6: a.IP.Is6(), Protocol: uint8(a.Protocol), Unanswered: a.Protocol != datapath.UDP}
		queries[query] = struct{}{}
		nodePorts = nodePorts || a.IsNodePort()
	}
	var host map[netip.Addr]bool
	if nodePorts {
		host, err = HostAddresses(s.netNS)
		if err != nil {
			return nil, err
		}
	}
	table := conntrack.Open(s.netNS)
	var errs []error
	for query := range queries {
		start := time.Now()
		flows, listErr := table.List(query)
		var stale, inherited []conntrack.Flow
		s.mu.Lock()
		for _, f := range flows {
			address := frontendOf(f, addresses, s.kept, host)
			switch {
			case !isStale(f, address, addresses, s.kept):
			case query.Unanswered:
				suspects = append(suspects, f)
			case pass == firstPass && s.kept[address].movesInherited:
				inherited = append(inherited, f)
			default:
				stale = append(stale, f)
			}
		}
		s.mu.Unlock()
		idle, moveErr := s.moveBusy(table, inherited)
		deleted, err := table.Delete(append(stale, idle...))
		errs = append(errs, listErr, moveErr, err)
		s.observe(datapath.Sweep{IPv6: query.IPv6, Deleted: deleted, Took: time.Since(start)})
	}
	return suspects, errors.Join(errs...)
}

// moveBusy moves those of one family's UDP flows that may await a reply, and returns the rest.
func (s *sweeper) moveBusy(table *conntrack.Conn, flows []conntrack.Flow) (rest []conntrack.Flow, err error) {
	if len(flows) == 0 {
		return nil, nil
	}
	timeouts, err := table.UDPTimeouts()
	if err != nil {
		return flows, err
	}
	var busy []conntrack.Flow
	for _, f := range flows {
		if f.Translated() && timeouts.Idle(f) < datapath.LateReplies {
			busy = append(busy, f)
		} else {
			rest = append(rest, f)
		}
	}
	return rest, s.mover.move(familyOf(flows[0].Server.Addr()), busy)
}

// deleteIfUnanswered reads each flow again just before it deletes it.
func (s *sweeper) deleteIfUnanswered(suspects []conntrack.Flow) error {
	table := conntrack.Open(s.netNS)
	passes := map[bool]datapath.Sweep{}
	var err error
	for _, suspect := range suspects {
		start, deleted := time.Now(), 0
		flow, exists, readErr := table.Reread(suspect)
		if err = readErr; exists && !flow.Answered {
			deleted, err = table.Delete([]conntrack.Flow{flow})
		}
		if err != nil {
			break
		}
		ipv6 := suspect.Client.Addr().Is6()
		passes[ipv6] = datapath.Sweep{IPv6: ipv6, Deleted: passes[ipv6].Deleted + deleted, Took: passes[ipv6].Took + time.Since(start)}
	}
	for _, pass := range passes {
		s.observe(pass)
	}
	return err
}

// frontendOf returns the address of the frontend that serves a flow, or did: the one dialed, or else its node port.
func frontendOf(
	f conntrack.Flow,
	swept map[datapath.Address]struct{},
	kept map[datapath.Address]keptFlows,
	host map[netip.Addr]bool,
) datapath.Address {
	address := datapath.Address{IP: f.Dialed.Addr(), Port: f.Dialed.Port(), Protocol: datapath.Protocol(f.Protocol)}
	_, isFrontend := kept[address]
	if _, isSwept := swept[address]; !isFrontend && !isSwept && host[address.IP] {
		address.IP = familyOf(address.IP).unspecified()
	}
	return address
}

// isStale judges a UDP flow, or an unanswered one of another protocol.
func isStale(f conntrack.Flow, address datapath.Address, swept map[datapath.Address]struct{}, kept map[datapath.Address]keptFlows) bool {
	if _, isSwept := swept[address]; f.Retired || !isSwept {
		return false
	}
	frontend, isFrontend := kept[address]
	if !isFrontend {
		return f.Translated()
	}
	_, serves := slices.BinarySearchFunc(frontend.serving, f.Server, netip.AddrPort.Compare)
	return !serves
}
