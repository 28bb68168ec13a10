//go:build privileged

package nft

import (
	"errors"
	"log/slog"
	"net"
	"net/netip"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/evenkeel-lb/evenkeel/internal/datapath"
	"github.com/evenkeel-lb/evenkeel/internal/datapath/conntrack"
	"github.com/evenkeel-lb/evenkeel/test/netns"
)

var anySource netip.Addr

func isTimeout(err error) bool {
	var timeout net.Error
	return errors.As(err, &timeout) && timeout.Timeout()
}

func TestConnectionsSpreadEvenly(t *testing.T) {
	eachFamily(t, func(t *testing.T, n *network) {
		// Five backends leave the most slots empty in a draw among eight.
		n.apply(n.frontend(datapath.TCP, 0, 1, 2, 3, 4), n.frontend(datapath.UDP, 0, 1, 2, 3, 4))
		for _, p := range []datapath.Protocol{datapath.TCP, datapath.UDP} {
			shares := map[netip.Addr]int{}
			for range 2000 {
				shares[n.ask(n.client, anySource, n.address(p)).server]++
			}
			for i := range backendCount {
				// Seven standard deviations either side of 400.
				if share := shares[n.backend(i).Addr()]; share < 275 || share > 525 {
					t.Errorf("%v: backend %d got %d of 2000", p, i, share)
				}
			}
		}
	})
}

func TestOpenConnectionsOutliveChangesAndRestarts(t *testing.T) {
	eachFamily(t, func(t *testing.T, n *network) {
		n.apply(n.frontend(datapath.TCP, 0))
		conn, err := dial(n.client, anySource, n.address(datapath.TCP), 10*time.Second)
		must(t, err)
		defer conn.Close()
		for _, restart := range []bool{false, true} {
			if restart {
				n.restart(datapath.Config{})
			}
			n.apply(n.frontend(datapath.TCP, 1))
			old, err := exchange(conn, 10*time.Second)
			must(t, err)
			if fresh := n.ask(n.client, anySource, n.address(datapath.TCP)); old.server != n.backend(0).Addr() || fresh.server != n.backend(1).Addr() {
				t.Errorf("restart %v: the open connection reached %v and a new one %v", restart, old.server, fresh.server)
			}
		}
	})
}

func TestNoConnectionFailsWhileThePoolChanges(t *testing.T) {
	n := newNetwork(t, ipv4)
	n.apply(n.frontend(datapath.TCP, 0))
	done := make(chan error, 1)
	go func() {
		var err error
		for i := 0; i < 3000 && err == nil; i++ {
			_, err = try(n.client, anySource, n.address(datapath.TCP), 10*time.Second)
		}
		done <- err
	}()
	pools := [][]int{{0, 1, 2, 3, 4}, {4}, {1, 2}, {0, 3, 4}}
	for i := 0; len(done) == 0; i++ {
		if i%2 == 0 {
			n.table.Reconfigure(datapath.Config{})
		}
		n.apply(n.frontend(datapath.TCP, pools[i%len(pools)]...))
	}
	must(t, <-done)
}

func TestEmptyPoolsRefuseOrDrop(t *testing.T) {
	eachFamily(t, func(t *testing.T, n *network) {
		n.apply(n.frontend(datapath.TCP), n.frontend(datapath.UDP))
		stray := n.address(datapath.TCP)
		stray.Port = 81
		for _, address := range []datapath.Address{n.address(datapath.TCP), n.address(datapath.UDP), stray} {
			if _, err := try(n.client, anySource, address, 10*time.Second); !errors.Is(err, syscall.ECONNREFUSED) {
				t.Errorf("%v: got %v, want a refusal", address, err)
			}
		}
		silent := n.frontend(datapath.TCP)
		silent.Route.DropIfEmpty = true
		n.apply(silent)
		if _, err := try(n.client, anySource, n.address(datapath.TCP), patience); !isTimeout(err) {
			t.Errorf("got %v, want silence", err)
		}
	})
}

func TestOriginsChooseRouteAndMasquerading(t *testing.T) {
	eachFamily(t, func(t *testing.T, n *network) {
		outsider, pod, host := n.family.ip(1, 10), n.backend(4).Addr(), n.family.ip(2, 1)
		for name, pods := range map[string]datapath.PodMatch{
			"range":     {Ranges: []netip.Prefix{n.subnet(2)}},
			"interface": {Interface: "cni0"},
			"prefix":    {InterfacePrefix: "cn"},
		} {
			n.table.Reconfigure(datapath.Config{Pods: pods})
			f := n.frontend(datapath.TCP, 0)
			f.Inside = datapath.Route{Pool: &datapath.Pool{Name: "inside", Backends: []datapath.Backend{n.backend(1)}}, Masquerade: datapath.FromHost}
			n.apply(f)
			if got := n.ask(n.client, outsider, f.Address); got != (answer{n.backend(0).Addr(), outsider}) {
				t.Errorf("%s: from outside: %v", name, got)
			}
			if got := n.ask(n.router, n.family.ip(1, 1), f.Address); got != (answer{n.backend(1).Addr(), host}) {
				t.Errorf("%s: from the host: %v", name, got)
			}
			// The pods share a namespace, so only a masqueraded reply crosses the router.
			f = n.frontend(datapath.TCP, 0)
			f.Inside = datapath.Route{Pool: &datapath.Pool{Name: "inside", Backends: []datapath.Backend{n.backend(1)}}, Masquerade: datapath.FromPod}
			n.apply(f)
			if got := n.ask(n.pods, pod, f.Address); got != (answer{n.backend(1).Addr(), host}) {
				t.Errorf("%s: from a pod: %v", name, got)
			}
		}
	})
}

func TestABackendReachesItself(t *testing.T) {
	eachFamily(t, func(t *testing.T, n *network) {
		n.apply(n.frontend(datapath.TCP, 0))
		if got := n.ask(n.pods, n.backend(0).Addr(), n.address(datapath.TCP)); got.client != n.family.ip(2, 1) {
			t.Errorf("the backend saw %v, want the host", got.client)
		}
	})
}

func TestPacketsMarkedByOthersAreLeftAlone(t *testing.T) {
	n := newNetwork(t, ipv4)
	n.nft("add table ip other; add chain ip other in { type filter hook prerouting priority -150; }; add rule ip other in meta mark set 0x4000")
	n.apply(n.frontend(datapath.TCP, 0))
	if client := n.family.ip(1, 10); n.ask(n.client, client, n.address(datapath.TCP)).client != client {
		t.Error("a packet with only part of our mark was masqueraded")
	}
}

func TestSourcesRestrictClients(t *testing.T) {
	eachFamily(t, func(t *testing.T, n *network) {
		admitted, stranger := n.family.ip(1, 10), n.family.ip(1, 15)
		f := n.frontend(datapath.TCP, 0)
		size := admitted.BitLen()
		f.Sources = only(netip.PrefixFrom(admitted, size), netip.PrefixFrom(admitted, size-1), n.subnet(7))
		n.apply(f)
		n.ask(n.client, admitted, f.Address)
		if _, err := try(n.client, stranger, f.Address, patience); !isTimeout(err) {
			t.Errorf("a stranger got %v, want silence", err)
		}
		f.Sources = only(netip.PrefixFrom(n.family.unspecified(), 0))
		n.apply(f)
		n.ask(n.client, stranger, f.Address)
		f.Sources = only()
		n.apply(f)
		if _, err := try(n.client, admitted, f.Address, patience); !isTimeout(err) {
			t.Errorf("with no range admitted got %v, want silence", err)
		}
	})
}

func TestNodePortsOpenOnChosenAddresses(t *testing.T) {
	eachFamily(t, func(t *testing.T, n *network) {
		f := n.frontend(datapath.TCP, 0)
		f.IP = n.family.unspecified()
		n.apply(f)
		on := func(subnet int) datapath.Address {
			return datapath.Address{IP: n.family.ip(subnet, 1), Port: f.Port, Protocol: datapath.TCP}
		}
		n.ask(n.client, anySource, on(1))
		n.ask(n.client, anySource, on(2))
		n.table.Reconfigure(datapath.Config{NodePortRanges: []netip.Prefix{n.subnet(1)}})
		n.apply(f)
		n.ask(n.client, anySource, on(1))
		if _, err := try(n.client, anySource, on(2), 10*time.Second); !errors.Is(err, syscall.ECONNREFUSED) {
			t.Errorf("outside the ranges got %v, want a refusal", err)
		}
	})
}

func TestAffinitySticksUntilTheBackendLeaves(t *testing.T) {
	eachFamily(t, func(t *testing.T, n *network) {
		apply := func(timeout time.Duration, backends ...int) {
			f := n.frontend(datapath.TCP, backends...)
			f.Route.Pool.Affinity = timeout
			n.apply(f)
		}
		servers := func() map[netip.Addr]bool {
			seen := map[netip.Addr]bool{}
			for range 40 {
				seen[n.ask(n.client, n.family.ip(1, 10), n.address(datapath.TCP)).server] = true
			}
			return seen
		}
		apply(time.Hour, 0)
		servers()
		apply(time.Hour, 0, 1, 2, 3)
		n.restart(datapath.Config{})
		apply(time.Hour, 0, 1, 2, 3)
		if seen := servers(); len(seen) != 1 || !seen[n.backend(0).Addr()] {
			t.Errorf("after growth and a restart the client reached %v", seen)
		}
		apply(2*time.Hour, 1, 2, 3)
		if seen := servers(); len(seen) != 1 || seen[n.backend(0).Addr()] {
			t.Errorf("after its backend left the client reached %v", seen)
		}
		apply(0, 1, 2, 3)
		if seen := servers(); len(seen) < 2 {
			t.Errorf("without affinity the client reached only %v", seen)
		}
	})
}

func TestUDPFlowsFollowServingBackends(t *testing.T) {
	eachFamily(t, func(t *testing.T, n *network) {
		// The flow starts before there is a frontend, so its entry bypasses it.
		_, err := n.table.Commit()
		must(t, err)
		conn, err := dial(n.client, anySource, n.address(datapath.UDP), time.Second)
		must(t, err)
		defer conn.Close()
		reaches := func(i int) func() bool {
			return func() bool {
				got, _ := exchange(conn, 200*time.Millisecond)
				return got.server == n.backend(i).Addr()
			}
		}
		reaches(0)()
		n.apply(n.frontend(datapath.UDP, 0))
		eventually(t, "the early flow is served", reaches(0))

		draining := n.frontend(datapath.UDP, 1)
		draining.Serving = n.frontend(datapath.UDP, 0, 1).Serving
		n.apply(draining)
		_, err = n.table.sweeper.sweep(map[datapath.Address]struct{}{n.address(datapath.UDP): {}}, laterPass)
		must(t, err)
		eventually(t, "the flow is still with its draining backend", reaches(0))

		n.apply(n.frontend(datapath.UDP, 1))
		eventually(t, "the flow has left the departed backend", reaches(1))

		n.restart(datapath.Config{})
		n.apply()
		eventually(t, "the flow of a frontend removed during a restart is forgotten", func() bool {
			flows, err := conntrack.Open(n.router.Fd()).List(conntrack.Query{IPv6: n.family == ipv6, Server: n.backend(1).Addr(), Protocol: uint8(datapath.UDP)})
			return err == nil && len(flows) == 0
		})
	})
}

// beginUnanswered returns once a request's SYN waits for the first backend. The channel gets the request's outcome.
func (n *network) beginUnanswered() <-chan error {
	done := make(chan error)
	go func() {
		_, err := try(n.client, anySource, n.address(datapath.TCP), 20*time.Second)
		done <- err
	}()
	eventually(n.t, "the connection is stuck", func() bool {
		flows, err := conntrack.Open(n.router.Fd()).List(conntrack.Query{Server: n.backend(0).Addr(), Unanswered: true})
		return err == nil && len(flows) == 1
	})
	return done
}

// The test takes the sweeper's steps itself, so that the listing falls inside the handshake.
func TestAHandshakeUnderWaySurvivesItsBackendsLeaving(t *testing.T) {
	n := newNetwork(t, ipv4)
	must(t, n.pods.Command(t.Context(), "nft",
		"add table ip late; add chain ip late out { type filter hook output priority 0; policy drop; }").Run())
	n.apply(n.frontend(datapath.TCP, 0))
	done := n.beginUnanswered()

	address, deleted := n.address(datapath.TCP), 0
	s := newSweeper(newMover("test", primaryZones, n.router.Fd()), slog.New(slog.DiscardHandler))
	s.kept[address] = keptFlows{serving: []netip.AddrPort{n.backend(1).AddrPort}}
	s.observe = func(pass datapath.Sweep) { deleted += pass.Deleted }
	suspects, err := s.sweep(map[datapath.Address]struct{}{address: {}}, laterPass)
	must(t, err)
	must(t, n.pods.Command(t.Context(), "nft", "delete table ip late").Run())
	must(t, <-done)
	must(t, s.deleteIfUnanswered(suspects))
	if len(suspects) != 1 || deleted != 0 {
		t.Errorf("%d entries were suspected and %d deleted, want 1 and 0: the backend answered in between", len(suspects), deleted)
	}
}

func TestAnUnansweredConnectionMovesToALiveBackend(t *testing.T) {
	n := newNetwork(t, ipv4)
	must(t, n.pods.Command(t.Context(), "nft", "add table ip hole; add chain ip hole in { type filter hook input priority 0; };",
		"add rule ip hole in ip daddr", n.backend(0).Addr().String(), "drop").Run())
	n.apply(n.frontend(datapath.TCP, 0))
	done := n.beginUnanswered()
	n.apply(n.frontend(datapath.TCP, 1))
	must(t, <-done)
}

func TestDamageIsRepaired(t *testing.T) {
	n := newNetwork(t, ipv4)
	n.apply(n.frontend(datapath.TCP, 0))
	for _, damage := range []string{
		"flush ruleset",
		"flush map ip test backends",
		"delete element ip test frontends { 10.0.9.1 . tcp . 80 }",
		"insert rule ip test choose drop",
		"add chain ip test block { type filter hook forward priority 0; policy drop; }",
		"add chain ip test prerouting-translated { policy drop; }",
		"add table ip test { flags dormant; }",
	} {
		n.nft(damage)
		eventually(t, "the table is reloaded after: "+damage, func() bool {
			select {
			case <-n.table.Attention():
				outcome, err := n.table.Commit()
				return err == nil && outcome == datapath.Loaded
			default:
				return false
			}
		})
		n.ask(n.client, anySource, n.address(datapath.TCP))
	}
}

func TestOurOwnChangesAndOtherTablesAreNoDamage(t *testing.T) {
	n := newNetwork(t, ipv4)
	n.apply(n.frontend(datapath.TCP, 0))
	n.apply(n.frontend(datapath.TCP, 1))
	n.nft("add table ip other")
	n.table.auditDue.Store(true)
	if outcome, err := n.table.Commit(); outcome != datapath.Unchanged || err != nil {
		t.Errorf("got outcome %v, error %v", outcome, err)
	}
}

// kube-proxy and operators read the whole ruleset with nft, so it must be able to.
func TestNftCanListTheRuleset(t *testing.T) {
	eachFamily(t, func(t *testing.T, n *network) {
		n.restart(datapath.Config{Pods: datapath.PodMatch{Ranges: []netip.Prefix{n.subnet(2)}, Interface: "cni0"}})
		f := n.frontend(datapath.TCP, 0, 1)
		f.Sources, f.Route.Pool.Affinity = only(n.subnet(1)), time.Hour
		n.apply(f)
		n.ask(n.client, anySource, f.Address)
		for _, listing := range []string{n.nft("list", "ruleset"), n.nft("--json", "list", "ruleset")} {
			if !strings.Contains(listing, n.backend(1).Addr().String()) {
				t.Errorf("the listing lacks a backend:\n%s", listing)
			}
		}
		must(t, Remove("test", n.router.Fd()))
		if left := n.nft("list", "ruleset"); left != "" {
			t.Errorf("left after removal:\n%s", left)
		}
	})
}

func TestRedirectNamesTheDialedAddress(t *testing.T) {
	eachFamily(t, func(t *testing.T, n *network) {
		const port = 19737
		listener, err := n.router.Listen("tcp", choose(n.family, "127.0.0.1:19737", "[::1]:19737"))
		must(t, err)
		defer listener.Close()
		redirect := Redirect{Table: "hold", Port: port, NetNS: n.router.Fd()}
		pod := datapath.Address{IP: n.backend(0).Addr(), Port: port, Protocol: datapath.TCP}
		refused := func(from *netns.Namespace) {
			t.Helper()
			if _, err := try(from, anySource, pod, 10*time.Second); !errors.Is(err, syscall.ECONNREFUSED) {
				t.Errorf("got %v, want the pod's own refusal", err)
			}
		}

		must(t, redirect.Set([]netip.Addr{pod.IP}))
		n.nft("flush", "chain", choose(n.family, "ip", "ip6"), "hold", "output")
		must(t, redirect.Set([]netip.Addr{pod.IP}))
		conn, err := dial(n.router, anySource, pod, 10*time.Second)
		must(t, err)
		defer conn.Close()
		accepted, err := listener.Accept()
		must(t, err)
		defer accepted.Close()
		if got, err := redirect.Describe(accepted); got.Dialed != pod.IP || err != nil {
			t.Errorf("got %v, %v", got, err)
		}
		refused(n.client)
		must(t, redirect.Set(nil))
		refused(n.router)
	})
}
