package machine

import (
	"net/netip"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/evenkeel-lb/evenkeel/internal/core/lifecycle"
	"github.com/evenkeel-lb/evenkeel/internal/datapath"
)

const (
	tick    = 100 * time.Millisecond
	timeout = 30 * time.Second
	never   = time.Hour
	sec     = time.Second
)

var noon = time.Date(2030, 1, 1, 12, 0, 0, 0, time.UTC)

func tcp(clientPort uint16, open bool) Connection {
	client := netip.AddrPortFrom(netip.MustParseAddr("192.0.2.7"), clientPort)
	return Connection{Connection: datapath.Connection{ConnectionKey: datapath.ConnectionKey{Client: client, Port: datapath.Port{Protocol: datapath.TCP, Number: 80}}, Open: open}}
}

func watched(c Connection, w datapath.Watched) Connection {
	c.Watched = &w
	return c
}

func keptAlive(busy bool, quiet time.Duration) Connection {
	c := watched(tcp(1, true), datapath.Watched{Protocol: datapath.HTTP1, Busy: busy})
	c.Quiet = quiet
	return c
}

func udp(quiet time.Duration, movesAtOnce bool) Connection {
	c := tcp(1, true)
	c.Port.Protocol, c.Quiet, c.MovesAtOnce = datapath.UDP, max(quiet, 0), movesAtOnce
	return c
}

// arrival is a connection that is new at each tick.
func arrival(at time.Duration, open bool) Connection { return tcp(1000+uint16(at/tick), open) }

// scene changes what is observed of a deleted pod that no balancer picks and that has no connection.
type scene func(at time.Duration, o *Observation)

// play steps through a scene, for a minute at most, and returns each action.
func play(s scene) (actions []Action) {
	m := New(noon)
	for at := time.Duration(0); at <= time.Minute; at += tick {
		o := Observation{Terms: Terms{Timeout: timeout, Goodbye: true}, Balancer: lifecycle.Dropped}
		s(at, &o)
		if actions = append(actions, m.Step(noon.Add(at), o)); actions[len(actions)-1].Phase == Released {
			break
		}
	}
	return actions
}

// first is when an action was first as wanted.
func first(actions []Action, wanted func(Action) bool) time.Duration {
	for i, action := range actions {
		if wanted(action) {
			return time.Duration(i) * tick
		}
	}
	return never
}

func isRelease(a Action) bool { return a.Phase == Released }

func proxiesConfirm(from time.Duration, areAll bool) scene {
	return func(at time.Duration, o *Observation) {
		o.Proxies, o.OnlyOurProxies = lifecycle.ProxyDropped, areAll
		if at < from {
			o.Proxies = lifecycle.ProxyBehind
		}
	}
}

func TestWhenAPodIsReleased(t *testing.T) {
	with := func(o *Observation, connections ...Connection) { o.Connections = connections }
	for name, c := range map[string]struct {
		scene scene
		want  time.Duration
		// undrained is part of the reason, for a pod that is released by its timeout.
		undrained string
	}{
		"idle": {func(time.Duration, *Observation) {}, lifecycle.Quiet, ""},
		"the balancer confirms late": {func(at time.Duration, o *Observation) {
			if at <= 5*sec {
				o.Balancer = lifecycle.Unconfirmed
			}
		}, 5*sec + lifecycle.Quiet, ""},
		"the proxies confirm at once": {proxiesConfirm(0, false), lifecycle.Quiet, ""},
		"a proxy confirms late":       {proxiesConfirm(5*sec+tick, false), 5*sec + lifecycle.Quiet, ""},
		"a proxy never confirms":      {proxiesConfirm(never, false), lifecycle.ProxyPatience - tick + lifecycle.Quiet, ""},
		"only our proxies, at once":   {proxiesConfirm(0, true), tick, ""},
		"only our proxies, one late":  {proxiesConfirm(5*sec, true), 5*sec + tick, ""},
		"only our proxies, and a late balancer": {func(at time.Duration, o *Observation) {
			if proxiesConfirm(0, true)(at, o); at < sec {
				o.Balancer = lifecycle.Unconfirmed
			}
		}, sec + tick, ""},
		"only our proxies, yet connections come": {func(at time.Duration, o *Observation) {
			proxiesConfirm(0, true)(at, o)
			with(o, arrival(min(at, 4*sec), false))
		}, 4*sec + lifecycle.Quiet, ""},
		"a proxy is behind at the timeout": {func(at time.Duration, o *Observation) {
			proxiesConfirm(never, false)(at, o)
			o.Timeout = 5 * sec
		}, 5 * sec, "proxy has not heard"},
		"the only pod, and a proxy is behind": {func(at time.Duration, o *Observation) {
			proxiesConfirm(never, false)(at, o)
			o.Balancer, o.Alone = lifecycle.LastResort, true
		}, lifecycle.Quiet, ""},
		"the balancer never confirms": {func(_ time.Duration, o *Observation) { o.Balancer = lifecycle.Unconfirmed }, timeout, "has not confirmed"},
		"a replacement never comes": {func(_ time.Duration, o *Observation) {
			o.Balancer, o.Replaceable = lifecycle.LastResort, true
		}, timeout, "still sends"},
		"a long request":        {func(at time.Duration, o *Observation) { with(o, tcp(1, at < 10*sec)) }, 10 * sec, ""},
		"an endless connection": {func(_ time.Duration, o *Observation) { with(o, tcp(1, true)) }, timeout, "1 open connections from 192.0.2.7"},
		"a proxy that lags":     {func(at time.Duration, o *Observation) { with(o, arrival(min(at, 4*sec), false)) }, 4*sec + lifecycle.Quiet, ""},
		"a proxy that never lets go": {func(at time.Duration, o *Observation) {
			with(o, arrival(at, false))
		}, timeout, "may still arrive"},
		"kubelet's probes": {func(at time.Duration, o *Observation) {
			probe := arrival(at, false)
			probe.MayBeProbe = true
			with(o, probe)
		}, lifecycle.Quiet, ""},
		"a minimum":              {func(_ time.Duration, o *Observation) { o.Minimum = 20 * sec }, 20 * sec, ""},
		"nothing can be seen":    {func(_ time.Duration, o *Observation) { o.Blind = true }, timeout, "cannot see"},
		"a listing is put off":   {func(at time.Duration, o *Observation) { o.Stale = at < 3*sec }, 3 * sec, ""},
		"a pooled connection":    {func(at time.Duration, o *Observation) { with(o, keptAlive(false, at+sec)) }, lifecycle.Quiet, ""},
		"a slow HTTP response":   {func(at time.Duration, o *Observation) { with(o, keptAlive(true, at)) }, timeout, "1 open"},
		"one that keeps talking": {func(at time.Duration, o *Observation) { with(o, keptAlive(false, at%(2*sec)/2)) }, timeout, "1 open"},
		"one that is pooled during the hold": {func(at time.Duration, o *Observation) {
			with(o, keptAlive(at < 2*sec, max(at-2*sec, 0)))
		}, 2*sec + pooledAfter, ""},
		"a graceful server": {func(at time.Duration, o *Observation) {
			o.Graceful = true
			with(o, tcp(1, true), arrival(min(at, sec), false))
		}, sec + lifecycle.Quiet, ""},

		"a floor, in the pod's own grace": {func(_ time.Duration, o *Observation) { o.OwnGraceTimeout, o.Minimum = 15*sec, 20*sec }, 15 * sec, ""},
		"TLS, in the pod's own grace": {func(_ time.Duration, o *Observation) {
			o.OwnGraceTimeout = 15 * sec
			with(o, tcp(1, true))
		}, 15 * sec, "1 open"},
		"a request, in the pod's own grace": {func(at time.Duration, o *Observation) {
			c := keptAlive(true, at)
			o.OwnGraceTimeout, c.Open = 15*sec, at < 20*sec
			with(o, c)
		}, 20 * sec, ""},

		"the only pod, under short connections": {func(at time.Duration, o *Observation) {
			o.Balancer, o.Alone = lifecycle.LastResort, true
			with(o, arrival(at, true))
		}, lifecycle.Quiet + tick, ""},
		"the only pod, with a long request": {func(at time.Duration, o *Observation) {
			o.Balancer, o.Alone = lifecycle.LastResort, true
			with(o, tcp(1, at < 8*sec), arrival(at, true))
		}, 8 * sec, ""},
		"a replacement that shows late": {func(at time.Duration, o *Observation) {
			if at < 6*sec {
				o.Balancer, o.Alone, o.Replaceable = lifecycle.LastResort, at < sec, at >= sec
			}
			with(o, arrival(min(at, 6*sec), false))
		}, 6*sec + lifecycle.Quiet, ""},

		"DNS, which is moved at once": {func(at time.Duration, o *Observation) { with(o, udp(at, true)) }, movedAfter + tick, ""},
		"a UDP flow that pauses":      {func(at time.Duration, o *Observation) { with(o, udp(at, false)) }, lifecycle.UDPIdle + lifecycle.UDPExpiry, ""},
		"a UDP session that is moved in the end": {func(at time.Duration, o *Observation) {
			c := udp(at-(timeout-moveLead), false)
			// The listing that first shows the move can come late.
			if c.Moved = c.Quiet >= movedAfter; c.Moved {
				c.ID = 1
			}
			with(o, c)
		}, timeout - moveLead + movedAfter + tick, ""},
		"one that nothing moves": {func(_ time.Duration, o *Observation) { with(o, udp(0, false)) }, timeout, "1 open"},

		"an idle restart": {func(_ time.Duration, o *Observation) { o.Cause = Restarted }, lifecycle.ShutdownNotice, ""},
		"a busy restart": {func(_ time.Duration, o *Observation) {
			o.Cause, o.Minimum = Restarted, timeout
			with(o, tcp(1, true))
		}, lifecycle.RestartGrace, "1 open"},
		"a busy eviction": {func(_ time.Duration, o *Observation) {
			o.Cause = Evicted
			with(o, tcp(1, true))
		}, lifecycle.ShutdownLimit, "1 open"},

		"a stall, to which other proxies keep sending": {func(at time.Duration, o *Observation) {
			o.Cause = Stalled
			with(o, tcp(1, at < 5*sec), arrival(at, true))
		}, 5 * sec, ""},
		"a stall, whose client's port comes round again": {func(at time.Duration, o *Observation) {
			o.Cause = Stalled
			with(o, tcp(1, at != 2*sec), tcp(2, at < 5*sec))
		}, 5 * sec, ""},
		"a stall, whose sockets can no longer be read": {func(at time.Duration, o *Observation) {
			c := tcp(1, at < 5*sec)
			if o.Cause, o.BySockets = Stalled, at < 2*sec; !o.BySockets {
				c.ID = 1
			}
			with(o, c)
		}, 5 * sec, ""},
		"a stall that the webhook gives up": {func(at time.Duration, o *Observation) {
			o.Cause, o.Stopped = Stalled, at >= lifecycle.StallLimit
			with(o, tcp(1, !o.Stopped))
		}, lifecycle.StallLimit, "1 open"},
		"a stall that is over before the first look": {func(_ time.Duration, o *Observation) {
			o.Cause, o.Stopped = Stalled, true
			with(o, tcp(1, true))
		}, 0, "1 open"},
		"a leaving node's pod, which has no timeout": {func(_ time.Duration, o *Observation) {
			o.Cause = NodeLeaving
			with(o, tcp(1, true))
		}, never, "1 open"},
		"one that cannot be seen": {func(_ time.Duration, o *Observation) { o.Cause, o.Blind = NodeLeaving, true }, timeout, ""},
	} {
		actions := play(c.scene)
		last := actions[len(actions)-1]
		if got := first(actions, isRelease); got != c.want || last.Drained != (c.undrained == "") || !strings.Contains(last.Reason, c.undrained) {
			t.Errorf("%s: released after %v, want %v; drained is %v, for the reason %q", name, got, c.want, last.Drained, last.Reason)
		}
	}
}

func TestWhenEachActionIsTaken(t *testing.T) {
	type times struct{ withdraw, goodbye, move time.Duration }
	for name, c := range map[string]struct {
		edit func(*Observation)
		want times
	}{
		"a deletion":        {func(*Observation) {}, times{never, sec, never}},
		"goodbyes are off":  {func(o *Observation) { o.Goodbye = false }, times{never, never, never}},
		"no API":            {func(o *Observation) { o.Balancer = lifecycle.Unconfirmed }, times{never, overdue, never}},
		"a last resort":     {func(o *Observation) { o.Balancer, o.Replaceable = lifecycle.LastResort, true }, times{never, timeout - lastGoodbye, never}},
		"a restart":         {func(o *Observation) { o.Cause = Restarted }, times{0, sec, never}},
		"an eviction":       {func(o *Observation) { o.Cause = Evicted }, times{0, sec, never}},
		"a UDP session":     {func(o *Observation) { o.Connections[0] = udp(0, false) }, times{never, sec, timeout - moveLead}},
		"DNS":               {func(o *Observation) { o.Connections[0] = udp(0, true) }, times{never, sec, never}},
		"a stalled session": {func(o *Observation) { o.Cause, o.Connections[0] = Stalled, udp(0, false) }, times{never, sec, lifecycle.StallLimit - moveLead}},
	} {
		actions := play(func(at time.Duration, o *Observation) {
			if o.Connections = []Connection{tcp(1, true)}; at < sec {
				o.Balancer = lifecycle.Unconfirmed
			}
			c.edit(o)
		})
		got := times{
			first(actions, func(a Action) bool { return a.Withdraw }),
			first(actions, func(a Action) bool { return a.SayGoodbye }),
			first(actions, func(a Action) bool { return a.Phase == MovingFlows }),
		}
		if got != c.want {
			t.Errorf("%s: got %+v, want %+v", name, got, c.want)
		}
	}
}

func TestADeletedPodIsNeverReleasedEarlyOrLate(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		moment := func(name string) time.Duration { return time.Duration(rapid.IntRange(0, 400).Draw(t, name)) * tick }
		limit, minimum := moment("timeout"), moment("minimum")
		confirmed, closed, lastArrival, visible := moment("confirmed"), moment("closed"), moment("last arrival"), moment("visible")
		actions := play(func(at time.Duration, o *Observation) {
			o.Timeout, o.Minimum, o.Blind = limit, minimum, at < visible
			o.Connections = []Connection{tcp(1, at < closed), arrival(min(at, lastArrival), false)}
			if at < confirmed {
				o.Balancer = lifecycle.Unconfirmed
			}
		})
		drained := max(min(minimum, limit), closed, visible, max(confirmed-tick, lastArrival)+lifecycle.Quiet)
		if got := first(actions, isRelease); got != min(drained, limit) || actions[len(actions)-1].Drained != (drained <= limit) {
			t.Fatalf("released after %v as %+v, though it had drained after %v", got, actions[len(actions)-1], drained)
		}
	})
}

func TestARestartedHoldHasToSeeTheQuietItself(t *testing.T) {
	m, o := New(noon), Observation{Terms: Terms{Timeout: timeout}, Balancer: lifecycle.Dropped}
	if isRelease(m.Step(noon.Add(10*sec), o)) || !isRelease(m.Step(noon.Add(10*sec+lifecycle.Quiet), o)) {
		t.Error("the quiet period did not begin with its first look")
	}
}

func TestListingsArePutOffOnlyWhileTheyCannotReleaseThePod(t *testing.T) {
	m, open := New(noon), tcp(1, true)
	step := func(at time.Duration, o Observation) Action {
		o.Timeout, o.Connections = timeout, []Connection{open}
		return m.Step(noon.Add(at), o)
	}
	if !step(0, Observation{}).WaitsAnyway || !step(0, Observation{Balancer: lifecycle.Dropped, Terms: Terms{Minimum: 20 * sec}}).WaitsAnyway {
		t.Error("a pod that awaits its balancer, or its minimum, is looked at closely")
	}
	if action := step(sec, Observation{Balancer: lifecycle.Dropped}); action.WaitsAnyway || m.Matters(noon.Add(sec), open) || action.Wake != lifecycle.Quiet-sec {
		t.Errorf("before it is quiet, got %+v", action)
	}
	if !m.Matters(noon.Add(2*sec), open) || m.Matters(noon.Add(2*sec), tcp(1, false)) {
		t.Error("once it is quiet, an open connection must matter, and no other")
	}
}

func TestDescribeNamesTheBusiestPeers(t *testing.T) {
	var connections []Connection
	for _, last := range []byte{9, 1, 2, 3, 9, 4} {
		c := tcp(1, true)
		c.Client = netip.AddrPortFrom(netip.AddrFrom4([4]byte{192, 0, 2, last}), 1)
		connections = append(connections, c)
	}
	if got, want := Describe(connections), "6 open connections from 192.0.2.9 (2), 192.0.2.1 (1), 192.0.2.2 (1) and 2 more peers"; got != want {
		t.Errorf("got %q", got)
	}
}

func TestWhenTheHoldMovesFlowsItself(t *testing.T) {
	moved := udp(0, false)
	moved.Moved = true
	for name, c := range map[string]struct {
		connection   Connection
		timeout      time.Duration
		hasSuccessor bool
		want         time.Duration
	}{
		"a session":                   {udp(0, false), timeout, true, timeout - lastMove},
		"DNS":                         {udp(0, true), timeout, true, timeout - lastMove},
		"a short timeout":             {udp(0, false), lastMove, true, movedAfter},
		"the agent has moved it":      {moved, timeout, true, never},
		"there is no other pod":       {udp(0, false), timeout, false, never},
		"only TCP connections remain": {tcp(1, true), timeout, true, never},
	} {
		actions := play(func(_ time.Duration, o *Observation) {
			o.Balancer = lifecycle.Unconfirmed
			o.Connections, o.Timeout, o.HasSuccessor = []Connection{c.connection}, c.timeout, c.hasSuccessor
		})
		if got := first(actions, func(a Action) bool { return a.MoveOwnFlows }); got != c.want {
			t.Errorf("%s: the flows move after %v, want %v", name, got, c.want)
		}
	}
}
