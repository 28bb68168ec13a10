package datapath

import (
	"fmt"
	"net/netip"
	"time"
)

// Protocol is an IP protocol that has ports, by its number.
type Protocol uint8

// The protocols that can be forwarded.
const (
	TCP  Protocol = 6
	UDP  Protocol = 17
	SCTP Protocol = 132
)

// ProtocolNamed is the reverse of String. Any other name means TCP.
func ProtocolNamed(name string) Protocol {
	for _, p := range []Protocol{UDP, SCTP} {
		if p.String() == name {
			return p
		}
	}
	return TCP
}

func (p Protocol) String() string {
	switch p {
	case TCP:
		return "TCP"
	case UDP:
		return "UDP"
	case SCTP:
		return "SCTP"
	}
	return fmt.Sprintf("protocol %d", uint8(p))
}

// Address is what a client dials. An unspecified IP (0.0.0.0 or ::) makes it a
// node port, open on the host's own addresses of that family.
type Address struct {
	IP       netip.Addr
	Port     uint16
	Protocol Protocol
}

// IsNodePort reports whether the address stands for all of the host's.
func (a Address) IsNodePort() bool { return a.IP.IsUnspecified() }

func (a Address) String() string {
	return netip.AddrPortFrom(a.IP, a.Port).String() + "/" + a.Protocol.String()
}

// ServiceKey names a Service.
type ServiceKey struct {
	Namespace, Name string
}

// String must never change: the IDs of pools are derived from it, and clients stay pinned by those across an upgrade.
func (k ServiceKey) String() string { return k.Namespace + "/" + k.Name }

// Service is a set of frontends that change together. The table keeps what it
// is given, so the caller must not modify it afterwards.
type Service struct {
	Frontends []Frontend
	// Exclusive lists addresses that are exclusive for as long as any Service lists them. See Table.SetExclusive.
	Exclusive []netip.Addr
	// Senders are backends that are spared the client's reset, if conntrack cannot place
	// one of their segments. List those that drain too: they have the oldest connections.
	Senders []netip.AddrPort
	// Pings has the exclusive addresses that answer ping, each with the host's own address that answers for it.
	Pings map[netip.Addr]netip.Addr
}

// Guarded has every serving backend as a sender, wherever it is.
func Guarded(frontends []Frontend) Service {
	s := Service{Frontends: frontends}
	for _, f := range frontends {
		s.Senders = append(s.Senders, f.Serving...)
	}
	return s
}

// Welcome is how readily a host takes a new connection that is relayed to it.
type Welcome uint8

// A connection goes to a Willing host only after all have been asked if they are Eager.
const (
	Unwilling Welcome = iota
	Willing
	Eager
)

// Frontend says what happens to connections to one address.
type Frontend struct {
	Address
	// Rank decides between Services that claim one address: the lowest wins,
	// and then the lowest key.
	Rank  uint8
	Route Route
	// Inside, if it has a pool, replaces Route for pods and for the host itself.
	Inside Route
	// Sources, unless nil, are the only clients that are admitted.
	Sources *Sources
	// Serving lists, in order, the backends whose flows are left alone. UDP
	// flows and unanswered connections to any other are forgotten, so that
	// their next packet is balanced afresh.
	Serving []netip.AddrPort
	// Terminating lists those of them that are about to stop. Their UDP flows
	// are forgotten once they have been idle for Config.UDPIdle.
	Terminating []netip.AddrPort
	// Moving lists those of them whose UDP flows are balanced afresh now, while
	// their replies pass for LateReplies. The flows must have somewhere else to go.
	Moving []netip.AddrPort
	// MovesInherited has a new process move, and not forget, the busy UDP flows of backends that are not
	// Serving. It cannot tell one that has gone from one that was draining, as after a change of selector.
	MovesInherited bool
	Welcome        Welcome
	// Resting lists the backends that are not serving. Their open connections go on.
	Resting []netip.AddrPort
	// OnHost lists the backends on this host, whatever their state: one that is not ready still has its connections.
	OnHost []netip.AddrPort
	// Retryable lists the backends whose first refusal of each connection is
	// hidden, so that the client's retransmission is balanced afresh.
	Retryable []netip.AddrPort
	// KeepDeadFlows exempts the frontend from Table.ClearDeadFlows.
	KeepDeadFlows bool
	// ServesInside has a balancer serve pods and the host too, as no proxy knows the address.
	ServesInside bool
	// Counted has a balancer keep its Traffic.
	Counted bool
}

// Traffic is what clients outside have exchanged with a frontend, in the connections
// that this host keeps. It starts again whenever the whole table is loaded.
type Traffic struct {
	Connections    uint64
	Received, Sent Volume
}

// Volume counts whole IP packets, as the kernel has them after it has merged or before it splits any.
type Volume struct{ Packets, Bytes uint64 }

// Plus returns the sum.
func (v Volume) Plus(more Volume) Volume {
	return Volume{v.Packets + more.Packets, v.Bytes + more.Bytes}
}

// LateReplies is how long a backend can still answer a UDP flow that has been moved away from it.
const LateReplies = 5 * time.Second

// Sources is a list of clients. It costs the same however many frontends have it.
type Sources struct {
	// Name identifies the list within its Service.
	Name string
	// Prefixes may overlap. Those of another family than the frontend's admit nobody.
	Prefixes []netip.Prefix
}

// Route sends connections to a pool.
type Route struct {
	Pool *Pool
	// Masquerade lists the clients that appear to backends as this host.
	Masquerade Origins
	// DropIfEmpty stays silent, instead of refusing, when the pool is empty.
	DropIfEmpty bool
}

// Origins is a set of kinds of client.
type Origins uint8

// The kinds of client. Config.Pods says how pods are recognised.
const (
	FromPod Origins = 1 << iota
	FromHost
	FromOutside

	FromAnywhere = FromPod | FromHost | FromOutside
)

// Pool is a set of backends of one address family, picked at random.
type Pool struct {
	// Name identifies the pool within its Service. Clients stay pinned for as
	// long as it does.
	Name     string
	Backends []Backend
	// Affinity, unless zero, sends a client back to its last backend until it
	// has made no connection for this long.
	Affinity time.Duration
	// RefusedPercent of new connections are refused by a balancer, whatever backends there are.
	RefusedPercent int
}

// MaxBackends is the size of the largest pool. Further backends get no traffic.
const MaxBackends = 1 << 15

// Backend is where a connection can go.
type Backend struct {
	netip.AddrPort
	// Local backends may be on this host, and so may be sent their own connections.
	Local bool
	// Copy tells apart the entries of one backend. Each is as likely to be picked as any other.
	Copy uint16
}
