package agent

import (
	"context"
	"log/slog"
	"net/netip"
	"sync"
	"time"

	"github.com/evenkeel-lb/evenkeel/internal/core/lifecycle"
	"github.com/evenkeel-lb/evenkeel/internal/datapath"
)

const (
	idleInterval = 2 * time.Second
	// idleIntervalWhileLeaving is shorter, as someone waits for the node.
	idleIntervalWhileLeaving = 500 * time.Millisecond
	// A look walks the kernel's whole table, so it is followed by a rest that is this many times as long.
	restPerLook = 20
	// longestRestWhileLeaving bounds that while someone waits for the node.
	longestRestWhileLeaving = 10 * time.Second
)

// idleWatcher finds out when the last connection to a draining address has ended.
// It works apart from the loop, because reading conntrack can take long.
type idleWatcher struct {
	flows datapath.Flows
	// onIdle is called after each look that finds an address without flows.
	onIdle func(netip.Addr)
	log    *slog.Logger

	mu        sync.Mutex // guards the fields below
	addresses []netip.Addr
	// leaving is true if someone waits for the node, so that a UDP flow counts only while it is in use.
	leaving bool
	// idle is the last look's result. It is replaced, never modified.
	idle map[netip.Addr]time.Time
}

func newIdleWatcher(flows datapath.Flows, onIdle func(netip.Addr), log *slog.Logger) *idleWatcher {
	return &idleWatcher{flows: flows, onIdle: onIdle, log: log}
}

func (w *idleWatcher) set(addresses []netip.Addr, leaving bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.addresses, w.leaving = addresses, leaving
}

// idleAt has the addresses that had no flows at the last look, and when that was.
func (w *idleWatcher) idleAt() map[netip.Addr]time.Time {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.idle
}

// restAfter is the time from a look that took this long to the next.
func restAfter(took time.Duration, leaving bool) time.Duration {
	if leaving {
		return min(restPerLook*took, longestRestWhileLeaving)
	}
	return restPerLook * took
}

func (w *idleWatcher) run(ctx context.Context) {
	var ended time.Time
	var took time.Duration
	for interval := idleInterval; ; {
		select {
		case <-ctx.Done():
			return
		case <-time.After(interval):
		}
		w.mu.Lock()
		addresses, leaving := w.addresses, w.leaving
		w.mu.Unlock()
		interval = idleInterval
		if leaving {
			interval = idleIntervalWhileLeaving
		}
		if time.Since(ended) < restAfter(took, leaving) {
			continue
		}
		start := time.Now()
		idle := w.look(addresses, leaving)
		ended, took = time.Now(), time.Since(start)
		w.mu.Lock()
		w.idle = idle
		w.mu.Unlock()
		for address := range idle {
			w.onIdle(address)
		}
	}
}

// look returns the addresses that have no flows, and when that was so.
func (w *idleWatcher) look(addresses []netip.Addr, leaving bool) map[netip.Addr]time.Time {
	if len(addresses) == 0 {
		return nil
	}
	start := time.Now()
	busy, err := w.flows.Busy(addresses, func(c datapath.Connection) bool {
		return c.InUse(lifecycle.UDPIdle) || c.IsUDP() && !leaving
	})
	if err != nil {
		w.log.Error("looking for open connections failed; trying again", "error", err)
		return nil
	}
	idle := map[netip.Addr]time.Time{}
	for _, address := range addresses {
		if !busy[address] {
			idle[address] = start
		}
	}
	return idle
}
