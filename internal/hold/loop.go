package hold

import (
	"context"
	"log/slog"
	"time"

	"github.com/evenkeel-lb/evenkeel/internal/core/lifecycle"
	"github.com/evenkeel-lb/evenkeel/internal/hold/machine"
)

const (
	pollGap = 200 * time.Millisecond
	// The API is asked at every poll at first, when its answer is about to
	// change, and less often for a pod that waits long.
	eagerFor   = 3 * time.Second
	patientGap = time.Second
	// Where everyone confirms, an idle pod can go at once, and a poll would be most of its wait.
	hastyFor = 500 * time.Millisecond
	hastyGap = 50 * time.Millisecond
	// A pod whose balancers have let go is only checked for the loss of its siblings.
	settledGap = 3 * time.Second
	apiTimeout = 2 * time.Second
	// restPerLook keeps looking at connections to about 5% of the time: the pause is this many times the look.
	restPerLook = 20
	// An API server that has just started may refuse anyone for a moment.
	refusalsOfUninstall = 5
)

// podDrain runs one pod's machine: it gathers the observations, and carries out the actions.
type podDrain struct {
	*holder
	log     *slog.Logger
	start   time.Time
	state   podState
	traffic traffic
	// tracked has the pod as the watch last showed it.
	tracked *trackedPod
	// proxies is nil until they are first asked.
	proxies *proxies

	refreshedAt time.Time
	// refusals counts the API server's in a row.
	refusals int
	// withdrawn and moved are true once the balancers have been asked to drop the pod, and to move its flows.
	withdrawn, moved bool
	// movedOwn is true once the hold has moved this node's flows itself.
	movedOwn bool
}

// startDrain tracks the pod until the drain is closed.
func (h *holder) startDrain(pod *localPod, cause machine.Cause, start time.Time) *podDrain {
	return &podDrain{
		holder: h, log: h.log.With("pod", pod.String()), start: start,
		state:   initialState(h.options.Policy, pod, cause),
		traffic: h.newTraffic(),
		tracked: h.pods.track(pod),
	}
}

func (d *podDrain) close() { d.pods.untrack(d.tracked) }

// run returns the action that releases the pod. It is false if nothing wants the pod held, or the context has ended.
// It gives each earlier action to progress.
func (d *podDrain) run(ctx context.Context, progress func(machine.Action)) (machine.Action, bool) {
	m := machine.New(d.start)
	var action machine.Action
	for {
		lastRefresh := d.refreshedAt
		apiErr := d.refreshState(ctx)
		if !d.state.isWanted || ctx.Err() != nil {
			return action, false
		}
		// This comes before the look, which must see all that a proxy has sent before its answer.
		d.state.Proxies, d.state.OnlyOurProxies = d.askProxies(ctx), d.options.OnlyOurProxies
		looking := time.Now()
		observation := d.traffic.look(ctx, &d.state, action, m.Matters)
		// A busy pod has many connections, and reading them must not take its CPU.
		gap := min(max(pollGap, restPerLook*time.Since(looking)), patientGap)
		if observation.OnlyOurProxies && time.Since(d.start) < hastyFor {
			gap = min(gap, max(hastyGap, restPerLook*time.Since(looking)))
		}
		if apiErr != nil || d.traffic.err != nil {
			d.log.Warn("cannot tell whether the pod has drained; trying again", "apiError", apiErr, "conntrackError", d.traffic.err)
		}
		observation.Stopped = observation.Cause == machine.Stalled && !d.tracked.latest().IsStaying()
		d.state.Blind = observation.Blind

		// A balancer that has dropped the pod picks it again if the others fail, so an old report proves nothing.
		if d.refreshedAt.Equal(lastRefresh) && m.WouldDrain(time.Now(), observation) {
			d.refreshedAt = time.Time{}
			continue
		}
		if apiErr != nil && len(d.state.views) > 0 && m.WouldDrain(time.Now(), observation) {
			d.state.Balancer, observation.Balancer = lifecycle.Unconfirmed, lifecycle.Unconfirmed
		}
		before := action
		action = m.Step(time.Now(), observation)
		if action.Phase == machine.Released {
			return action, true
		}
		if action.MoveOwnFlows {
			d.moveOwnFlows()
		}
		d.act(ctx, action)
		progress(action)
		switch {
		case action.SayGoodbye && !before.SayGoodbye:
			// Look again at once, because it is a look that switches goodbyes on.
			continue
		case action.Wake > 0:
			gap = min(gap, action.Wake)
		}
		pause(ctx, gap)
	}
}

// askProxies is only for a deleted pod, as no other leaves the slices. One on the host's network shares its address.
func (d *podDrain) askProxies(ctx context.Context) lifecycle.ProxyAnswer {
	s := &d.state
	canBeAsked := d.options.ProxyPort != 0 && s.Cause == machine.Deleted && !s.pod.HostNetwork
	if !canBeAsked || time.Since(d.start) >= lifecycle.ProxyPatience {
		return lifecycle.ProxyUnknown
	}
	if d.proxies == nil {
		ctx, cancel := context.WithTimeout(ctx, proxyTimeout)
		defer cancel()
		nodes, err := d.api.nodeAddresses(ctx)
		if err != nil {
			d.log.Debug("cannot list the nodes, whose proxies are to be asked; trying again", "error", err)
			return lifecycle.ProxyUnknown
		}
		d.proxies = newProxies(d.host.Dialer, nodes, d.options.ProxyPort, s.pod, proxyTimeout)
	}
	return d.proxies.ask(ctx)
}

// pause is false if the context ends first.
func pause(ctx context.Context, duration time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(duration):
		return true
	}
}

func (d *podDrain) act(ctx context.Context, action machine.Action) {
	ctx, cancel := context.WithTimeout(ctx, apiTimeout)
	defer cancel()
	var err error
	if action.Withdraw && d.options.Withdraw && !d.withdrawn {
		err = d.api.withdraw(ctx, d.state.pod)
		d.withdrawn = err == nil
	} else if action.Phase == machine.MovingFlows && !d.moved {
		err = d.api.moveFlows(ctx, d.state.pod)
		d.moved = err == nil
	}
	if err != nil {
		d.log.Warn("cannot write the pod's Drain; trying again", "error", err)
	}
}

// refreshState brings the state up to date, if that is due.
func (d *podDrain) refreshState(ctx context.Context) error {
	var gap time.Duration
	s := &d.state
	isSettled := s.isRead && s.Balancer == lifecycle.Dropped && !s.Alone && s.Cause != machine.Restarted
	switch {
	case isSettled && !d.isStopping():
		gap = settledGap
	case time.Since(d.start) > eagerFor:
		gap = patientGap
	}
	if time.Since(d.refreshedAt) < gap {
		return nil
	}
	d.refreshedAt = time.Now()
	ctx, cancel := context.WithTimeout(ctx, apiTimeout)
	defer cancel()
	if d.uninstalled(ctx) {
		d.state.isWanted = false
		return nil
	}
	return d.state.refresh(ctx, d.api, d.options.Policy)
}

// uninstalled reports whether the process has been told to stop and has lost its
// rights. The balancer is gone too then, so the pod's connections would never end.
func (d *podDrain) uninstalled(ctx context.Context) bool {
	if !d.isStopping() {
		return false
	}
	if d.api.isDenied(ctx, d.state.pod) {
		d.refusals++
	} else {
		d.refusals = 0
	}
	return d.refusals >= refusalsOfUninstall
}
