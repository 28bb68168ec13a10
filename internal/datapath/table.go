package datapath

import (
	"context"
	"net/netip"
	"time"

	"github.com/evenkeel-lb/evenkeel/internal/core/relay"
)

// Table is one process's forwarding rules. The Set methods describe what is wanted, and Commit
// makes it so. All methods are for one goroutine, except Run, which needs another.
//
// Only the first packet of a connection meets the rules, and conntrack carries the
// rest. So no change to a table, and no restart, disturbs an open connection.
//
// The first Commit replaces all that an earlier process left, so everything must have been set by then.
type Table interface {
	// SetService replaces a Service. The zero Service removes it.
	SetService(key ServiceKey, service Service)
	// SetExclusive has an address refuse whatever matches no frontend, which would otherwise bounce
	// between this host and its router. Routes, unless nil, pass on what this host does not know.
	SetExclusive(ip netip.Addr, routes *relay.Routes)
	// RemoveExclusive undoes SetExclusive.
	RemoveExclusive(ip netip.Addr)
	// SetPeer lets a node send through the tunnel from this address. The zero address removes the node.
	SetPeer(node string, ip netip.Addr)
	// SetIngress replaces the Ingress.
	SetIngress(ingress Ingress)
	// Reconfigure changes Pods, NodePortRanges and Balancer, and ignores the other fields.
	Reconfigure(config Config)

	// Commit applies what was set, all at once. When it returns nil, no new connection
	// goes to a backend that has left, unless its Service was Refused. After an error the
	// kernel has the old state or the new, and Commit should be called again.
	Commit() (Outcome, error)
	// Refused reports whether the last Commit left out a Service's change, because the
	// kernel had no room for it. It is tried again at each audit.
	Refused(key ServiceKey) bool
	// Present reports, after a Commit has failed, whether the kernel still has the rules of the last that succeeded.
	Present() bool
	// Attention delivers a value when Commit should be called although nothing was set:
	// at each AuditInterval, and when something else has changed the rules.
	Attention() <-chan struct{}

	// Refusals lists the Retryable backends that have just refused a connection. It is empty while commits fail.
	Refusals() map[netip.Addr]bool
	// ClearDeadFlows deletes, and counts, the conntrack entries of connections that died with their backend
	// and have just stood in a new connection's way. A balancer must call it several times a second.
	ClearDeadFlows() (int, error)

	// OnSweep sets a function that is told of each pass over conntrack. It must be called before Run.
	OnSweep(observe func(Sweep))
	// Run clears stale flows and schedules audits until the context ends.
	Run(ctx context.Context) error
	// Close releases the table's sockets. The rules stay.
	Close()
}

// AuditInterval bounds how long damage to a table lasts if its notification was lost.
const AuditInterval = 10 * time.Second

// Ingress says where a balancer takes packets from.
type Ingress struct {
	// Uplinks name the interfaces on which clients arrive.
	Uplinks []string
	// Peers may send through the tunnel, as well as those of SetPeer.
	Peers []netip.Addr
	// Aggregates are the blocks that routers may send here. What is for an unused address of one
	// is dropped, as it would bounce between this host and its router.
	Aggregates []netip.Prefix
}

// Outcome says what a Commit had to do.
type Outcome uint8

// The outcomes of a Commit.
const (
	Unchanged Outcome = iota
	// Updated means that only the difference was written.
	Updated
	// Loaded means that the whole table was written.
	Loaded
)

// Sweep describes one pass over the flows of one family and protocol.
type Sweep struct {
	IPv6    bool
	Deleted int
	Took    time.Duration
}

// Config is the part of a table that no Service changes.
type Config struct {
	// Table names the nftables table, in both families.
	Table string
	// Priority orders the table among those that translate destinations. The
	// lowest goes first; kube-proxy has -100.
	Priority int32
	// Secondary gives pools other IDs than a table without it. Two tables on one
	// host must differ in it, as each sees the IDs that the other puts on packets.
	Secondary bool
	// MasqueradeMark is set on a connection's first packet to ask for
	// masquerading. Every packet that has all its bits is masqueraded, whoever
	// set them.
	MasqueradeMark uint32
	Pods           PodMatch
	// NodePortRanges, unless nil, limit the addresses that have node ports.
	// Loopback addresses never do.
	NodePortRanges []netip.Prefix
	// Balancer, unless nil, serves only what arrives on an uplink, and leaves pods and
	// the host to the node's proxy. Relaying, peers and the Ingress need it.
	Balancer *Balancer
	// UDPIdle is at least two seconds. See Frontend.Terminating.
	UDPIdle time.Duration
}

// Balancer describes the tunnel to the other hosts. The zero value has none.
type Balancer struct {
	Tunnel      string
	TunnelIndex int
	TunnelMAC   [6]byte
	TunnelPort  uint16
	// TunnelMTU is the largest packet that crosses it without fragments.
	TunnelMTU int
	// ReplyPort is the UDP port on which the Prober hears what other hosts send directly.
	ReplyPort uint16
	// Copier moves packets into the tunnel.
	Copier Copier
	// InsistsOnTracking is for a pod network that hides packets from conntrack. It takes conntrack's zones and marks.
	InsistsOnTracking bool
	// Counts adds the rules that keep the Traffic of Counted frontends.
	Counts bool
}

// PodMatch recognises packets from pods. The zero value matches none.
type PodMatch struct {
	Ranges          []netip.Prefix
	Interface       string
	InterfacePrefix string
}
