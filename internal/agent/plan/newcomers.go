package plan

import (
	"slices"
	"time"

	"github.com/evenkeel-lb/evenkeel/internal/agent/elect"
	"github.com/evenkeel-lb/evenkeel/internal/agent/snapshot"
	"github.com/evenkeel-lb/evenkeel/internal/core/lifecycle"
	"github.com/evenkeel-lb/evenkeel/internal/core/model"
)

// After each sync, kube-proxy deletes every UDP flow to a Service's address whose pod it did not
// know to be serving when that sync began. It does so even if the agent made the flow. So a pod
// that has only just begun to serve, a newcomer, gets no UDP flow while older pods can take them.
// If too few older pods are staying, one that has just been deleted stands in until the wait is over.

// shortestTimeoutToStandIn leaves a stand-in the time to have its flows moved, and to fall quiet.
const shortestTimeoutToStandIn = 10 * time.Second

// turnover is which of a Service's pods have only just begun to serve, and to terminate.
type turnover struct {
	newcomers, justTerminating map[model.UID]bool
	// recheck is how soon the first pod leaves either set, while there is a newcomer.
	recheck time.Duration
}

// podAges is what a turnover is worked out from. The zero value has seen nothing.
type podAges struct{ serving, terminating firstSeen }

func (a *podAges) update(svc *model.Service, endpoints []model.Endpoint, now time.Time) (t turnover) {
	hasUDP := slices.ContainsFunc(svc.ServedPorts(), func(port model.Port) bool { return port.Protocol == model.UDP })
	if !hasUDP || !svc.Settings.Forwarding.DelayUDP {
		*a = podAges{}
		return t
	}
	t.newcomers, t.recheck = a.serving.update(endpoints, func(e *model.Endpoint) bool { return e.Serving }, now)
	var recheck time.Duration
	t.justTerminating, recheck = a.terminating.update(endpoints, func(e *model.Endpoint) bool { return e.Terminating }, now)
	if len(t.newcomers) > 0 {
		t.recheck = elect.Soonest(t.recheck, recheck)
	}
	return t
}

// firstSeen has the time at which each pod that is in some state was first seen in it. It is nil before the first look.
type firstSeen map[model.UID]time.Time

// update returns the pods that entered the state less than a proxy's sync ago, and how soon that
// ends for the first of them. The pods of the first look do not count, so that a restart changes nothing.
func (f *firstSeen) update(
	endpoints []model.Endpoint, isInState func(*model.Endpoint) bool, now time.Time,
) (recent map[model.UID]bool, recheck time.Duration) {
	last := *f
	*f, recent = make(firstSeen, len(last)), map[model.UID]bool{}
	for i := range endpoints {
		e := &endpoints[i]
		if !isInState(e) {
			continue
		}
		since, wasInState := last[e.UID]
		if !wasInState && last != nil {
			since = now
		}
		(*f)[e.UID] = since
		if left := since.Add(lifecycle.ProxySync).Sub(now); left > 0 {
			recent[e.UID] = true
			recheck = elect.Soonest(recheck, left)
		}
	}
	return recent, recheck
}

// heldAmong returns those of the pods that the hold is sure to keep for longer than any newcomer waits.
func heldAmong(pods map[model.UID]bool, svc *snapshot.Service, policy model.Policy) map[model.UID]bool {
	if len(pods) == 0 {
		return nil
	}
	protection, _ := policy.Protection(svc.Service, 0)
	if !protection.Hold || protection.Drain.Timeout < shortestTimeoutToStandIn {
		return nil
	}
	held := map[model.UID]bool{}
	for uid := range pods {
		held[uid] = svc.Deleted[uid]
	}
	return held
}

// spareNewcomers decides whether the older pods can take all new flows for a moment. They cannot if most
// of those that had the load until now are leaving, unless enough of the leaving ones can stand in.
// A pod that left earlier has had no load since.
func (s *serviceOnAddress) spareNewcomers() (canSpare bool, standIns map[model.UID]bool) {
	if len(s.newcomers) == 0 {
		return false, nil
	}
	staying, leaving := 0, 0
	standIns = map[model.UID]bool{}
	for _, e := range s.usable {
		switch {
		case s.justTerminating[e.UID]:
			leaving++
			if s.canStandIn(e) {
				standIns[e.UID] = true
			}
		case !e.Terminating && !s.newcomers[e.UID]:
			staying++
		}
	}
	switch {
	case staying >= max(leaving, 1):
		return true, nil
	case staying+len(standIns) >= max(leaving-len(standIns), 1):
		return true, standIns
	}
	return false, nil
}

// canStandIn is false for a pod that has been reported out of rotation, as its hold may have acted on that.
func (s *serviceOnAddress) canStandIn(e *model.Endpoint) bool {
	isInRotation := s.last.Members[string(e.UID)].InRotation || s.servingElsewhere[e.UID]
	return s.held[e.UID] && isInRotation && !s.newcomers[e.UID]
}

// asSeenBy returns the endpoint as one port should judge it: to a UDP port, a stand-in is not terminating yet.
func (s *serviceOnAddress) asSeenBy(port model.Port, e *model.Endpoint) *model.Endpoint {
	if port.Protocol != model.UDP || !s.standIns[e.UID] {
		return e
	}
	staying := *e
	staying.Ready, staying.Terminating = true, false
	return &staying
}

// hasOlderPod reports whether any pod that would be in the pool is not a newcomer.
func (s *serviceOnAddress) hasOlderPod(backends []backend, rotation lifecycle.Rotation) bool {
	return slices.ContainsFunc(backends, func(b backend) bool {
		return b.isPicked(rotation) && !s.newcomers[b.UID]
	})
}

// hasOlderPodElsewhere reports whether another carrier sends to a pod that is no newcomer, and that stays or stands in.
func (s *serviceOnAddress) hasOlderPodElsewhere() bool {
	return slices.ContainsFunc(s.usable, func(e *model.Endpoint) bool {
		return s.servingElsewhere[e.UID] && !s.newcomers[e.UID] && (!e.Terminating || s.standIns[e.UID])
	})
}
