package nft

import (
	"cmp"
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

// A UDP flow's entry outlasts it by 30 s or more, and takes the next flow from
// that client port to the same backend. A busy client would so keep a
// terminating backend in use, and then send to it after it has stopped.
//
// Such entries are shortened, not deleted. A query that comes between the
// listing and the change then still has a second to be answered in.

const (
	expiryGap  = 500 * time.Millisecond
	lastSecond = time.Second
)

// expirer ends the idle UDP flows of terminating backends, and has the busy ones of moving backends moved.
type expirer struct {
	netNS int
	idle  time.Duration
	log   *slog.Logger
	mover *mover
	// due asks for a pass, and hurry cuts the rest between two passes short.
	due, hurry wake.Signal

	mu sync.Mutex // guards watched
	// watched has a frontend until its terminating backends have no flow, and can get none.
	watched map[datapath.Address]*watch
}

// watch is never changed, so a pass can tell if its own has been replaced.
type watch struct {
	// backends has them all, and moving those that lose their busy flows too.
	backends, moving []netip.AddrPort
	// pooled is true if one of them is a last resort, and so may get new flows.
	pooled bool
}

func newExpirer(mover *mover, idle time.Duration, log *slog.Logger) *expirer {
	return &expirer{
		netNS: mover.netNS, idle: idle, log: log, mover: mover,
		due: wake.New(), hurry: wake.New(), watched: map[datapath.Address]*watch{},
	}
}

// Mover is a datapath.Mover: an expirer that makes one pass at each call.
type Mover struct{ expirer *expirer }

// NewMover names its detours after the table.
func NewMover(table string, udpIdle time.Duration, netNS int) Mover {
	return Mover{newExpirer(newMover(table, holdZones, netNS), udpIdle, slog.New(slog.DiscardHandler))}
}

// Move takes each frontend's UDP flows off these backends.
func (m Mover) Move(backends map[datapath.Address][]netip.AddrPort) error {
	watched := map[datapath.Address]*watch{}
	for address, moving := range backends {
		watched[address] = &watch{backends: moving, moving: moving}
	}
	_, err := m.expirer.expire(watched)
	return err
}

// watchOf is nil for a frontend with nothing to expire.
func watchOf(f *datapath.Frontend) *watch {
	if f == nil || f.Protocol != datapath.UDP || len(f.Terminating)+len(f.Moving) == 0 {
		return nil
	}
	backends := slices.Concat(f.Terminating, f.Moving)
	terminating := setOf(backends)
	isTerminating := func(b datapath.Backend) bool { return terminating[b.AddrPort] }
	hasOne := func(pool *datapath.Pool) bool {
		return pool != nil && slices.ContainsFunc(pool.Backends, isTerminating)
	}
	return &watch{backends, f.Moving, hasOne(f.Route.Pool) || hasOne(f.Inside.Pool)}
}

// movesMore reports whether a backend has begun to move since the last watch, which may be nil.
func (w *watch) movesMore(last *watch) bool {
	if last == nil {
		return len(w.moving) > 0
	}
	moved := setOf(last.moving)
	return slices.ContainsFunc(w.moving, func(b netip.AddrPort) bool { return !moved[b] })
}

func setOf[T comparable](members []T) map[T]bool {
	set := make(map[T]bool, len(members))
	for _, member := range members {
		set[member] = true
	}
	return set
}

// follow takes over the changes that have just been written to the kernel.
func (e *expirer) follow(st *state, touched map[datapath.Address]struct{}) {
	e.mu.Lock()
	defer e.mu.Unlock()
	for address := range touched {
		if w := watchOf(st.winner(address).frontend); w != nil {
			if w.movesMore(e.watched[address]) {
				e.hurry.Notify()
			}
			e.watched[address] = w
		} else {
			delete(e.watched, address)
		}
	}
	e.wakeLocked()
}

func (e *expirer) wakeLocked() {
	if len(e.watched) > 0 {
		e.due.Notify()
	}
}

func (e *expirer) run(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-e.due:
		}
		e.mu.Lock()
		watched := maps.Clone(e.watched)
		select {
		case <-e.hurry:
		default:
		}
		e.mu.Unlock()

		start := time.Now()
		inUse, err := e.expire(watched)
		if err != nil {
			e.log.Error("taking UDP flows off terminating pods failed; trying again", "error", err)
		}
		e.mu.Lock()
		maps.DeleteFunc(e.watched, func(a datapath.Address, w *watch) bool {
			return err == nil && watched[a] == w && !w.pooled && !inUse[a]
		})
		e.wakeLocked()
		e.mu.Unlock()
		select {
		case <-ctx.Done():
		case <-e.hurry:
		case <-time.After(max(expiryGap, sweepRestRatio*time.Since(start))):
		}
	}
}

// expire makes one pass, and returns the frontends that still have flows to terminating backends.
func (e *expirer) expire(watched map[datapath.Address]*watch) (inUse map[datapath.Address]bool, err error) {
	table := conntrack.Open(e.netNS)
	timeouts, timeoutsErr := table.UDPTimeouts()
	host, hostErr := HostAddresses(e.netNS)
	if err := errors.Join(timeoutsErr, hostErr); err != nil {
		return nil, err
	}
	inUse = map[datapath.Address]bool{}
	for family, query := range queriesFor(watched) {
		flows, listErr := table.List(query)
		var idle, busy []conntrack.Flow
		for _, f := range flows {
			address, found := watchedFrontend(f, watched, host)
			if !found || f.Retired {
				continue
			}
			inUse[address] = true
			// Idle rounds up, so these have up to a second to go.
			isIdle := timeouts.Idle(f) >= e.idle
			if isIdle && f.Expires > lastSecond {
				idle = append(idle, f)
			} else if !isIdle && slices.Contains(watched[address].moving, f.Server) {
				busy = append(busy, f)
			}
		}
		slices.SortFunc(busy, func(a, b conntrack.Flow) int { return cmp.Compare(timeouts.Idle(a), timeouts.Idle(b)) })
		err = errors.Join(err, listErr, e.mover.move(family, busy), table.Shorten(idle, lastSecond))
	}
	return inUse, err
}

// queriesFor has one for each family, as each walks the whole table. It names the pod if there is only one.
func queriesFor(watched map[datapath.Address]*watch) map[family]conntrack.Query {
	queries := map[family]conntrack.Query{}
	for _, w := range watched {
		for _, backend := range w.backends {
			ip := backend.Addr()
			query := conntrack.Query{IPv6: ip.Is6(), Protocol: uint8(datapath.UDP), Server: ip}
			if other, exists := queries[familyOf(ip)]; exists && other != query {
				query.Server = netip.Addr{}
			}
			queries[familyOf(ip)] = query
		}
	}
	return queries
}

// watchedFrontend finds the frontend that has taken a flow to a terminating backend.
func watchedFrontend(f conntrack.Flow, watched map[datapath.Address]*watch, host map[netip.Addr]bool) (datapath.Address, bool) {
	address := datapath.Address{IP: f.Dialed.Addr(), Port: f.Dialed.Port(), Protocol: datapath.UDP}
	if watched[address] == nil && host[address.IP] {
		address.IP = familyOf(address.IP).unspecified()
	}
	return address, watched[address] != nil && slices.Contains(watched[address].backends, f.Server)
}
