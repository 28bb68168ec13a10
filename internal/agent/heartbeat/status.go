package heartbeat

import (
	"maps"
	"net/netip"
)

// Status is what is known of another node. The values are sent to peers, and
// their order is that of how alive it is.
type Status uint8

// The first three say nothing about the agent: a firewall could explain them.
const (
	Unknown Status = iota
	// Unreachable has never been heard, and its kernel does not answer.
	Unreachable
	// Unheard has never been heard, but its kernel answers.
	Unheard
	// Dead has stopped answering altogether. Unless its heartbeats were blocked, it stays so until
	// its agent is ready, because a kernel that has rebooted answers too, and has no rules.
	Dead
	// Silent has a kernel that still forwards, and an agent that has resigned or long been quiet.
	Silent
	// Paused is Silent for too short a time to act on.
	Paused
	// Up is heard, or has an answering kernel and an agent that gives signs of life by another way.
	Up
)

func (s Status) String() string {
	if s > Up {
		s = Unknown
	}
	return [...]string{"unknown", "unreachable", "unheard", "dead", "silent", "paused", "up"}[s]
}

// Peer is the verdict on one node.
type Peer struct {
	// Agent answers "is its agent alive?". It is the best status that this node or
	// any of its peers has found, so that one broken link moves no address.
	Agent Status
	// Path answers "can this node reach it?". It is this node's own finding, if it has one.
	Path Status
	// Isolated is true if the node has lately been cut off from all its peers.
	Isolated bool
	// Deaf is true if its kernel answers and it has not resigned, but heartbeats do not pass both ways.
	// Blocked is true with it once the agent is known to be alive, or should long have lost its Lease.
	Deaf, Blocked bool
	// Claims has the epoch of each address that it owns. It is nil unless the
	// node has been heard, and must not be modified.
	Claims map[netip.Addr]int64
}

// SameHealth reports whether two verdicts differ in claims at most.
func (p Peer) SameHealth(other Peer) bool {
	return p.Agent == other.Agent && p.Path == other.Path && p.Isolated == other.Isolated &&
		p.Deaf == other.Deaf && p.Blocked == other.Blocked && (p.Claims == nil) == (other.Claims == nil)
}

// Self is what this node says of itself.
type Self struct {
	// Ready is true while its kernel has its rules. Resigned asks others to take its addresses.
	Ready, Resigned bool
	Claims          map[netip.Addr]int64
}

// View is this node's knowledge at one moment.
type View struct {
	Peers    map[netip.Addr]Peer
	Isolated bool
	// Settled is true if every watched peer has been heard, or given up on.
	Settled bool
}

// SameHealth reports whether two views differ in claims at most.
func (v View) SameHealth(other View) bool {
	return v.Isolated == other.Isolated && v.Settled == other.Settled && maps.EqualFunc(v.Peers, other.Peers, Peer.SameHealth)
}

func (v View) equal(other View) bool {
	sameClaims := func(a, b Peer) bool { return maps.Equal(a.Claims, b.Claims) }
	return v.SameHealth(other) && maps.EqualFunc(v.Peers, other.Peers, sameClaims)
}
