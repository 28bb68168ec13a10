package agent

import (
	"context"
	"errors"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/evenkeel-lb/evenkeel/internal/core/wake"
	"github.com/evenkeel-lb/evenkeel/internal/datapath"
)

const (
	// The table is looked at less often while it is under half full.
	roomyGap, crowdedGap = time.Second, 100 * time.Millisecond
	// These are shares of the table. Conntrack also counts other drops, so those below atLimit mean nothing.
	nearlyFull, atLimit = 0.8, 0.99
)

// room is the state machine that says whether conntrack is full. The number of entries alone does not:
// after a flood of SYNs the kernel evicts an old entry for each new one, and drops nothing.
type room struct {
	isFull bool
	// drops is the count at the last look. It is nil unless the table was nearly full then.
	drops *uint32
}

// step stays full until a good part of the table is free. The node's share of connections would refill a small part at once.
func (r *room) step(used float64, drops uint32) {
	if used < nearlyFull {
		*r = room{}
		return
	}
	r.isFull = r.isFull || used >= atLimit && r.drops != nil && *r.drops != drops
	r.drops = &drops
}

// roomWatcher finds out when the node's conntrack table is full.
type roomWatcher struct {
	flows datapath.Flows
	log   *slog.Logger
	// The changes of isFull are signalled.
	isFull  atomic.Bool
	changed wake.Signal
}

func newRoomWatcher(flows datapath.Flows, log *slog.Logger) *roomWatcher {
	return &roomWatcher{flows: flows, log: log, changed: wake.New()}
}

func (w *roomWatcher) run(ctx context.Context) {
	var r room
	for gap := roomyGap; ; {
		select {
		case <-ctx.Done():
			return
		case <-time.After(gap):
		}
		used, drops, err := w.look()
		gap = roomyGap
		if err != nil {
			w.log.Debug("cannot tell whether conntrack has room", "error", err)
			continue
		}
		if used > 0.5 {
			gap = crowdedGap
		}
		r.step(used, drops)
		w.publish(r.isFull)
	}
}

// look reads the drops only where they count.
func (w *roomWatcher) look() (used float64, drops uint32, err error) {
	entries, entriesErr := w.flows.Entries()
	limit, limitErr := w.flows.EntriesLimit()
	// A limit of zero means none.
	if err := errors.Join(entriesErr, limitErr); err != nil || limit == 0 {
		return 0, 0, err
	}
	if used = float64(entries) / float64(limit); used >= nearlyFull {
		drops, err = w.flows.Drops()
	}
	return used, drops, err
}

func (w *roomWatcher) publish(isFull bool) {
	if w.isFull.Swap(isFull) == isFull {
		return
	}
	w.changed.Notify()
	if isFull {
		w.log.Warn("conntrack is full and drops packets, so other nodes take over; raise net.netfilter.nf_conntrack_max")
	} else {
		w.log.Info("conntrack has room again")
	}
}
