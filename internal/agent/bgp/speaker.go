package bgp

import (
	"context"
	"errors"
	"hash/crc32"
	"log/slog"
	"net/netip"
	"slices"
	"sync"

	"github.com/evenkeel-lb/evenkeel/internal/agent/bgp/bfd"
	"github.com/evenkeel-lb/evenkeel/internal/core/wake"
	"github.com/evenkeel-lb/evenkeel/internal/datapath/closefilter"
)

// speaker is the Speaker of GoBGP.
type speaker struct {
	nodeAddresses []netip.Addr
	log           *slog.Logger
	wake          wake.Signal
	bfdPorts      bfd.Ports
	closeFilter   closefilter.Filter

	mu sync.Mutex // guards the fields below
	// peers and routes are replaced, never changed.
	peers  map[string]Peer
	routes []Route
	// sessions has those that run or are stopping, by peer name.
	sessions map[string]*session
}

// GoBGP speaks to real routers.
type GoBGP struct{}

// NewSpeaker opens no session until Run.
func (GoBGP) NewSpeaker(nodeAddresses []netip.Addr, log *slog.Logger) Speaker {
	return newSpeaker(nodeAddresses, log)
}

func newSpeaker(nodeAddresses []netip.Addr, log *slog.Logger) *speaker {
	return &speaker{nodeAddresses: slices.Clone(nodeAddresses), log: log, wake: wake.New(), sessions: map[string]*session{}}
}

func (s *speaker) Set(peers []Peer, routes []Route) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(peers) == 0 && len(s.peers) == 0 {
		return
	}
	s.peers, s.routes = map[string]Peer{}, nil
	for _, peer := range peers {
		s.peers[peer.Name] = peer
	}
	for _, route := range routes {
		s.routes = append(s.routes, route.clone())
	}
	s.wake.Notify()
}

func (s *speaker) Run(ctx context.Context) error {
	if err := closefilter.Remove(); err != nil {
		s.log.Warn("removing a crashed agent's BGP filter failed", "error", err)
	}
	var running sync.WaitGroup
	defer running.Wait()
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-s.wake:
			s.reconcile(ctx, &running)
		}
	}
}

// errRetired ends a session that nothing will take over.
var errRetired = errors.New("the peer is no longer wanted")

func (s *speaker) reconcile(ctx context.Context, running *sync.WaitGroup) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for name, current := range s.sessions {
		switch wanted := s.peers[name]; {
		case wanted == current.peer:
			current.routesChanged.Notify()
		case current.peer.handsOverTo(wanted):
			current.stop(nil)
		default:
			current.stop(errRetired)
		}
	}
	for name, peer := range s.peers {
		// A changed peer gets its new session once the old one has ended.
		if s.sessions[name] != nil {
			continue
		}
		ctx, stop := context.WithCancelCause(ctx)
		started := s.newSession(peer, stop)
		s.sessions[name] = started
		running.Go(func() {
			started.run(ctx)
			s.mu.Lock()
			defer s.mu.Unlock()
			delete(s.sessions, name)
			s.wake.Notify()
		})
	}
}

// wantedRoutes is not ok once the peer has changed, for the routes are then its successor's.
func (s *speaker) wantedRoutes(peer Peer) (routes []Route, ok bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.routes, s.peers[peer.Name] == peer
}

type status struct {
	established, wantsBFD, bfdUp bool
	advertised                   int64
}

func (s *speaker) statuses() map[string]status {
	s.mu.Lock()
	defer s.mu.Unlock()
	statuses := map[string]status{}
	for name, peer := range s.peers {
		found := status{wantsBFD: peer.BFDInterval != 0}
		if current := s.sessions[name]; current != nil && current.peer == peer {
			found.established = current.established.Load() != nil
			found.bfdUp = current.bfdUp.Load()
			found.advertised = current.advertised.Load()
		}
		statuses[name] = found
	}
	return statuses
}

func (s *speaker) IsUp(peer string) bool { return s.statuses()[peer].established }

// routerID is the first IPv4 address, or else a digest of the first IPv6 one (RFC 6286).
func routerID(addresses []netip.Addr) (netip.Addr, error) {
	if i := slices.IndexFunc(addresses, netip.Addr.Is4); i >= 0 {
		return addresses[i], nil
	}
	if i := slices.IndexFunc(addresses, netip.Addr.Is6); i >= 0 {
		sum := crc32.ChecksumIEEE(addresses[i].AsSlice())
		// Some routers want it to look like a unicast address.
		return netip.AddrFrom4([4]byte{byte(sum>>24)%126 + 1, byte(sum >> 16), byte(sum >> 8), byte(sum)}), nil
	}
	return netip.Addr{}, errors.New("the node has no address to make a router ID from: set spec.sourceAddress")
}
