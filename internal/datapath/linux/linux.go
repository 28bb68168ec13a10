// Package linux is the real kernel. It only joins packages nft, flows, tunnel and overtake into a datapath.Kernel.
package linux

import (
	"log/slog"
	"net/netip"
	"time"

	"github.com/evenkeel-lb/evenkeel/internal/datapath"
	"github.com/evenkeel-lb/evenkeel/internal/datapath/conntrack"
	"github.com/evenkeel-lb/evenkeel/internal/datapath/flows"
	"github.com/evenkeel-lb/evenkeel/internal/datapath/nft"
	"github.com/evenkeel-lb/evenkeel/internal/datapath/overtake"
	"github.com/evenkeel-lb/evenkeel/internal/datapath/tunnel"
)

// Kernel is a network namespace. The zero value is the caller's.
type Kernel struct {
	// NetNS is the descriptor of another namespace. The tunnel, the overtaker and
	// conntrack's settings are always those of the calling thread.
	NetNS int
}

var _ datapath.Kernel = Kernel{}

func (k Kernel) Abilities() (datapath.Abilities, error) { return nft.Abilities(k.NetNS) }

func (k Kernel) NewTable(config datapath.Config, log *slog.Logger) datapath.Table {
	return nft.NewTable(config, k.NetNS, log)
}

func (k Kernel) Exclusives(table string) ([]netip.Addr, error) { return nft.Exclusives(table, k.NetNS) }

func (k Kernel) Traffic(table string) (map[datapath.Address]datapath.Traffic, error) {
	return nft.Traffic(table, k.NetNS)
}

func (k Kernel) HostAddresses() (map[netip.Addr]bool, error) { return nft.HostAddresses(k.NetNS) }

func (Kernel) NewTunnel(node netip.Addr, port uint16) datapath.Tunnel {
	return &tunnel.Tunnel{Node: node, Port: port}
}

func (Kernel) RemoveTunnel() error { return tunnel.Remove() }

func (Kernel) NewOvertaker() datapath.Overtaker { return overtake.New() }

func (k Kernel) Flows() datapath.Flows {
	return flows.Reader{Conntrack: conntrack.Open(k.NetNS), HostAddresses: k.HostAddresses}
}

func (k Kernel) Redirect(port uint16) datapath.Redirect {
	return nft.Redirect{Table: datapath.HoldTable, Port: port, NetNS: k.NetNS}
}

func (k Kernel) Shield() datapath.Shield {
	return nft.Shield{Table: datapath.ShieldTable, NetNS: k.NetNS}
}

func (k Kernel) NewMover(udpIdle time.Duration) datapath.Mover {
	return nft.NewMover(datapath.HoldTable, udpIdle, k.NetNS)
}
