package fake

import (
	"errors"
	"fmt"
	"net/netip"
	"testing"
	"testing/synctest"
	"time"

	"github.com/evenkeel-lb/evenkeel/internal/core/relay"
	"github.com/evenkeel-lb/evenkeel/internal/datapath"
)

var (
	nodeIP, virtualIP = netip.MustParseAddr("10.0.0.1"), netip.MustParseAddr("192.0.2.1")
	oldPod, newPod    = netip.MustParseAddrPort("10.1.0.4:8080"), netip.MustParseAddrPort("10.1.0.5:8080")
)

// setUp has a table that has not been committed.
func setUp(k *Kernel, protocol datapath.Protocol, pod netip.AddrPort) (datapath.Table, Packet) {
	table := k.NewTable(datapath.Config{Table: "test"}, nil)
	f := datapath.Frontend{
		Address: datapath.Address{IP: virtualIP, Port: 80, Protocol: protocol},
		Route:   datapath.Route{Pool: &datapath.Pool{Backends: []datapath.Backend{{AddrPort: pod}}}},
		Serving: []netip.AddrPort{oldPod, newPod},
	}
	table.SetService(datapath.ServiceKey{Name: "web"}, datapath.Service{Frontends: []datapath.Frontend{f}})
	return table, Packet{Client: netip.MustParseAddrPort("198.51.100.1:40000"), To: f.Address, Interface: "eth0"}
}

func commit(t *testing.T, table datapath.Table) {
	t.Helper()
	if _, err := table.Commit(); err != nil {
		t.Fatal(err)
	}
}

func TestAWriteThatFailsChangesNothing(t *testing.T) {
	k := NewNetwork().AddNode(nodeIP)
	first := k.NewProcess()
	killed, packet := setUp(first, datapath.TCP, oldPod)
	commit(t, killed)
	first.Kill()
	killed.SetService(datapath.ServiceKey{Name: "web"}, datapath.Service{})
	if _, err := killed.Commit(); !errors.Is(err, ErrKilled) || k.Trace(packet).Backend != oldPod {
		t.Errorf("a killed process's commit gives %v, and leaves:\n%s", err, k.Rules())
	}

	next, _ := setUp(k.NewProcess(), datapath.TCP, newPod)
	k.FailWrites(errors.New)
	if _, err := next.Commit(); fmt.Sprint(err) != "commit test" || k.Trace(packet).Backend != oldPod {
		t.Errorf("a failed commit gives %v, and leaves:\n%s", err, k.Rules())
	}
	k.FailWrites(nil)
	commit(t, next)
	if got := k.Trace(packet).Backend; got != newPod {
		t.Errorf("after the retry, connections go to %v", got)
	}
}

func TestRulesAreSortedLines(t *testing.T) {
	k := NewNetwork().AddNode(nodeIP)
	table, _ := setUp(k, datapath.TCP, newPod)
	table.SetExclusive(virtualIP, &relay.Routes{First: []netip.Addr{{}, nodeIP.Next()}})
	commit(t, table)
	pods := []netip.Addr{oldPod.Addr()}
	if err := errors.Join(k.Redirect(19737).Set(pods), k.Shield().Raise(pods, []uint16{30080}, time.Hour)); err != nil {
		t.Fatal(err)
	}
	const want = `evenkeel-hold redirect 10.1.0.4:19737
evenkeel-shield 10.1.0.4 from port 30080
test 192.0.2.1 exclusive, first 10.0.0.2 here
test 192.0.2.1:80/TCP -> 10.1.0.5:8080, leaves alone 10.1.0.4:8080
`
	if got := k.Rules(); got != want {
		t.Errorf("got:\n%swant:\n%s", got, want)
	}
}

func TestThePodsNodeTracksAFlowUntilItExpires(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		network := NewNetwork()
		balancer, host := network.AddNode(nodeIP), network.AddNode(nodeIP.Next())
		host.AddPod(newPod.Addr())
		table, packet := setUp(balancer, datapath.UDP, newPod)
		commit(t, table)
		balancer.Connect(packet)
		time.Sleep(7 * time.Second)
		got, err := host.Flows().FollowPod().Look(datapath.PodQuery{Addresses: []netip.Addr{newPod.Addr()}})
		if err != nil || len(got.Connections) != 1 || got.Connections[0].Quiet != 7*time.Second {
			t.Errorf("got %+v, %v", got, err)
		}
		time.Sleep(udpTimeout)
		if left := append(balancer.Tracked(), host.Tracked()...); len(left) > 0 {
			t.Errorf("%+v is left", left)
		}
	})
}
