package fake

import (
	"maps"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/evenkeel-lb/evenkeel/internal/datapath"
)

type redirect struct {
	kernel *Kernel
	port   uint16
}

func (k *Kernel) Redirect(port uint16) datapath.Redirect { return redirect{k, port} }

func (r redirect) Set(addresses []netip.Addr) error {
	return r.kernel.write("redirect", func(n *node) error {
		n.redirects[r.port] = slices.Clone(addresses)
		return nil
	})
}

// Describe takes the connection's local address for the one that was dialed. The
// time is now, unless the connection has a method DialedAt that says otherwise.
func (redirect) Describe(conn net.Conn) (datapath.Redirected, error) {
	local, err := netip.ParseAddrPort(conn.LocalAddr().String())
	described := datapath.Redirected{Dialed: local.Addr(), Received: time.Now()}
	if dated, ok := conn.(interface{ DialedAt() time.Time }); ok {
		described.Received = dated.DialedAt()
	}
	return described, err
}

// Redirects reports whether the node's own connections to an address and port would go to loopback.
func (k *Kernel) Redirects(ip netip.Addr, port uint16) bool {
	defer k.lock()()
	return slices.Contains(k.node.redirects[port], ip)
}

type shield struct{ kernel *Kernel }

func (k *Kernel) Shield() datapath.Shield { return shield{k} }

func (s shield) Raise(addresses []netip.Addr, ports []uint16, lasts time.Duration) error {
	if len(ports) == 0 {
		return nil
	}
	return s.kernel.write("shield", func(n *node) error {
		for _, ip := range addresses {
			for _, port := range ports {
				n.shields[netip.AddrPortFrom(ip, port)] = time.Now().Add(lasts)
			}
		}
		return nil
	})
}

func (s shield) Lower(addresses []netip.Addr) error {
	return s.kernel.write("shield", func(n *node) error {
		maps.DeleteFunc(n.shields, func(shielded netip.AddrPort, _ time.Time) bool {
			return slices.Contains(addresses, shielded.Addr())
		})
		return nil
	})
}

// isShielded is false for the node's own packets, which are not forwarded.
func (n *node) isShielded(p Packet, backend netip.AddrPort) bool {
	until := n.shields[netip.AddrPortFrom(backend.Addr(), p.To.Port)]
	return p.To.Protocol == datapath.TCP && p.Interface != "" && time.Now().Before(until)
}

type mover struct{ kernel *Kernel }

func (k *Kernel) NewMover(time.Duration) datapath.Mover { return mover{k} }

func (m mover) Move(backends map[datapath.Address][]netip.AddrPort) error {
	return m.kernel.write("move", func(n *node) error {
		maps.DeleteFunc(n.entries, func(key flowKey, e *entry) bool {
			return slices.Contains(backends[key.dialed], e.flow.Server)
		})
		return nil
	})
}
