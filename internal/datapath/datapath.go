// Package datapath says what a node's kernel should do with connections, and has
// the interfaces through which the agent, the proxy and the hold reach it. It
// knows nothing of Kubernetes, and does no I/O.
//
// Package linux is the real kernel, and package fake is one in memory.
package datapath

import (
	"log/slog"
	"net"
	"net/netip"
	"time"
)

// The names that evenkeel uses in the kernel. A new version adopts what it finds under them.
const (
	// AgentTable and ProxyTable are the nftables tables that forward connections.
	AgentTable = "evenkeel-agent"
	ProxyTable = "evenkeel-proxy"
	// HoldTable has the Redirect, and ShieldTable the Shield.
	HoldTable   = "evenkeel-hold"
	ShieldTable = "evenkeel-shield"
	// TunnelDevice is the Tunnel's interface.
	TunnelDevice = "evenkeel0"
)

// Kernel is one node's. What is written to it stays when the process exits.
type Kernel interface {
	// Abilities tries what not every kernel can do, and leaves no trace.
	Abilities() (Abilities, error)
	// NewTable touches nothing until the table's first Commit.
	NewTable(config Config, log *slog.Logger) Table
	// Exclusives lists the exclusive addresses that the kernel has in a table, whichever process wrote them.
	Exclusives(table string) ([]netip.Addr, error)
	// Traffic reads the counters of a table's Counted frontends. Any goroutine may call it.
	Traffic(table string) (map[Address]Traffic, error)
	// HostPorts lists the ports on which the node's own sockets listen, other than on loopback.
	HostPorts() ([]Port, error)
	// HostAddresses returns the addresses on the node's interfaces.
	HostAddresses() (map[netip.Addr]bool, error)

	// NewTunnel touches nothing until the tunnel's first Ensure. The UDP port is the same on every node.
	NewTunnel(node netip.Addr, port uint16) Tunnel
	// RemoveTunnel deletes the tunnel's device, if there is one.
	RemoveTunnel() error
	// NewOvertaker changes nothing yet. It must come before the tunnel's first Ensure.
	NewOvertaker() Overtaker

	Flows() Flows
	Redirect(port uint16) Redirect
	Shield() Shield
	// NewMover is for a process that has no Table. A flow counts as idle after the given time.
	NewMover(udpIdle time.Duration) Mover
}

// Tunnel is this node's end of the tunnel over which packets are relayed. Only its probes are safe for concurrent use.
type Tunnel interface {
	Prober
	// Ensure makes or mends the device, and returns what a table must know of it. A device
	// that is right is left alone, so that a restart disturbs nothing.
	Ensure() (Balancer, error)
	// Reach lets packets of one family be relayed to a node. It must be repeated after each Ensure.
	Reach(node netip.Addr, ipv6 bool) error
	// Pulse is a sign of life, without which the relay resets no connection. Rules outlast their
	// process, and those that nobody keeps up to date would reset connections on newer nodes.
	Pulse()
	// Close releases the sockets. The device stays.
	Close()
}

// PulseLasts is how long a Pulse counts. It is less than the others wait for an agent that is quiet.
const PulseLasts = time.Second

// Redirect turns the host's own TCP connections to one port of some addresses into connections
// to that port on loopback. As a side effect, the kernel tracks every flow on the host.
type Redirect interface {
	// Set makes these the redirected addresses. It writes only if the kernel differs, so it also
	// serves as the periodic repair, and two processes that want the same can share the table.
	Set(addresses []netip.Addr) error
	// Describe tells of a connection that was accepted on loopback.
	Describe(conn net.Conn) (Redirected, error)
}

// Redirected is what the kernel knows of a redirected connection.
type Redirected struct {
	// Dialed is the address that the client asked for.
	Dialed netip.Addr
	// Received is when its last data came, which may be long before it was accepted.
	Received time.Time
}

// Shield drops the first packet of each TCP connection that any table has translated
// from some port to some address. Conntrack has not kept that choice yet, so the
// client's retransmission is translated afresh.
type Shield interface {
	// Raise shields each address from each port. The kernel lowers it again in time, whatever becomes of the caller.
	Raise(addresses []netip.Addr, ports []uint16, lasts time.Duration) error
	// Lower ends the shields of these addresses early.
	Lower(addresses []netip.Addr) error
}

// Mover does for another process's table what that does for Frontend.Moving.
type Mover interface {
	// Move takes each frontend's UDP flows off these backends. Their next datagrams are balanced afresh.
	Move(backends map[Address][]netip.AddrPort) error
}
