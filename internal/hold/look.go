package hold

import (
	"time"

	"github.com/evenkeel-lb/evenkeel/internal/conntrack"
	"github.com/evenkeel-lb/evenkeel/internal/dataplane"
	"github.com/evenkeel-lb/evenkeel/internal/lifecycle"
	"github.com/evenkeel-lb/evenkeel/internal/service"
)

// A listing makes the kernel walk its whole table, however few flows match. So
// one that cannot release the pod, and only serves to show progress, is put off.
const (
	restPerListing = 100
	longestRest    = 10 * time.Second
)

// listing is when conntrack was last listed, and how long that took.
type listing struct {
	at   time.Time
	took time.Duration
}

func (l listing) due(now time.Time) bool {
	return now.Sub(l.at) >= min(restPerListing*l.took, longestRest)
}

// keptAnyway reports whether the pod stays held, whatever a listing would find.
func (d *podDrain) keptAnyway() bool {
	since := time.Since(d.start)
	if !d.held.Terminating || since >= d.held.Timeout {
		return false
	}
	return d.held.AwaitsBalancer() || since+2*lifecycle.Quiet < d.held.Minimum ||
		d.held.SinceArrival >= lifecycle.Quiet && d.traffic.stillOpen(conntrack.Open(0).Reread)
}

func (d *podDrain) lookUnless(keptAnyway bool) (arrived bool, err error) {
	if start := time.Now(); !keptAnyway || d.listing.due(start) {
		if arrived, err = d.look(); err == nil {
			d.listing = listing{time.Now(), time.Since(start)}
		}
	}
	d.held.RecentUDP = d.traffic.recentUDP(time.Now())
	return arrived, err
}

// look reads the pod's flows. What cannot be read counts as unseen, never as drained.
func (d *podDrain) look() (arrived bool, err error) {
	d.held.Blind = true
	if d.traffic.host == nil {
		if d.traffic.udp, err = conntrack.ReadUDPTimeouts(); err != nil {
			return false, err
		}
		if d.traffic.host, err = dataplane.HostAddresses(0); err != nil {
			return false, err
		}
	}
	var flows []conntrack.Flow
	for _, ip := range service.PodAddresses(d.pod) {
		found, err := conntrack.Open(0).List(conntrack.Query{IPv6: ip.Is6(), Server: ip})
		if err != nil {
			return false, err
		}
		flows = append(flows, found...)
	}
	d.held.Open, arrived = d.traffic.observe(flows)
	d.held.Blind = d.blind || d.traffic.blind(string(d.pod.UID), d.node, d.views)
	return arrived, nil
}
