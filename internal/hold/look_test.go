package hold

import (
	"errors"
	"testing"
	"time"

	"github.com/evenkeel-lb/evenkeel/internal/conntrack"
	"github.com/evenkeel-lb/evenkeel/internal/lifecycle"
)

func TestOneOpenFlowSparesAListing(t *testing.T) {
	for name, c := range map[string]struct {
		// now has the state of the flow to each port that conntrack still knows.
		now  map[uint16]conntrack.TCPState
		err  error
		want bool
	}{
		"the first is open":     {now: map[uint16]conntrack.TCPState{80: conntrack.TCPEstablished}, want: true},
		"only the last is open": {now: map[uint16]conntrack.TCPState{80: conntrack.TCPTimeWait, 81: conntrack.TCPEstablished}, want: true},
		"closed and gone":       {now: map[uint16]conntrack.TCPState{80: conntrack.TCPTimeWait}},
		"unreadable":            {err: errors.New("no buffer space")},
	} {
		traffic := newTraffic()
		traffic.observe([]conntrack.Flow{tcpFlow(remote, 80, conntrack.TCPEstablished), tcpFlow(remote, 81, conntrack.TCPEstablished)})
		got := traffic.stillOpen(func(f conntrack.Flow) (conntrack.Flow, bool, error) {
			state, exists := c.now[f.Server.Port()]
			f.TCP = state
			return f, exists, c.err
		})
		if got != c.want {
			t.Errorf("%s: got %v", name, got)
		}
	}
}

func TestAListingIsPutOffOnlyIfItCannotReleaseThePod(t *testing.T) {
	const timeout = time.Minute
	for name, c := range map[string]struct {
		held  lifecycle.Held
		since time.Duration
		want  bool
	}{
		"the balancer has not let go":   {lifecycle.Held{Terminating: true}, 0, true},
		"a replacement is on its way":   {lifecycle.Held{Terminating: true, Balancer: lifecycle.LastResort, Replaceable: true}, 0, true},
		"the minimum is far off":        {lifecycle.Held{Terminating: true, Balancer: lifecycle.Released, Minimum: timeout}, 0, true},
		"the minimum is near":           {lifecycle.Held{Terminating: true, Balancer: lifecycle.Released, Minimum: timeout}, timeout - lifecycle.Quiet, false},
		"quiet has yet to be shown":     {lifecycle.Held{Terminating: true, Balancer: lifecycle.Released, Open: 1}, 0, false},
		"quiet, and no flow is open":    {lifecycle.Held{Terminating: true, Balancer: lifecycle.Released, SinceArrival: lifecycle.Quiet}, 0, false},
		"time is up":                    {lifecycle.Held{Terminating: true}, timeout, false},
		"only a container is restarted": {lifecycle.Held{}, 0, false},
	} {
		c.held.Timeout = timeout
		if got := (&podDrain{held: c.held, start: time.Now().Add(-c.since)}).keptAnyway(); got != c.want {
			t.Errorf("%s: got %v", name, got)
		}
	}
}

func TestAnOpenUDPFlowStaysRecentWhileListingsArePutOff(t *testing.T) {
	d := &podDrain{traffic: *newTraffic(), listing: listing{time.Now(), longestRest}}
	d.traffic.observe([]conntrack.Flow{udpFlow(remote, 53, 0)})
	if _, err := d.lookUnless(true); err != nil || !d.held.RecentUDP {
		t.Errorf("got %+v, %v", d.held, err)
	}
}
