package datapath_test

import (
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/evenkeel-lb/evenkeel/internal/core/relay"
	"github.com/evenkeel-lb/evenkeel/internal/datapath"
)

// This file has what every datapath.Kernel must do. It runs on the fake in
// fake_test.go, and with real packets in linux_test.go.

// cluster is a client, and three nodes with two pods each. Every pod serves TCP and UDP on podPort.
type cluster interface {
	kernel(node int) datapath.Kernel
	// on calls a function as a process on the node would.
	on(node int, f func() error) error
	// connect opens a connection from the client that enters at a node. Silence for
	// as long as patience counts as a drop. The connection is nil unless a pod answers.
	connect(node int, to datapath.Address, patience time.Duration) (connection, result)
	// redirects reports whether the node's own connection to an address ends on its loopback.
	redirects(node int, to netip.AddrPort) bool
	// flush deletes the node's whole ruleset.
	flush(node int)
}

type connection interface {
	// send returns the pod that answers a packet which enters at a node, or the zero address.
	send(node int, patience time.Duration) netip.AddrPort
	close()
}

// result is what the client finds. The zero result is silence.
type result struct {
	refused     bool
	backend     netip.AddrPort
	masqueraded bool
}

func (r result) String() string {
	return fmt.Sprintf("(refused %v, backend %v, masqueraded %v)", r.refused, r.backend, r.masqueraded)
}

const (
	nodeCount = 3
	podPort   = 8080
	uplink    = "eth0"
	// An answer is waited for patiently, and silence briefly.
	patiently = 10 * time.Second
	briefly   = 400 * time.Millisecond
)

// plan numbers the hosts of one family.
type plan struct{ ipv6 bool }

func (p plan) ip(subnet, host int) netip.Addr {
	if p.ipv6 {
		return netip.MustParseAddr(fmt.Sprintf("fd00:%d::%d", subnet, host))
	}
	return netip.MustParseAddr(fmt.Sprintf("10.0.%d.%d", subnet, host))
}

func (p plan) client() netip.Addr    { return p.ip(1, 2) }
func (p plan) node(i int) netip.Addr { return p.ip(10+i, 2) }
func (p plan) virtual() netip.Addr   { return p.ip(99, 1) }

func (p plan) pod(node, i int) netip.AddrPort {
	return netip.AddrPortFrom(p.ip(20+node, 2+i), podPort)
}

// scene is one test's cluster.
type scene struct {
	*testing.T
	cluster
	plan
	web, dns datapath.Address
}

func runContract(t *testing.T, newCluster func(*testing.T, plan) cluster) {
	for name, test := range map[string]func(scene){
		"a frontend forwards, refuses or drops":         frontendsForwardRefuseOrDrop,
		"only a commit changes the kernel":              onlyACommitChangesTheKernel,
		"a restart replaces rules and keeps flows":      aRestartReplacesRulesAndKeepsFlows,
		"the lowest rank and then the lowest key wins":  theLowestRankAndKeyWins,
		"sources restrict clients":                      sourcesRestrictClients,
		"a client stays with its backend":               aClientStaysWithItsBackend,
		"UDP flows follow the serving backends":         udpFlowsFollowServingBackends,
		"a mover takes another table's flows":           aMoverTakesAnotherTablesFlows,
		"a flushed table is loaded again":               aFlushedTableIsLoadedAgain,
		"the relay finds new and old connections' node": theRelayFindsTheRightNode,
		"flows show open connections":                   flowsShowOpenConnections,
		"a shield turns new connections away":           aShieldTurnsNewConnectionsAway,
		"a redirect takes only its addresses":           aRedirectTakesOnlyItsAddresses,
	} {
		for family, p := range map[string]plan{"IPv4": {}, "IPv6": {ipv6: true}} {
			t.Run(name+"/"+family, func(t *testing.T) {
				t.Parallel()
				test(scene{
					T: t, cluster: newCluster(t, p), plan: p,
					web: datapath.Address{IP: p.virtual(), Port: 80, Protocol: datapath.TCP},
					dns: datapath.Address{IP: p.virtual(), Port: 53, Protocol: datapath.UDP},
				})
			})
		}
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// start runs a process's table on a node. The virtual address is exclusive.
func (s scene) start(node int, balancer *datapath.Balancer) datapath.Table {
	config := datapath.Config{Table: "test", Priority: -110, MasqueradeMark: 1, UDPIdle: 5 * time.Second, Balancer: balancer}
	table := s.kernel(node).NewTable(config, slog.New(slog.DiscardHandler))
	var running sync.WaitGroup
	running.Go(func() { _ = table.Run(s.Context()) })
	s.Cleanup(func() { running.Wait(); table.Close() })
	table.SetExclusive(s.virtual(), nil)
	return table
}

func (s scene) commit(table datapath.Table) datapath.Outcome {
	s.Helper()
	outcome, err := table.Commit()
	must(s.T, err)
	return outcome
}

func (s scene) apply(table datapath.Table, name string, frontends ...datapath.Frontend) datapath.Outcome {
	s.Helper()
	table.SetService(datapath.ServiceKey{Namespace: "shop", Name: name}, datapath.Service{Frontends: frontends})
	return s.commit(table)
}

func frontend(address datapath.Address, backends ...netip.AddrPort) datapath.Frontend {
	f := datapath.Frontend{Address: address, Serving: backends}
	f.Route.Pool = &datapath.Pool{Name: address.String()}
	for _, b := range backends {
		f.Route.Pool.Backends = append(f.Route.Pool.Backends, datapath.Backend{AddrPort: b})
	}
	return f
}

func (s scene) want(node int, to datapath.Address, want result) connection {
	s.Helper()
	patience := patiently
	if want == (result{}) {
		patience = briefly
	}
	conn, got := s.connect(node, to, patience)
	if got != want {
		s.Fatalf("a connection to %v gets %+v, want %+v", to, got, want)
	}
	return conn
}

func (s scene) wantStillOn(conn connection, node int, backend netip.AddrPort) {
	s.Helper()
	if got := conn.send(node, patiently); got != backend {
		s.Fatalf("an open connection reaches %v, want %v", got, backend)
	}
}

func (s scene) eventually(what string, holds func() bool) {
	s.Helper()
	for deadline := time.Now().Add(patiently); !holds(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			s.Fatalf("timed out waiting until %s", what)
		}
	}
}

func (s scene) reached(times int) map[netip.AddrPort]bool {
	backends := map[netip.AddrPort]bool{}
	for range times {
		_, got := s.connect(0, s.web, patiently)
		backends[got.backend] = true
	}
	return backends
}

func frontendsForwardRefuseOrDrop(s scene) {
	table := s.start(0, nil)
	s.apply(table, "web", frontend(s.web, s.pod(0, 0), s.pod(0, 1)))
	if got := s.reached(40); len(got) != 2 || !got[s.pod(0, 0)] || !got[s.pod(0, 1)] {
		s.Errorf("connections reach %v", got)
	}
	s.want(0, s.dns, result{refused: true})

	remote := frontend(s.web, s.pod(1, 0))
	remote.Route.Masquerade = datapath.FromOutside
	s.apply(table, "web", remote)
	s.want(0, s.web, result{backend: s.pod(1, 0), masqueraded: true})

	empty := frontend(s.web)
	s.apply(table, "web", empty)
	s.want(0, s.web, result{refused: true})
	empty.Route.DropIfEmpty = true
	s.apply(table, "web", empty)
	s.want(0, s.web, result{})
}

func onlyACommitChangesTheKernel(s scene) {
	table := s.start(0, nil)
	first := s.apply(table, "web", frontend(s.web, s.pod(0, 0)))
	same := s.apply(table, "web", frontend(s.web, s.pod(0, 0)))
	table.SetService(datapath.ServiceKey{Namespace: "shop", Name: "web"}, datapath.Service{})
	s.want(0, s.web, result{backend: s.pod(0, 0)})
	removed := s.commit(table)
	s.want(0, s.web, result{refused: true})
	if first != datapath.Loaded || same != datapath.Unchanged || removed != datapath.Updated {
		s.Errorf("the outcomes are %d, %d and %d", first, same, removed)
	}
}

func aRestartReplacesRulesAndKeepsFlows(s scene) {
	table := s.start(0, nil)
	s.apply(table, "web", frontend(s.web, s.pod(0, 0)))
	s.apply(table, "dns", frontend(s.dns, s.pod(0, 0)))
	table.Close()
	open := s.want(0, s.web, result{backend: s.pod(0, 0)})
	if got, err := s.kernel(0).Exclusives("test"); err != nil || !slices.Equal(got, []netip.Addr{s.virtual()}) {
		s.Errorf("the next process finds %v, %v", got, err)
	}

	table = s.start(0, nil)
	s.apply(table, "web", frontend(s.web, s.pod(0, 1)))
	s.want(0, s.web, result{backend: s.pod(0, 1)})
	s.want(0, s.dns, result{refused: true})
	s.wantStillOn(open, 0, s.pod(0, 0))

	table.RemoveExclusive(s.virtual())
	s.commit(table)
	if got, err := s.kernel(0).Exclusives("test"); err != nil || len(got) > 0 {
		s.Errorf("%v, %v is left", got, err)
	}
}

func theLowestRankAndKeyWins(s scene) {
	table := s.start(0, nil)
	s.apply(table, "b", frontend(s.web, s.pod(0, 1)))
	a := frontend(s.web, s.pod(0, 0))
	s.apply(table, "a", a)
	s.want(0, s.web, result{backend: s.pod(0, 0)})
	a.Rank = 1
	s.apply(table, "a", a)
	s.want(0, s.web, result{backend: s.pod(0, 1)})
	s.apply(table, "b")
	s.want(0, s.web, result{backend: s.pod(0, 0)})
}

func sourcesRestrictClients(s scene) {
	table, f := s.start(0, nil), frontend(s.web, s.pod(0, 0))
	admitOnly := func(ip netip.Addr) {
		f.Sources = &datapath.Sources{Prefixes: []netip.Prefix{netip.PrefixFrom(ip, ip.BitLen())}}
		s.apply(table, "web", f)
	}
	admitOnly(s.client())
	s.want(0, s.web, result{backend: s.pod(0, 0)})
	admitOnly(s.client().Next())
	s.want(0, s.web, result{})
}

func aClientStaysWithItsBackend(s scene) {
	table := s.start(0, nil)
	offer := func(backends ...netip.AddrPort) map[netip.AddrPort]bool {
		f := frontend(s.web, backends...)
		f.Route.Pool.Affinity = time.Hour
		s.apply(table, "web", f)
		return s.reached(20)
	}
	offer(s.pod(0, 1))
	if got := offer(s.pod(0, 0), s.pod(0, 1)); len(got) != 1 || !got[s.pod(0, 1)] {
		s.Errorf("after the pool grew, the client reaches %v", got)
	}
	if got := offer(s.pod(0, 0)); len(got) != 1 || !got[s.pod(0, 0)] {
		s.Errorf("after its backend left, the client reaches %v", got)
	}
}

func udpFlowsFollowServingBackends(s scene) {
	table := s.start(0, nil)
	s.apply(table, "dns", frontend(s.dns, s.pod(0, 0)))
	flow := s.want(0, s.dns, result{backend: s.pod(0, 0)})

	draining := frontend(s.dns, s.pod(0, 1))
	draining.Serving = []netip.AddrPort{s.pod(0, 0), s.pod(0, 1)}
	s.apply(table, "dns", draining)
	s.want(0, s.dns, result{backend: s.pod(0, 1)})
	s.wantStillOn(flow, 0, s.pod(0, 0))

	draining.Moving = []netip.AddrPort{s.pod(0, 0)}
	s.apply(table, "dns", draining)
	s.eventually("the flow has been moved", func() bool { return flow.send(0, briefly) == s.pod(0, 1) })

	s.apply(table, "dns", frontend(s.dns, s.pod(0, 0)))
	s.eventually("the flow has left a backend that is gone", func() bool { return flow.send(0, briefly) == s.pod(0, 0) })
}

func aMoverTakesAnotherTablesFlows(s scene) {
	table := s.start(0, nil)
	s.apply(table, "dns", frontend(s.dns, s.pod(0, 0)))
	flow := s.want(0, s.dns, result{backend: s.pod(0, 0)})
	draining := frontend(s.dns, s.pod(0, 1))
	draining.Serving = []netip.AddrPort{s.pod(0, 0), s.pod(0, 1)}
	s.apply(table, "dns", draining)

	mover := s.kernel(0).NewMover(time.Minute)
	move := func(from datapath.Address, backend netip.AddrPort) {
		must(s.T, s.on(0, func() error { return mover.Move(map[datapath.Address][]netip.AddrPort{from: {backend}}) }))
	}
	otherPort := s.dns
	otherPort.Port++
	move(otherPort, s.pod(0, 0))
	move(s.dns, s.pod(0, 1))
	s.wantStillOn(flow, 0, s.pod(0, 0))
	move(s.dns, s.pod(0, 0))
	s.wantStillOn(flow, 0, s.pod(0, 1))
}

func aFlushedTableIsLoadedAgain(s scene) {
	table := s.start(0, nil)
	s.apply(table, "web", frontend(s.web, s.pod(0, 0)))
	wasPresent := table.Present()
	s.flush(0)
	if isPresent := table.Present(); !wasPresent || isPresent {
		s.Errorf("Present was %v, and is %v", wasPresent, isPresent)
	}
	select {
	case <-table.Attention():
	case <-time.After(datapath.AuditInterval / 2):
		s.Fatal("the table asks for no attention")
	}
	if outcome := s.commit(table); outcome != datapath.Loaded {
		s.Errorf("the outcome is %d", outcome)
	}
	s.want(0, s.web, result{backend: s.pod(0, 0)})
}

// startRelay gives each node a tunnel to the others, and a table that admits them.
func (s scene) startRelay() []datapath.Table {
	var tables []datapath.Table
	for i := range nodeCount {
		var balancer datapath.Balancer
		tunnel := s.kernel(i).NewTunnel(s.node(i), 19733)
		must(s.T, s.on(i, func() (err error) { balancer, err = tunnel.Ensure(); return err }))
		table := s.start(i, &balancer)
		table.SetIngress(datapath.Ingress{Uplinks: []string{uplink, datapath.TunnelDevice}})
		for other := range nodeCount {
			table.SetPeer(fmt.Sprint(other), s.node(other))
			must(s.T, s.on(i, func() error { return tunnel.Reach(s.node(other), s.ipv6) }))
		}
		tables = append(tables, table)
	}
	return tables
}

func theRelayFindsTheRightNode(s scene) {
	tables := s.startRelay()
	// Node 0 has no pod. The weights always favour node 1, so only the welcomes steer.
	layout := relay.Layout{Address: s.virtual(), Spread: true, Carriers: []relay.Carrier{{Node: s.node(1), Weight: 1}, {Node: s.node(2)}}}
	welcome := func(one, two datapath.Welcome) {
		for i, w := range []datapath.Welcome{datapath.Unwilling, one, two} {
			frontends := []datapath.Frontend{frontend(s.web), frontend(s.dns)}
			for j, f := range frontends {
				if w != datapath.Unwilling {
					frontends[j] = frontend(f.Address, s.pod(i, 0))
				}
				frontends[j].Welcome = w
			}
			tables[i].SetExclusive(s.virtual(), layout.For(s.node(i)))
			s.apply(tables[i], "web", frontends...)
		}
	}
	welcome(datapath.Eager, datapath.Eager)
	onOne := s.want(0, s.web, result{backend: s.pod(1, 0)})
	flowOnOne := s.want(0, s.dns, result{backend: s.pod(1, 0)})

	welcome(datapath.Willing, datapath.Eager)
	onTwo := s.want(0, s.web, result{backend: s.pod(2, 0)})
	s.want(0, s.dns, result{backend: s.pod(2, 0)})
	for node := range nodeCount {
		s.wantStillOn(onOne, node, s.pod(1, 0))
		s.wantStillOn(flowOnOne, node, s.pod(1, 0))
		s.wantStillOn(onTwo, node, s.pod(2, 0))
	}

	welcome(datapath.Unwilling, datapath.Willing)
	s.want(0, s.web, result{backend: s.pod(2, 0)})
	welcome(datapath.Unwilling, datapath.Unwilling)
	s.want(0, s.web, result{refused: true})

	tables[1].SetPeer("0", netip.Addr{})
	s.commit(tables[1])
	if got := onOne.send(0, briefly); got.IsValid() {
		s.Errorf("%v answers through a node that is no peer", got)
	}
}

func flowsShowOpenConnections(s scene) {
	nodePort := datapath.Address{IP: netip.IPv4Unspecified(), Port: 30080, Protocol: datapath.TCP}
	if s.ipv6 {
		nodePort.IP = netip.IPv6Unspecified()
	}
	s.apply(s.start(0, nil), "web", frontend(s.web, s.pod(0, 0)), frontend(nodePort, s.pod(0, 1)))
	flows, isOpen := s.kernel(0).Flows(), func(c datapath.Connection) bool { return c.Open }
	countOpen := func(connections []datapath.Connection) int {
		return len(slices.DeleteFunc(connections, func(c datapath.Connection) bool { return !c.Open }))
	}
	wantSeen := func(want string) {
		s.Helper()
		s.eventually("the flows are "+want, func() bool {
			var got string
			must(s.T, s.on(0, func() error {
				busy, busyErr := flows.Busy([]netip.Addr{s.virtual()}, isOpen)
				pod, podErr := flows.FollowPod().Look(datapath.PodQuery{Addresses: []netip.Addr{s.pod(0, 0).Addr()}, Matters: isOpen})
				ports, portsErr := flows.FollowNodePorts([]uint16{nodePort.Port}).Look(isOpen)
				got = fmt.Sprintf("busy %v, pod %d, node port %d", busy[s.virtual()], countOpen(pod.Connections), countOpen(ports))
				return errors.Join(busyErr, podErr, portsErr)
			}))
			return got == want
		})
	}
	wantSeen("busy false, pod 0, node port 0")
	toAddress := s.want(0, s.web, result{backend: s.pod(0, 0)})
	wantSeen("busy true, pod 1, node port 0")
	toPort := s.want(0, datapath.Address{IP: s.node(0), Port: nodePort.Port, Protocol: datapath.TCP}, result{backend: s.pod(0, 1)})
	toAddress.close()
	wantSeen("busy false, pod 0, node port 1")
	toPort.close()
	wantSeen("busy false, pod 0, node port 0")
}

func aShieldTurnsNewConnectionsAway(s scene) {
	s.apply(s.start(0, nil), "web", frontend(s.web, s.pod(0, 0)))
	shield, pod := s.kernel(0).Shield(), []netip.Addr{s.pod(0, 0).Addr()}
	must(s.T, shield.Raise(pod, []uint16{s.web.Port + 1}, time.Hour))
	open := s.want(0, s.web, result{backend: s.pod(0, 0)})
	must(s.T, shield.Raise(pod, []uint16{s.web.Port}, time.Hour))
	s.want(0, s.web, result{})
	s.wantStillOn(open, 0, s.pod(0, 0))
	must(s.T, shield.Lower(pod))
	s.want(0, s.web, result{backend: s.pod(0, 0)})
}

func aRedirectTakesOnlyItsAddresses(s scene) {
	const port = 19737
	redirect := s.kernel(0).Redirect(port)
	for _, chosen := range []int{0, 1} {
		must(s.T, redirect.Set([]netip.Addr{s.pod(0, chosen).Addr()}))
		for _, i := range []int{0, 1} {
			if got := s.redirects(0, netip.AddrPortFrom(s.pod(0, i).Addr(), port)); got != (i == chosen) {
				s.Errorf("with pod %d chosen, pod %d is redirected: %v", chosen, i, got)
			}
		}
	}
}
