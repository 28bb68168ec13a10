package healthcheck

import (
	"context"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"golang.org/x/time/rate"

	"github.com/evenkeel-lb/evenkeel/internal/datapath"
)

// In probes a second. Past these, intervals stretch: probes that starved each
// other would time out, and take healthy members out. A group gets half, so
// that one huge Service cannot delay the rest.
const (
	sharedRate = 2000
	groupRate  = sharedRate / 2
	burst      = 100
	// unreachedRate is a group's limit for members that have never been reached. They get no
	// traffic, so a slow check loses nothing, and thousands of them cost the node little.
	unreachedRate = 100
)

// lane keeps routine probes from queueing before those that something waits for.
type lane uint8

const (
	routine lane = iota
	urgent
	unreached
)

// limits has the limit on the rate of probes in each lane.
type limits [3]*rate.Limiter

func newLimits(perSecond, unreachedPerSecond rate.Limit) limits {
	return limits{
		routine:   rate.NewLimiter(perSecond, burst),
		urgent:    rate.NewLimiter(perSecond, burst),
		unreached: rate.NewLimiter(unreachedPerSecond, burst),
	}
}

// Scheduler has what all of an agent's groups share.
type Scheduler struct {
	network Network
	prober  datapath.Prober
	limits  limits
	results *prometheus.CounterVec
}

// NewScheduler registers the checks' metrics. The prober may be nil if no path is checked.
func NewScheduler(network Network, prober datapath.Prober, registry prometheus.Registerer) *Scheduler {
	results := promauto.With(registry).NewCounterVec(prometheus.CounterOpts{
		Name: "evenkeel_health_checks_total", Help: "Probes of members, by result: pass or fail.",
	}, []string{"result"})
	return &Scheduler{network: network, prober: prober, limits: newLimits(sharedRate, sharedRate), results: results}
}

func (s *Scheduler) probe(ctx context.Context, check Check) error {
	if check.IsPath() {
		return check.Way.Value().run(ctx, s.prober)
	}
	return check.probe(ctx, s.network)
}

func (s *Scheduler) count(check Check, err error) {
	if check.IsPath() {
		return
	}
	result := "pass"
	if err != nil {
		result = "fail"
	}
	s.results.WithLabelValues(result).Inc()
}
