package dataplane

import (
	"net"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/evenkeel-lb/evenkeel/internal/conntrack"
)

func TestOnlyUDPBackendsInNoPoolAreDraining(t *testing.T) {
	a, b := netip.MustParseAddrPort("10.0.0.1:53"), netip.MustParseAddrPort("10.0.0.2:53")
	onlyA := Route{Pool: &Pool{Backends: []Backend{{AddrPort: a}}}}
	for name, c := range map[string]struct {
		frontend Frontend
		want     []netip.AddrPort
	}{
		"no pool":           {Frontend{Address: Address{Protocol: UDP}}, []netip.AddrPort{a, b}},
		"a last resort":     {Frontend{Address: Address{Protocol: UDP}, Route: onlyA}, []netip.AddrPort{b}},
		"one for pods only": {Frontend{Address: Address{Protocol: UDP}, Inside: onlyA}, []netip.AddrPort{b}},
		"TCP":               {Frontend{Address: Address{Protocol: TCP}}, nil},
	} {
		c.frontend.Terminating = []netip.AddrPort{a, b}
		if got := draining(&c.frontend); !slices.Equal(got, c.want) {
			t.Errorf("%s: got %v, want %v", name, got, c.want)
		}
	}
}

func TestADrainingBackendLosesItsIdleUDPFlowsAndKeepsItsBusyOnes(t *testing.T) {
	eachFamily(t, func(t *testing.T, n *network) {
		n.restart(Config{UDPIdle: 3 * time.Second})
		reaches := func(conn net.Conn, backend int) {
			t.Helper()
			if got, err := exchange(conn, 5*time.Second); got.server != n.backend(backend).Addr() {
				t.Fatalf("%v reached %v, not backend %d: %v", conn.LocalAddr(), got.server, backend, err)
			}
		}
		open := func(backend int) net.Conn {
			n.apply(Frontend{Address: n.address(UDP), Route: n.frontend(UDP, backend).Route, Serving: n.frontend(UDP, 0, 1, 2).Serving})
			conn, err := dial(n.client, anySource, n.address(UDP), time.Second)
			must(t, err)
			t.Cleanup(func() { conn.Close() })
			reaches(conn, backend)
			return conn
		}
		staying, busy, idle := open(1), open(0), open(0)

		f := n.frontend(UDP, 2)
		f.Serving, f.Terminating = n.frontend(UDP, 0, 1, 2).Serving, n.frontend(UDP, 0).Serving
		n.apply(f)
		eventually(t, "the idle flow is forgotten", func() bool {
			reaches(busy, 0)
			_, exists, err := conntrack.Open(n.router.Fd()).Find(uint8(UDP), netip.MustParseAddrPort(idle.LocalAddr().String()), netip.AddrPortFrom(f.IP, f.Port))
			must(t, err)
			return !exists
		})
		reaches(idle, 2)
		reaches(busy, 0)
		reaches(staying, 1)

		eventually(t, "the passes end with the last flow", func() bool {
			n.table.expirer.mu.Lock()
			defer n.table.expirer.mu.Unlock()
			return len(n.table.expirer.watched) == 0
		})
	})
}

func TestADatagramRenewsAShortenedFlow(t *testing.T) {
	n := newNetwork(t, ipv4)
	n.apply(n.frontend(UDP, 0))
	conn, err := dial(n.client, anySource, n.address(UDP), time.Second)
	must(t, err)
	defer conn.Close()
	table := conntrack.Open(n.router.Fd())
	flow := func() conntrack.Flow {
		flows, err := table.List(conntrack.Query{Server: n.backend(0).Addr()})
		if err != nil || len(flows) != 1 {
			t.Fatalf("got %v, %v", flows, err)
		}
		return flows[0]
	}
	_, err = exchange(conn, 5*time.Second)
	must(t, err)
	const left = 10 * time.Second
	must(t, table.Shorten([]conntrack.Flow{flow()}, left))
	before := flow()
	_, err = exchange(conn, 5*time.Second)
	must(t, err)
	if after := flow(); before.Expires > left || after.Expires <= left || after.ID != before.ID {
		t.Errorf("shortened: %+v; after a datagram: %+v", before, after)
	}
}
