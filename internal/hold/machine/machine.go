// Package machine decides when a pod has drained, for hooks and stalls alike.
// It does no I/O and reads no clock: observations go in, and actions come out.
//
//	AwaitingBalancer → Draining → MovingFlows → Released
//
// A pod goes back to AwaitingBalancer if a balancer picks it again, and is Released from any phase at its timeout.
//
// There are two ways to know that no more connections need be waited for.
//
// Usually the pod has left the slices, so new connections stop. The machine waits for
// quiet: lifecycle.Quiet with no arrival, and no connection in use. For example:
//
//	0.0 s  the pod is deleted                       AwaitingBalancer
//	0.1 s  the reports say that it is dropped       Draining
//	0.9 s  a slow proxy sends a last connection
//	2.4 s  it has been quiet for long enough
//	4.0 s  the last request ends                    Released
//
// evenkeel's own proxies confirm too, and quiet then begins only when the last has. It is still
// waited for, as meshes and clients may go by the slices too, unless the operator says that none does.
//
// But connections never stop coming to a pod that stays in the slices, or that is its
// Service's only one. There the machine takes a snapshot of the open connections soon
// after the balancers have let go, and waits for those alone.
package machine

import (
	"slices"
	"time"

	"github.com/evenkeel-lb/evenkeel/internal/core/lifecycle"
	"github.com/evenkeel-lb/evenkeel/internal/datapath"
)

// Phase is how far a pod has drained.
type Phase uint8

// The phases.
const (
	// AwaitingBalancer waits for the balancers to stop picking the pod.
	AwaitingBalancer Phase = iota
	// Draining waits for its connections to end, and tells keep-alive clients to leave.
	Draining
	// MovingFlows has the balancers move its UDP flows, as time is nearly up.
	MovingFlows
	// Released lets SIGTERM, or the stalled deletion, through.
	Released
)

// Cause is why a pod is drained.
type Cause uint8

// The causes.
const (
	Deleted Cause = iota
	NodeShutdown
	// Evicted is kubelet's own eviction, for want of memory or disk.
	Evicted
	// Restarted is a container that failed its liveness or startup probe.
	Restarted
	Stalled
	NodeLeaving
)

// InHook reports whether kubelet is waiting, and so whether the hold has a timeout of its own.
// Otherwise a Drain asks.
func (c Cause) InHook() bool { return c != Stalled && c != NodeLeaving }

// staysInSlices reports whether proxies that go by the slices keep sending to the pod.
func (c Cause) staysInSlices() bool { return c != Deleted && c != NodeShutdown }

// Terms are what the pod's owner and Kubernetes allow.
type Terms struct {
	Cause Cause
	// Timeout is the drain timeout, as far as the grace period has room for it. Some causes allow less: see Limit.
	Timeout time.Duration
	// Minimum is how long even an idle pod is held.
	Minimum time.Duration
	// OwnGraceTimeout, unless zero, is a shorter timeout for a pod whose hold comes out of its own
	// grace period. Only an HTTP request in progress is worth more of the application's time.
	OwnGraceTimeout time.Duration
	// Goodbye allows telling keep-alive clients to leave.
	Goodbye bool
	// Graceful is the owner's word that the server ends its connections in order.
	Graceful bool
}

// Limit is the longest that a pod is kept under these terms.
func (t Terms) Limit() time.Duration {
	switch t.Cause {
	case Restarted:
		return min(t.Timeout, lifecycle.RestartGrace)
	case NodeShutdown, Evicted:
		return min(t.Timeout, lifecycle.ShutdownLimit)
	case Stalled:
		return min(t.Timeout, lifecycle.StallLimit)
	}
	return t.Timeout
}

// Observation is what is known at one moment.
type Observation struct {
	Terms
	// Balancer is the worst answer of the balancers that serve the pod.
	Balancer lifecycle.Confirmation
	// Proxies is the answer of all the nodes' proxies.
	Proxies lifecycle.ProxyAnswer
	// OnlyOurProxies is the operator's word that nothing else sends to the pods in the slices.
	OnlyOurProxies bool
	// Replaceable is true if a balancer falls back on the pod, and another is on its way.
	Replaceable bool
	// Alone is true if one of the pod's Services has no other pod, and none can come while this one runs.
	Alone bool
	// HasSuccessor is true if another pod could take its UDP flows, in any of its Services.
	HasSuccessor bool
	// Stopped is true once a stalled deletion has gone through.
	Stopped bool

	Connections []Connection
	// Blind is true if some of the pod's traffic cannot be seen.
	Blind bool
	// Stale is true if new connections may be missing.
	Stale bool
	// BySockets says which source the connections' keys are from. Those of the other do not compare.
	BySockets bool
}

func (o Observation) awaitsBalancer() bool {
	return o.Balancer == lifecycle.Unconfirmed || o.Balancer == lifecycle.LastResort && o.Replaceable
}

// Action is what to do now. It may be asked for again and again.
type Action struct {
	Phase Phase
	// Drained is false for a pod that is released because time ran out.
	Drained bool
	// Reason says what is still waited for. It is empty once the pod has drained.
	Reason string
	// AwaitedBalancer and StillArriving are the two reasons for which new connections may be sent to the pod.
	AwaitedBalancer, StillArriving bool
	// Holding are the connections that keep the pod.
	Holding []Connection
	// Withdraw takes the pod out of rotation, which Kubernetes is not going to do.
	Withdraw   bool
	SayGoodbye bool
	// MoveOwnFlows moves the UDP flows that this node keeps, as its agent has not.
	MoveOwnFlows bool
	// WaitsAnyway is true if no look at the connections could release the pod soon.
	WaitsAnyway bool
	// Wake is the time until the next deadline, if that is positive.
	Wake time.Duration
}

// Machine is one pod's drain.
type Machine struct {
	start time.Time
	phase Phase
	last  Observation

	// pickedAt is when the balancers last picked the pod, and lastArrival when a new connection last came.
	pickedAt, lastArrival time.Time
	arrived               bool
	// confirmedAt is since when all who send to the pod have dropped it, or zero.
	confirmedAt time.Time
	// seen has the connections of the last look. It is nil before the first.
	seen map[datapath.ConnectionKey]bool
	// snapshot has the only connections that can keep the pod. It is nil until one is taken, and then all can.
	snapshot map[datapath.ConnectionKey]bool
	// lastSession is when a UDP flow that cannot be moved last kept the pod.
	lastSession time.Time
}

// New starts a drain.
func New(start time.Time) *Machine {
	return &Machine{start: start, pickedAt: start, lastArrival: start}
}

// Step takes what is known now, and says what to do.
func (m *Machine) Step(now time.Time, o Observation) Action {
	hasLooked := m.seen != nil
	if o.Stopped && hasLooked {
		// SIGTERM may have come already, and an end of connections since the last look proves nothing.
		o.Connections, o.BySockets = m.last.Connections, m.last.BySockets
	}
	m.noteArrivals(now, o)
	m.noteBalancer(now, o)
	m.noteConfirmation(now, o)
	m.updateSnapshot(now, o)
	m.last = o
	holding := m.holding(now)
	m.advance(now, holding)

	reason, drained := m.obstacle(now, holding)
	action := Action{
		Phase:   m.phase,
		Drained: drained,
		Reason:  reason,
		Holding: holding,

		AwaitedBalancer: o.awaitsBalancer(),
		StillArriving:   m.arrived && now.Sub(m.lastArrival) < lifecycle.Quiet,

		Withdraw:     o.Cause.InHook() && o.Cause != Deleted,
		SayGoodbye:   o.Goodbye && (m.phase != AwaitingBalancer || now.Sub(m.start) >= m.goodbyeAnyway()),
		MoveOwnFlows: m.flowsAreStranded(now, holding),
		WaitsAnyway:  m.waitsAnyway(now),
		Wake:         m.wake(now),
	}
	// Whoever makes a Drain keeps its time.
	timedOut := o.Cause.InHook() && now.Sub(m.start) >= m.limit(holding)
	if drained || timedOut || o.Stopped {
		m.phase, action.Phase = Released, Released
	}
	return action
}

// WouldDrain reports whether Step would call the pod drained, and changes nothing.
func (m *Machine) WouldDrain(now time.Time, o Observation) bool {
	// A copy will do, as Step replaces its maps and never writes to them.
	trial := *m
	return trial.Step(now, o).Drained
}

// goodbyeAnyway is when clients are told to leave, though a balancer may still pick the pod.
func (m *Machine) goodbyeAnyway() time.Duration {
	lastChance := max(m.usualLimit()-lastGoodbye, lifecycle.Quiet)
	if m.last.Balancer == lifecycle.Unconfirmed {
		return min(lastChance, overdue)
	}
	return lastChance
}

// flowsAreStranded reports whether UDP flows are still here that a running agent would have moved by now.
func (m *Machine) flowsAreStranded(now time.Time, holding []Connection) bool {
	// However short the limit, an agent gets its time.
	isOverdue := now.Sub(m.start) >= max(m.usualLimit()-lastMove, movedAfter)
	return m.last.HasSuccessor && isOverdue && slices.ContainsFunc(holding, func(c Connection) bool { return c.IsUDP() && !c.Moved })
}

// limit is when the pod is released, drained or not. An HTTP request in progress gets the whole Limit.
func (m *Machine) limit(holding []Connection) time.Duration {
	if slices.ContainsFunc(holding, func(c Connection) bool { return c.IsHTTP() && c.Watched.Busy }) {
		return m.last.Limit()
	}
	return m.usualLimit()
}

// usualLimit is the limit while no HTTP request is in progress.
func (m *Machine) usualLimit() time.Duration {
	if m.last.OwnGraceTimeout > 0 {
		return min(m.last.Limit(), m.last.OwnGraceTimeout)
	}
	return m.last.Limit()
}

func (m *Machine) noteArrivals(now time.Time, o Observation) {
	// A balancer that has not heard of the deletion suggests that proxies have not either.
	// Quiet begins with the first look, which for a restarted hold is long after the start.
	if o.Balancer == lifecycle.Unconfirmed || m.awaitsProxy(now, o) || m.seen == nil {
		m.lastArrival = now
	}
	seen := make(map[datapath.ConnectionKey]bool, len(o.Connections))
	for _, c := range o.Connections {
		seen[c.ConnectionKey] = true
		if m.seen != nil && !m.seen[c.ConnectionKey] && !c.MayBeProbe && !c.Moved {
			m.lastArrival, m.arrived = now, true
		}
	}
	m.seen = seen
}

// noteBalancer starts afresh for as long as a balancer picks the pod, and at the moment when it lets go.
func (m *Machine) noteBalancer(now time.Time, o Observation) {
	hasJustLetGo := o.Balancer > m.last.Balancer
	if o.awaitsBalancer() || hasJustLetGo {
		m.pickedAt, m.snapshot = now, nil
	}
}

// awaitsProxy is false for a Service's only pod, on which the proxy would fall back anyway.
func (m *Machine) awaitsProxy(now time.Time, o Observation) bool {
	return o.Proxies == lifecycle.ProxyBehind && !o.Alone && now.Sub(m.start) < lifecycle.ProxyPatience
}

func (m *Machine) noteConfirmation(now time.Time, o Observation) {
	switch {
	case !o.OnlyOurProxies || o.Balancer != lifecycle.Dropped || o.Proxies != lifecycle.ProxyDropped:
		m.confirmedAt = time.Time{}
	case m.confirmedAt.IsZero():
		m.confirmedAt = now
	}
}

// updateSnapshot takes the snapshot when it is due, and from then on strikes off the connections that end.
func (m *Machine) updateSnapshot(now time.Time, o Observation) {
	delay, needsSnapshot := snapshotDelay(o)
	if !needsSnapshot {
		m.snapshot = nil
		return
	}
	if o.BySockets != m.last.BySockets {
		// The snapshot's keys are from the other source, and would match nothing.
		m.snapshot = nil
	}
	isDue := now.Sub(m.pickedAt) >= delay
	wouldMissSome := o.Blind || m.snapshot == nil && o.Stale
	if !isDue || wouldMissSome {
		return
	}
	// A client's port can come round again, so a connection that has ended must not stay listed.
	open := map[datapath.ConnectionKey]bool{}
	for _, c := range o.Connections {
		if c.Open && (m.snapshot == nil || m.snapshot[c.ConnectionKey]) {
			open[c.ConnectionKey] = true
		}
	}
	m.snapshot = open
}

// snapshotDelay is how long after the balancers have let go the snapshot is taken.
// A pod needs one only if new connections will never stop coming to it.
func snapshotDelay(o Observation) (delay time.Duration, needsSnapshot bool) {
	switch {
	case o.Cause.staysInSlices():
		return lifecycle.Stragglers, true
	case o.Alone:
		// It also gives a controller the time to make a replacement after all.
		return lifecycle.Quiet, true
	}
	return 0, false
}

func (m *Machine) advance(now time.Time, holding []Connection) {
	hasSession := false
	for _, c := range holding {
		hasSession = hasSession || c.IsUDP() && !c.MovesAtOnce
	}
	switch {
	case m.phase == MovingFlows:
	case m.last.awaitsBalancer():
		m.phase = AwaitingBalancer
	case hasSession && now.Sub(m.start) >= m.usualLimit()-moveLead:
		m.phase = MovingFlows
	default:
		m.phase = Draining
	}
	if hasSession {
		m.lastSession = now
	}
}

// obstacle says what keeps the pod, or else that it has drained.
func (m *Machine) obstacle(now time.Time, holding []Connection) (reason string, drained bool) {
	o := m.last
	// What a Drain cannot see is given the whole timeout.
	blindForTooLong := !o.Cause.InHook() && now.Sub(m.pickedAt) >= o.Timeout
	switch {
	case o.Balancer == lifecycle.Unconfirmed:
		return "the balancer has not confirmed that it dropped the pod", false
	case o.awaitsBalancer():
		return "the balancer still sends to the pod, until another is ready and that change is applied", false
	case o.Blind && blindForTooLong:
		return "", true
	case len(holding) > 0:
		return Describe(holding), false
	case o.Blind:
		return "this node cannot see the pod's connections", false
	case m.phase != MovingFlows && now.Sub(m.lastSession) < lifecycle.UDPExpiry:
		return "idle UDP flows may still lead to the pod", false
	case m.awaitsProxy(now, o):
		return "a node's proxy has not heard that the pod is going", false
	case o.Stale || !m.arrivalsOver(now):
		return "new connections may still arrive", false
	case now.Sub(m.start) < m.minimum():
		return "the minimum drain time has not passed", false
	}
	return "", true
}

func (m *Machine) arrivalsOver(now time.Time) bool {
	if _, needsSnapshot := snapshotDelay(m.last); needsSnapshot {
		return m.snapshot != nil
	}
	return !now.Before(m.quietAt())
}

// quietAt is when no more connections need be expected, unless one comes first.
func (m *Machine) quietAt() time.Time {
	// A connection that comes after the last packets in flight shows a sender that nobody has asked.
	if landedAt := m.confirmedAt.Add(lifecycle.InFlight); !m.confirmedAt.IsZero() && !m.lastArrival.After(landedAt) {
		return landedAt
	}
	return m.lastArrival.Add(lifecycle.Quiet)
}

func (m *Machine) minimum() time.Duration {
	switch m.last.Cause {
	case Deleted, NodeShutdown:
		return min(m.last.Minimum, m.usualLimit())
	case Restarted:
		return lifecycle.ShutdownNotice
	}
	return 0
}

func (m *Machine) waitsAnyway(now time.Time) bool {
	// Quiet can be established only by looking, so looks resume twice that long before the end.
	end := m.usualLimit()
	if !m.last.awaitsBalancer() {
		end = min(end, m.minimum())
	}
	return now.Sub(m.start)+2*lifecycle.Quiet < end
}

func (m *Machine) wake(now time.Time) time.Duration {
	quiet := m.quietAt()
	if delay, needsSnapshot := snapshotDelay(m.last); needsSnapshot {
		quiet = m.pickedAt.Add(delay)
	}
	limit := m.start.Add(m.usualLimit())
	var soonest time.Duration
	for _, at := range []time.Time{
		quiet, m.start.Add(m.minimum()), m.start.Add(m.goodbyeAnyway()),
		limit.Add(-moveLead), limit.Add(-lastMove), limit, m.start.Add(m.last.Limit()),
	} {
		if left := at.Sub(now); left > 0 && (soonest == 0 || left < soonest) {
			soonest = left
		}
	}
	return soonest
}
