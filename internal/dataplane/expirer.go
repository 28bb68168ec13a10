package dataplane

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/evenkeel-lb/evenkeel/internal/conntrack"
)

// A UDP flow's entry outlasts it by 30 s or more, and takes the next flow from
// that client port to the same backend. A busy client would so keep a
// terminating backend in use, and then send to it after it has stopped.
//
// Such entries are shortened, not deleted: a datagram that comes in the same
// moment renews its entry, which the answer needs to find its way back.

const (
	expiryGap  = 500 * time.Millisecond
	lastSecond = time.Second
)

// expirer ends the idle UDP flows of backends that get no new ones.
type expirer struct {
	netNS int
	idle  time.Duration
	log   *slog.Logger
	wake  chan struct{}

	mu sync.Mutex // guards watched
	// watched has a frontend until its draining backends have no flow left.
	watched map[Address]*drainingSet
}

// drainingSet is never changed, so a pass can tell if its own has been replaced.
type drainingSet struct{ backends []netip.AddrPort }

func newExpirer(config Config, log *slog.Logger) *expirer {
	return &expirer{netNS: config.NetNS, idle: config.UDPIdle, log: log, wake: make(chan struct{}, 1), watched: map[Address]*drainingSet{}}
}

// draining lists the terminating backends of a UDP frontend that are in none of its pools.
func draining(f *Frontend) []netip.AddrPort {
	if f == nil || f.Protocol != UDP {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(f.Terminating), func(backend netip.AddrPort) bool {
		return slices.ContainsFunc([]*Pool{f.Route.Pool, f.Inside.Pool}, func(pool *Pool) bool {
			return pool != nil && slices.ContainsFunc(pool.Backends, func(b Backend) bool { return b.AddrPort == backend })
		})
	})
}

// follow takes over the changes that have just been written to the kernel.
func (e *expirer) follow(st *state) {
	e.mu.Lock()
	defer e.mu.Unlock()
	for address := range st.changes.touched {
		if backends := draining(st.winner(address).frontend); len(backends) > 0 {
			e.watched[address] = &drainingSet{backends}
		} else {
			delete(e.watched, address)
		}
	}
	e.wakeLocked()
}

func (e *expirer) wakeLocked() {
	if len(e.watched) == 0 {
		return
	}
	select {
	case e.wake <- struct{}{}:
	default:
	}
}

func (e *expirer) run(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-e.wake:
		}
		e.mu.Lock()
		watched := maps.Clone(e.watched)
		e.mu.Unlock()

		start := time.Now()
		inUse, err := e.expire(watched)
		if err != nil {
			e.log.Error("expiring idle UDP flows failed; trying again", "error", err)
		}
		e.mu.Lock()
		maps.DeleteFunc(e.watched, func(a Address, set *drainingSet) bool { return err == nil && watched[a] == set && !inUse[a] })
		e.wakeLocked()
		e.mu.Unlock()
		select {
		case <-ctx.Done():
		case <-time.After(max(expiryGap, sweepRestRatio*time.Since(start))):
		}
	}
}

// expire makes one pass, and returns the frontends that still have flows to draining backends.
func (e *expirer) expire(watched map[Address]*drainingSet) (inUse map[Address]bool, err error) {
	timeouts, timeoutsErr := conntrack.ReadUDPTimeouts()
	host, hostErr := HostAddresses(e.netNS)
	if err := errors.Join(timeoutsErr, hostErr); err != nil {
		return nil, err
	}
	queries := map[conntrack.Query]struct{}{}
	for address := range watched {
		queries[conntrack.Query{IPv6: address.IP.Is6(), Protocol: uint8(UDP)}] = struct{}{}
	}
	table := conntrack.Open(e.netNS)
	inUse = map[Address]bool{}
	for query := range queries {
		flows, listErr := table.List(query)
		var idle []conntrack.Flow
		for _, f := range flows {
			if address, found := drainingFrontend(f, watched, host); found {
				inUse[address] = true
				// Idle rounds up, so these have up to a second to go.
				if timeouts.Idle(f) >= e.idle && f.Expires > lastSecond {
					idle = append(idle, f)
				}
			}
		}
		err = errors.Join(err, listErr, table.Shorten(idle, lastSecond))
	}
	return inUse, err
}

// drainingFrontend finds the frontend that has taken a flow to a draining backend.
func drainingFrontend(f conntrack.Flow, watched map[Address]*drainingSet, host map[netip.Addr]bool) (Address, bool) {
	address := Address{IP: f.Dialed.Addr(), Port: f.Dialed.Port(), Protocol: UDP}
	if watched[address] == nil && host[address.IP] {
		address.IP = familyOf(address.IP).unspecified()
	}
	return address, watched[address] != nil && slices.Contains(watched[address].backends, f.Server)
}
