//go:build privileged

package nft

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/evenkeel-lb/evenkeel/internal/datapath"
	"github.com/evenkeel-lb/evenkeel/internal/datapath/conntrack"
	"github.com/evenkeel-lb/evenkeel/test/netns"
)

// slowBackend echoes each datagram after a delay, so that some are always in flight.
type slowBackend struct {
	datapath.Backend
	asked    atomic.Int64
	withheld chan func()
}

// withholdAnswer keeps the next query in flight, however the machine schedules the others, until answer is called.
func (b *slowBackend) withholdAnswer(t testing.TB) (answer func()) {
	select {
	case answer = <-b.withheld:
	case <-time.After(10 * time.Second):
		t.Fatalf("%v gets no query", b.AddrPort)
	}
	return answer
}

func newSlowBackend(t testing.TB, in *netns.Namespace, ip netip.Addr, delay time.Duration) *slowBackend {
	b := &slowBackend{Backend: datapath.Backend{AddrPort: netip.AddrPortFrom(ip, 5353)}, withheld: make(chan func())}
	socket, err := in.ListenPacket("udp", b.String())
	must(t, err)
	t.Cleanup(func() { socket.Close() })
	go func() {
		for {
			query := make([]byte, 8)
			size, from, err := socket.ReadFrom(query)
			if err != nil {
				return
			}
			b.asked.Add(1)
			answer := func() { _, _ = socket.WriteTo(query[:size], from) }
			select {
			case b.withheld <- answer:
			default:
				time.AfterFunc(delay, answer)
			}
		}
	}()
	return b
}

// steadyFlows each keep a few queries in flight, so a slow machine overflows no buffer.
type steadyFlows struct {
	sent, answered atomic.Int64
	stopped        atomic.Bool
	running        sync.WaitGroup
}

func (n *network) steadyFlows(from *netns.Namespace, count int) *steadyFlows {
	const inFlight = 8
	s := &steadyFlows{}
	for range count {
		// A connected socket takes answers from the frontend's address only.
		conn, err := dial(from, anySource, n.address(datapath.UDP), time.Second)
		must(n.t, err)
		n.t.Cleanup(func() { conn.Close() })
		ask := func() bool {
			_, err := conn.Write(binary.BigEndian.AppendUint64(nil, uint64(s.sent.Add(1))))
			return err == nil
		}
		s.running.Go(func() {
			for open, window := 0, 1; open > 0 || !s.stopped.Load(); window = inFlight {
				for ; open < window && !s.stopped.Load() && ask(); open++ {
				}
				_ = conn.SetReadDeadline(time.Now().Add(3 * time.Second))
				if _, err := conn.Read(make([]byte, 8)); err != nil {
					return
				}
				s.answered.Add(1)
				open--
			}
		})
	}
	return s
}

func (s *steadyFlows) stop() (lost int64) {
	s.stopped.Store(true)
	s.running.Wait()
	return s.sent.Load() - s.answered.Load()
}

// liveFlows counts the entries that take datagrams to a backend.
func (n *network) liveFlows(to datapath.Backend) (count int) {
	flows, err := conntrack.Open(n.router.Fd()).List(conntrack.Query{IPv6: n.family == ipv6, Server: to.Addr()})
	must(n.t, err)
	for _, f := range flows {
		if !f.Retired && f.Translated() {
			count++
		}
	}
	return count
}

// bounce passes busy flows from backend to backend, and counts the queries that got no answer.
func (n *network) bounce(from *netns.Namespace, backends []*slowBackend, masquerade datapath.Origins, move bool) (lost int64) {
	const flows = 8
	n.restart(datapath.Config{UDPIdle: 5 * time.Second})
	n.nft("add table inet other; add chain inet other forward { type filter hook forward priority 0; }; add rule inet other forward ct state invalid,untracked drop")
	var load *steadyFlows
	for i, next := range backends {
		f := datapath.Frontend{Address: n.address(datapath.UDP), Route: datapath.Route{Pool: &datapath.Pool{Backends: []datapath.Backend{next.Backend}}, Masquerade: masquerade}}
		if i > 0 && move {
			f.Moving = []netip.AddrPort{backends[i-1].AddrPort}
		}
		f.Serving = append(f.Serving, f.Moving...)
		f.Serving = append(f.Serving, next.AddrPort)
		if i == 0 {
			n.apply(f)
			load = n.steadyFlows(from, flows)
		} else {
			answer := backends[i-1].withholdAnswer(n.t)
			n.apply(f)
			eventually(n.t, "the flows have left", func() bool { return n.liveFlows(backends[i-1].Backend) == 0 })
			answer()
		}
		if i > 0 && !move {
			break
		}
		eventually(n.t, "the flows are busy on the next backend", func() bool { return n.liveFlows(next.Backend) == flows && next.asked.Load() > 2000 })
	}
	lost = load.stop()
	n.t.Logf("%d of %d queries were lost", lost, load.sent.Load())
	return lost
}

func (n *network) slowBackends(delay time.Duration) (backends []*slowBackend) {
	for i := range backendCount {
		backends = append(backends, newSlowBackend(n.t, n.pods, n.backend(i).Addr(), delay))
	}
	return backends
}

func TestABusyFlowMovesWithoutLoss(t *testing.T) {
	for _, masquerade := range []datapath.Origins{0, datapath.FromAnywhere} {
		// Quick answers meet the move itself, and slow ones come after it.
		for _, delay := range []time.Duration{0, 10 * time.Millisecond} {
			t.Run(fmt.Sprintf("masquerade %b, delay %v", masquerade, delay), func(t *testing.T) {
				eachFamily(t, func(t *testing.T, n *network) {
					if lost := n.bounce(n.client, n.slowBackends(delay), masquerade, true); lost != 0 {
						t.Errorf("%d queries were lost", lost)
					}
				})
			})
		}
	}
}

func TestAFlowMovesBetweenTheHostAndPods(t *testing.T) {
	for _, client := range []string{"outside", "the host"} {
		t.Run(client, func(t *testing.T) {
			eachFamily(t, func(t *testing.T, n *network) {
				from := map[string]*netns.Namespace{"outside": n.client, "the host": n.router}[client]
				backends := []*slowBackend{newSlowBackend(t, n.router, n.family.ip(2, 1), 5*time.Millisecond), n.slowBackends(0)[0]}
				if lost := n.bounce(from, backends, datapath.FromAnywhere, true); lost != 0 {
					t.Errorf("%d queries were lost", lost)
				}
			})
		})
	}
}

func TestDeletingABusyFlowLosesItsReplies(t *testing.T) {
	n := newNetwork(t, ipv4)
	if n.bounce(n.client, n.slowBackends(10*time.Millisecond), 0, false) == 0 {
		t.Error("no query was lost")
	}
}

// lostToANewProcess counts the queries that a busy flow loses when a new process does not know its backend.
func (n *network) lostToANewProcess(movesInherited bool) int64 {
	backends := n.slowBackends(10 * time.Millisecond)
	serveFrom := func(b *slowBackend) {
		n.apply(datapath.Frontend{
			Address: n.address(datapath.UDP), Route: datapath.Route{Pool: &datapath.Pool{Backends: []datapath.Backend{b.Backend}}},
			Serving: []netip.AddrPort{b.AddrPort}, MovesInherited: movesInherited,
		})
	}
	serveFrom(backends[0])
	load := n.steadyFlows(n.client, 1)
	// Until its first answer, a flow has only one query in flight.
	eventually(n.t, "the flow is busy", func() bool { return load.answered.Load() > 0 })
	answer := backends[0].withholdAnswer(n.t)

	n.restart(datapath.Config{})
	serveFrom(backends[1])
	eventually(n.t, "the flow has left", func() bool { return n.liveFlows(backends[0].Backend) == 0 })
	answer()
	return load.stop()
}

func TestANewProcessMovesTheFlowsOfABackendThatItDoesNotKnow(t *testing.T) {
	eachFamily(t, func(t *testing.T, n *network) {
		if lost := n.lostToANewProcess(true); lost != 0 {
			t.Errorf("%d queries were lost", lost)
		}
	})
}

func TestANewProcessThatMayNotMoveFlowsLosesTheirReplies(t *testing.T) {
	if lost := newNetwork(t, ipv4).lostToANewProcess(false); lost == 0 {
		t.Error("no query was lost")
	}
}

func TestAMoveLeavesOnlyEntriesThatLookIdleAndSoonEnd(t *testing.T) {
	n := newNetwork(t, ipv4)
	n.restart(datapath.Config{UDPIdle: 5 * time.Second})
	old := datapath.Backend{AddrPort: netip.AddrPortFrom(n.backend(0).Addr(), 5353)}
	server, err := n.pods.ListenPacket("udp", old.String())
	must(t, err)
	defer server.Close()
	f := datapath.Frontend{Address: n.address(datapath.UDP), Route: datapath.Route{Pool: &datapath.Pool{Backends: []datapath.Backend{old}}}, Serving: []netip.AddrPort{old.AddrPort}}
	n.apply(f)
	conn, err := dial(n.client, anySource, n.address(datapath.UDP), time.Second)
	must(t, err)
	defer conn.Close()
	_, err = conn.Write([]byte("?"))
	must(t, err)
	var asker net.Addr
	_, asker, err = server.ReadFrom(make([]byte, 1))
	must(t, err)

	next := n.frontend(datapath.UDP, 1)
	next.Serving, next.Moving = append(f.Serving, next.Serving...), f.Serving
	n.apply(next)
	eventually(t, "the move is over", func() bool { return n.liveFlows(old) == 0 && !strings.Contains(n.nft("list", "tables"), detourSuffix) })
	if got, err := exchange(conn, 5*time.Second); got.server != n.backend(1).Addr() {
		t.Fatalf("the next datagram reached %v: %v", got.server, err)
	}
	_, err = server.WriteTo([]byte("late"), asker)
	must(t, err)
	_, err = conn.Read(make([]byte, 8))
	must(t, err)
	flows, err := conntrack.Open(n.router.Fd()).List(conntrack.Query{Server: old.Addr()})
	must(t, err)
	for _, flow := range flows {
		if !flow.Retired || flow.Expires > datapath.LateReplies {
			t.Errorf("after a late reply, conntrack has %+v", flow)
		}
	}
}

func TestMoreFlowsMoveThanOneDetourTakes(t *testing.T) {
	const count = 5 * flowsPerDetour
	n := newNetwork(t, ipv4)
	n.restart(datapath.Config{UDPIdle: time.Minute})
	n.apply(n.frontend(datapath.UDP, 0))
	for i := range count {
		conn, err := n.client.DialFrom(t.Context(), netip.AddrPortFrom(n.family.ip(1, 10), uint16(10000+i)), "udp", netip.AddrPortFrom(n.address(datapath.UDP).IP, 80).String())
		must(t, err)
		_, err = exchange(conn, 5*time.Second)
		must(t, errors.Join(err, conn.Close()))
	}
	table, query := conntrack.Open(n.router.Fd()), conntrack.Query{Server: n.backend(0).Addr()}
	flows, err := table.List(query)
	if err != nil || len(flows) != count {
		t.Fatalf("there are %d flows: %v", len(flows), err)
	}
	start := time.Now()
	must(t, n.table.expirer.mover.move(ipv4, flows))
	t.Logf("%d flows moved in %v", count, time.Since(start))
	if left := n.liveFlows(n.backend(0)); left != 0 {
		t.Errorf("%d flows are left", left)
	}
}
