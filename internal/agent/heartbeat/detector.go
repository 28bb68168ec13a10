package heartbeat

import (
	"maps"
	"net/netip"
	"time"
)

// Time is counted in ticks that this process has seen. One that is starved of
// CPU thus never mistakes its own silence for another's.
const (
	tick = 50 * time.Millisecond

	// Every peer gets a heartbeat in each beatEvery.
	beatEvery = 2
	// After suspectAfter without a heartbeat the peer's kernel is asked, and
	// after deadAfter without any answer the peer is dead.
	suspectAfter = 4
	deadAfter    = 12
	// A node that owns an address sends a heartbeat in every tick, and is given these shorter times.
	hurriedSuspectAfter = 2
	hurriedDeadAfter    = 4
	// blockedAfter outlasts the Lease of an agent that has crashed.
	blockedAfter = 700
	// silentAfter outlasts a starved agent, and ends before neighbours give up on ARP.
	silentAfter = 50
	// freshFor bounds the age of an echo, and how long an unwatched peer is kept.
	freshFor = 40
	// isolatedFor is how long a node says so after it has lost all its peers.
	isolatedFor = 100
)

// detector is the protocol, without I/O or clock.
type detector struct {
	address  netip.Addr
	now      stamp
	sequence uint64
	self     Self
	state    state
	// version is that of state.
	version uint64
	// isolatedUntil is a tick.
	isolatedUntil uint64
	peers         map[netip.Addr]*peer
}

type peer struct {
	// watched is true if this node needs to know about the peer. One that is not
	// is kept for as long as it asks for heartbeats.
	watched bool
	// dead lasts until the peer's kernel answers. With mustBeReady it lasts until its agent is ready, whatever answers meanwhile.
	dead, mustBeReady bool

	// These are ticks, and all but the first are zero for never.
	since     uint64 // it became known
	wantedAt  uint64 // it last asked for heartbeats
	heardAt   uint64 // its last heartbeat came
	readyAt   uint64 // the last one came that said it was ready
	kernelAt  uint64 // its kernel last answered
	vouchedAt uint64 // its agent last gave a sign of life by another way

	// last is the header of its last heartbeat.
	last header
	// formerSession is that of its process before the present one, whose datagrams are ignored.
	formerSession uint64
	state         state
	// version is that of state.
	version uint64
}

func newDetector(address netip.Addr, session uint64) *detector {
	// Starting late makes a time of zero long ago.
	return &detector{address: address, now: stamp{session, 1000}, version: 1, peers: map[netip.Addr]*peer{}}
}

func (d *detector) age(of uint64) uint64 { return d.now.Tick - of }

func (d *detector) peer(address netip.Addr) *peer {
	if d.peers[address] == nil {
		d.peers[address] = &peer{since: d.now.Tick}
	}
	return d.peers[address]
}

func (d *detector) watch(addresses map[netip.Addr]bool) {
	for address, p := range d.peers {
		p.watched = addresses[address]
	}
	for address := range addresses {
		if address != d.address {
			d.peer(address).watched = true
		}
	}
}

func (d *detector) status(p *peer) Status {
	switch quiet := d.age(p.heardAt); {
	case p.dead:
		return Dead
	case d.isVouchedFor(p):
		return Up
	case p.heardAt == 0 && d.age(p.since) < deadAfter:
		return Unknown
	case p.heardAt == 0 && d.age(p.kernelAt) < deadAfter:
		return Unheard
	case p.heardAt == 0:
		return Unreachable
	case p.last.Flags&flagResigned != 0 || d.age(max(p.readyAt, p.since)) >= silentAfter:
		return Silent
	case p.last.Flags&flagReady == 0 || quiet >= deadAfter:
		return Paused
	}
	return Up
}

// advance returns the peers whose kernels should be asked, and the heartbeats that are due.
func (d *detector) advance() (suspects []netip.Addr, beats []message) {
	d.now.Tick++
	anyAlive, anyDead := false, false
	for address, p := range d.peers {
		if !p.watched && d.age(p.wantedAt) > freshFor {
			delete(d.peers, address)
			continue
		}
		hasEverAnswered := max(p.heardAt, p.kernelAt) != 0
		if _, limit := d.patience(p); hasEverAnswered && !p.dead && d.age(max(p.heardAt, p.kernelAt)) >= limit {
			// Where heartbeats are blocked, none will ever say that it is ready.
			p.dead, p.mustBeReady = true, d.age(p.heardAt) < blockedAfter
		}
		anyAlive = anyAlive || d.status(p) >= Silent
		anyDead = anyDead || p.dead
		if d.shouldAskKernel(p) {
			suspects = append(suspects, address)
		}
	}
	if anyDead && !anyAlive {
		d.isolatedUntil = d.now.Tick + isolatedFor
	}
	if d.updateState() || d.isHurried() || d.now.Tick%beatEvery == 0 {
		beats = d.beats()
	}
	return suspects, beats
}

// isHurried is true while others would have to take an address from this node.
func (d *detector) isHurried() bool { return len(d.self.Claims) > 0 }

// patience is how long a peer may give no sign before its kernel is asked, and before it is dead.
func (d *detector) patience(p *peer) (suspect, dead uint64) {
	if p.last.Flags&flagHurried != 0 && d.isHeard(p) {
		return hurriedSuspectAfter, hurriedDeadAfter
	}
	return suspectAfter, deadAfter
}

// shouldAskKernel is true in every tick until a quiet peer would count as dead, and then once for each heartbeat.
func (d *detector) shouldAskKernel(p *peer) bool {
	if p.dead {
		mayReturn := !p.mustBeReady || d.age(p.vouchedAt) < silentAfter
		return mayReturn && d.now.Tick%deadAfter == 0
	}
	suspect, dead := d.patience(p)
	quiet := d.age(max(p.heardAt, p.since))
	return quiet >= suspect && (quiet < dead || d.isHeard(p) || d.now.Tick%beatEvery == 0)
}

func (d *detector) isIsolated() bool { return d.now.Tick < d.isolatedUntil }

// isHeard reports whether the peer's heartbeats are still coming.
func (d *detector) isHeard(p *peer) bool { return d.age(p.heardAt) < deadAfter }

// updateState reports whether the state has changed.
func (d *detector) updateState() bool {
	opinions := make(map[netip.Addr]Status, len(d.peers))
	for address, p := range d.peers {
		opinions[address] = d.status(p)
	}
	if maps.Equal(opinions, d.state.opinions) && maps.Equal(d.self.Claims, d.state.claims) {
		return false
	}
	d.state = state{claims: d.self.Claims, opinions: opinions}
	d.version++
	return true
}

func (d *detector) beats() []message {
	var beats []message
	for address, p := range d.peers {
		beats = append(beats, d.beatsTo(address, p)...)
	}
	return beats
}

// beatsTo sends the state apart, so that losing its fragments costs no heartbeat.
func (d *detector) beatsTo(address netip.Addr, p *peer) []message {
	beats := []message{d.message(address, p.last.Stamp, p, 0)}
	if d.isHeard(p) && p.last.Has != d.version {
		beats = append(beats, d.message(address, p.last.Stamp, p, flagState))
	}
	return beats
}

func (d *detector) message(to netip.Addr, echo stamp, p *peer, flags uint8) message {
	if p.watched {
		flags |= flagWatching
	}
	if d.self.Ready {
		flags |= flagReady
	}
	if d.self.Resigned {
		flags |= flagResigned
	}
	if d.isHurried() {
		flags |= flagHurried
	}
	if d.isIsolated() {
		flags |= flagIsolated
	}
	d.sequence++
	m := message{state: d.state, header: header{
		Flags: flags, From: d.address.As16(), To: to.As16(),
		Stamp: d.now, Sequence: d.sequence, Echo: echo, StateVersion: d.version,
	}}
	if echo.Session == p.last.Stamp.Session {
		m.Has = p.version
	}
	return m
}

// receive takes an authentic message, and returns any replies.
func (d *detector) receive(m message) []message {
	from := netip.AddrFrom16(m.From).Unmap()
	if m.To != d.address.As16() || from == d.address {
		return nil
	}
	p := d.peers[from]
	if p == nil {
		p = &peer{since: d.now.Tick}
	}
	isNewSession := m.Stamp.Session != p.last.Stamp.Session
	isOutOfOrder := !isNewSession && m.Sequence <= p.last.Sequence
	if isOutOfOrder || m.Stamp.Session == p.formerSession {
		return nil
	}
	// It may be a replay. If not, the sender can prove that by echoing this reply.
	if m.Echo.Session != d.now.Session || d.age(m.Echo.Tick) > freshFor {
		return []message{d.message(from, m.Stamp, p, 0)}
	}

	d.peers[from] = p
	if isNewSession {
		p.formerSession, p.version = p.last.Stamp.Session, 0
	}
	hasReturned := isNewSession || !d.isHeard(p)
	p.last, p.heardAt = m.header, d.now.Tick
	if m.Flags&flagWatching != 0 {
		p.wantedAt = d.now.Tick
	}
	if m.Flags&flagState != 0 {
		p.state, p.version = m.state, m.StateVersion
	}
	if m.Flags&flagReady != 0 {
		p.readyAt, p.dead = d.now.Tick, false
	}
	if hasReturned {
		return d.beatsTo(from, p)
	}
	return nil
}

func (d *detector) kernelAnswered(address netip.Addr) {
	if p := d.peers[address]; p != nil {
		p.kernelAt = d.now.Tick
		p.dead = p.dead && p.mustBeReady && d.age(p.vouchedAt) >= silentAfter
	}
}

// vouch notes a sign of life that has come by another way than heartbeats.
func (d *detector) vouch(address netip.Addr) {
	if p := d.peers[address]; p != nil {
		p.vouchedAt = d.now.Tick
	}
}

// isVouchedFor needs the kernel's word too: a node that is cut off from the network may still reach the API server.
func (d *detector) isVouchedFor(p *peer) bool {
	return !d.isHeard(p) && d.age(p.vouchedAt) < silentAfter && d.age(p.kernelAt) < deadAfter
}

// isDeaf is also true of a peer that is heard, but has long stopped echoing this node.
func (d *detector) isDeaf(p *peer) bool {
	if p.dead || p.last.Flags&flagResigned != 0 && d.age(p.vouchedAt) >= silentAfter {
		return false
	}
	if d.isHeard(p) {
		return d.age(p.last.Echo.Tick) >= deadAfter+beatEvery
	}
	return d.age(p.since) >= deadAfter && d.age(p.kernelAt) < deadAfter
}

func (d *detector) view() View {
	v := View{Peers: d.peersOpinions(), Isolated: d.isIsolated(), Settled: true}
	for address, p := range d.peers {
		own, others := d.status(p), v.Peers[address].Agent
		verdict := Peer{Agent: max(own, others), Path: own, Isolated: p.last.Flags&flagIsolated != 0, Claims: p.state.claims}
		verdict.Deaf = d.isDeaf(p)
		verdict.Blocked = verdict.Deaf && (d.isVouchedFor(p) || d.age(max(p.heardAt, p.since)) >= blockedAfter)
		if d.isVouchedFor(p) {
			// Its report is newer than what was last heard.
			verdict.Isolated, verdict.Claims = false, nil
		}
		// A kernel that answers for a node that others know to be dead has rebooted, and has no rules.
		if own == Unknown || own == Unheard && others == Dead {
			verdict.Path = others
		}
		v.Peers[address] = verdict
		awaitsState := own >= Paused && d.isHeard(p) && p.version == 0
		if p.watched && (own == Unknown || awaitsState) {
			v.Settled = false
		}
	}
	return v
}

// peersOpinions has the best that any peer which is heard says of each other node.
func (d *detector) peersOpinions() map[netip.Addr]Peer {
	opinions := make(map[netip.Addr]Peer, len(d.peers))
	for _, p := range d.peers {
		if !d.isHeard(p) {
			continue
		}
		for address, opinion := range p.state.opinions {
			// A later release may have statuses that this one does not know.
			if address != d.address && opinion <= Up {
				best := max(opinions[address].Agent, opinion)
				opinions[address] = Peer{Agent: best, Path: best}
			}
		}
	}
	return opinions
}
