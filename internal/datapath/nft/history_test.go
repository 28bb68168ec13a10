//go:build privileged

package nft

import (
	"encoding/binary"
	"fmt"
	"log/slog"
	"math"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"pgregory.net/rapid"

	"github.com/evenkeel-lb/evenkeel/internal/core/relay"
	"github.com/evenkeel-lb/evenkeel/internal/datapath"
	"github.com/evenkeel-lb/evenkeel/test/netns"
)

// drawService picks from few addresses, so that Services often want the same ones.
func drawService(t *rapid.T) datapath.Service {
	var s datapath.Service
	pools := map[string]*datapath.Pool{}
	route := func(f family) datapath.Route {
		name := fmt.Sprint(f, rapid.IntRange(0, 1).Draw(t, "pool"))
		if pools[name] == nil {
			pools[name] = &datapath.Pool{Name: name, Affinity: time.Duration(rapid.IntRange(0, 2).Draw(t, "affinity")) * time.Hour}
			for _, host := range rapid.SliceOfN(rapid.IntRange(1, 12), 0, 10).Draw(t, "backends") {
				pools[name].Backends = append(pools[name].Backends, datapath.Backend{AddrPort: netip.AddrPortFrom(f.ip(2, host), 80), Local: host%2 == 0})
			}
		}
		return datapath.Route{Pool: pools[name], Masquerade: datapath.Origins(rapid.IntRange(0, 7).Draw(t, "masquerade")), DropIfEmpty: rapid.Bool().Draw(t, "drop")}
	}
	lists := []*datapath.Sources{nil, {Name: "one"}, {Name: "other"}}
	for _, list := range lists[1:] {
		for _, bits := range rapid.SliceOfN(rapid.IntRange(0, 32), 0, 4).Draw(t, "sources") {
			list.Prefixes = append(list.Prefixes, netip.PrefixFrom(rapid.SampledFrom(families[:]).Draw(t, "family").ip(bits%3, 1), bits))
		}
	}
	for range rapid.IntRange(0, 4).Draw(t, "frontends") {
		f := rapid.SampledFrom(families[:]).Draw(t, "family")
		frontend := datapath.Frontend{
			Address: datapath.Address{
				IP:       rapid.SampledFrom([]netip.Addr{f.unspecified(), f.ip(9, 1), f.ip(9, 2)}).Draw(t, "ip"),
				Protocol: rapid.SampledFrom([]datapath.Protocol{datapath.TCP, datapath.UDP, datapath.SCTP}).Draw(t, "protocol"), Port: 80,
			},
			Rank: uint8(rapid.IntRange(0, 1).Draw(t, "rank")), Route: route(f),
		}
		if rapid.Bool().Draw(t, "inside") {
			frontend.Inside = route(f)
		}
		frontend.Sources = rapid.SampledFrom(lists).Draw(t, "list")
		if !frontend.IsNodePort() && rapid.Bool().Draw(t, "exclusive") {
			s.Exclusive = append(s.Exclusive, frontend.IP)
		}
		s.Frontends = append(s.Frontends, frontend)
	}
	return s
}

// setting is one call of a Set method.
type setting func(*Table)

// drawSetting also says what the setting replaces.
func drawSetting(t *rapid.T) (string, setting) {
	name := rapid.SampledFrom([]string{"a", "b", "c"}).Draw(t, "name")
	ip := rapid.SampledFrom(families[:]).Draw(t, "family").ip(9, rapid.IntRange(1, 2).Draw(t, "host"))
	nodes := rapid.SampledFrom([]netip.Addr{{}, ipv4.ip(3, 1), ipv4.ip(3, 2)})
	switch rapid.IntRange(0, 9).Draw(t, "kind") {
	case 0:
		var routes *relay.Routes
		if node := nodes.Draw(t, "first"); node.IsValid() {
			routes = &relay.Routes{ByClient: rapid.Bool().Draw(t, "by client"), First: []netip.Addr{node}}
		}
		return ip.String(), func(table *Table) { table.SetExclusive(ip, routes) }
	case 1:
		return ip.String(), func(table *Table) { table.RemoveExclusive(ip) }
	case 2:
		peer := nodes.Draw(t, "peer")
		return "peer " + name, func(table *Table) { table.SetPeer(name, peer) }
	case 3:
		ingress := datapath.Ingress{Uplinks: []string{name}, Peers: []netip.Addr{ipv4.ip(3, 1), ip}}
		return "ingress", func(table *Table) { table.SetIngress(ingress) }
	}
	service := drawService(t)
	return "service " + name, func(table *Table) { table.SetService(keyOf(name), service) }
}

// dump reads a table back. Which slot a backend has depends on history and
// means nothing, so slots and backends are listed apart.
func dump(t *rapid.T, netNS int) []string {
	k, err := dialKernel("test", netNS)
	if err != nil {
		t.Fatal(err)
	}
	defer k.close()
	var lines []string
	for _, f := range families {
		chains, sets, err := k.existing(f)
		rules, countErr := k.countRules(f)
		if err != nil || countErr != nil {
			t.Fatal(err, countErr)
		}
		lines = append(lines, fmt.Sprint(f, " rules ", rules))
		for _, c := range chains {
			lines = append(lines, fmt.Sprint(f, " chain ", c.Name))
		}
		for _, set := range sets {
			elements, err := k.conn.GetSetElements(set)
			if err != nil {
				t.Fatal(err)
			}
			for _, e := range elements {
				if set.Name == setBackends {
					lines = append(lines, fmt.Sprintf("%d pool %x slot %d", f, e.Key[:4], binary.NativeEndian.Uint32(e.Key[4:])))
					e.Key = e.Key[:4]
				}
				lines = append(lines, fmt.Sprintf("%d %s %x-%x: %x", f, set.Name, e.Key, e.KeyEnd, e.Val))
			}
		}
	}
	slices.Sort(lines)
	return lines
}

func TestAnyHistoryLeavesTheKernelAsOneLoadDoes(t *testing.T) {
	stepwise, atOnce := netns.New(t), netns.New(t)
	start := func(in *netns.Namespace, wanted map[string]setting) *Table {
		table := NewTable(datapath.Config{Table: "test", Priority: -110, Balancer: &datapath.Balancer{}}, in.Fd(), slog.New(slog.DiscardHandler))
		for _, set := range wanted {
			set(table)
		}
		return table
	}
	rapid.Check(t, func(t *rapid.T) {
		commit := func(table *Table) {
			if _, err := table.Commit(); err != nil {
				t.Fatal(err)
			}
		}
		wanted := map[string]setting{}
		table := start(stepwise, wanted)
		defer func() { table.Close() }()
		commit(table)
		for range rapid.IntRange(1, 12).Draw(t, "steps") {
			what, set := drawSetting(t)
			wanted[what] = set
			set(table)
			table.batchSize = rapid.SampledFrom([]int{3, slotsPerBatch}).Draw(t, "batch size")
			switch rapid.SampledFrom([]string{"commit", "commit", "commit", "commit", "commit", "wait", "wait", "fail", "restart"}).Draw(t, "then") {
			case "commit":
				commit(table)
			case "fail":
				if table.kernel != nil {
					table.kernel.socket.Close()
					// It succeeds if there is nothing to write.
					if _, err := table.Commit(); err == nil {
						table.Close()
					}
				}
			case "restart":
				table.Close()
				table = start(stepwise, wanted)
			}
		}
		commit(table)

		fresh := start(atOnce, wanted)
		defer fresh.Close()
		commit(fresh)
		if diff := cmp.Diff(dump(t, atOnce.Fd()), dump(t, stepwise.Fd())); diff != "" {
			t.Fatalf("-one load +history:\n%s", diff)
		}
	})
}

func TestALargeTableLoadsAndChanges(t *testing.T) {
	n := newNetwork(t, ipv4)
	big := n.frontend(datapath.TCP)
	big.Port, big.Route.Pool = 81, poolOf("big", datapath.MaxBackends+10)
	n.apply(big, n.frontend(datapath.TCP, 0))
	n.ask(n.client, anySource, n.address(datapath.TCP))

	big.Route.Pool = &datapath.Pool{Name: "big", Backends: []datapath.Backend{n.backend(2)}}
	n.apply(big)
	if got := n.ask(n.client, anySource, big.Address); got.server != n.backend(2).Addr() {
		t.Errorf("got %v", got)
	}
}

// The kernel's memory goes with the size of a transaction, which a small buffer bounds.
func TestALargePoolComesAndGoesInSmallTransactions(t *testing.T) {
	for _, batchSize := range []int{slotsPerBatch, math.MaxInt} {
		n := newNetwork(t, ipv4)
		small := n.frontend(datapath.TCP, 0)
		n.apply(small)
		n.table.batchSize = batchSize
		n.limitWrites(100_000)

		large := small
		large.Route.Pool = poolOf(small.Route.Pool.Name, datapath.MaxBackends)
		n.apply(large)
		if refused, want := n.table.Refused(keyOf("service")), batchSize == math.MaxInt; refused != want {
			t.Fatalf("in batches of %d: refused is %v", batchSize, refused)
		}
		n.apply(n.frontend(datapath.TCP, 1))
		if got := n.ask(n.client, anySource, small.Address); got.server != n.backend(1).Addr() {
			t.Errorf("in batches of %d: the connection goes to %v", batchSize, got.server)
		}
		if left := n.table.noted(ipv4, setBackends); len(left) != 1 {
			t.Errorf("in batches of %d: %d slots are left", batchSize, len(left))
		}
	}
}

func TestARefusedChangeLeavesNoneOfItsBatchesBehind(t *testing.T) {
	n := newNetwork(t, ipv4)
	n.apply(n.frontend(datapath.TCP, 0))
	n.limitWrites(100_000)
	large := n.restricted(1, only(append(n.family.strangers(20_000), n.host(10))...))[0]
	large.Route.Pool = poolOf(large.Route.Pool.Name, 3*slotsPerBatch)
	n.apply(large)
	if left := n.table.noted(ipv4, setBackends); !n.table.Refused(keyOf("service")) || len(left) != 1 {
		t.Errorf("refused is %v, and %d slots are left", n.table.Refused(keyOf("service")), len(left))
	}
}

func TestALimitedSocketRefusesAPoolThatItCouldNotLoadAgain(t *testing.T) {
	n := newNetwork(t, ipv4)
	f := n.frontend(datapath.TCP, 0)
	n.apply(f)
	n.limitWrites(100_000)
	n.table.kernel.limit = 200_000
	f.Route.Pool = poolOf(f.Route.Pool.Name, datapath.MaxBackends)
	n.apply(f)
	if !n.table.Refused(keyOf("service")) {
		t.Error("the pool was written")
	}
}

func TestAChangeThatTookEffectIsNotSetAside(t *testing.T) {
	n := newNetwork(t, ipv4)
	f := n.frontend(datapath.TCP)
	f.Route.Pool = poolOf("web", 4096)
	n.apply(f)

	// There is room for the change itself, but not for deleting the slots that it leaves.
	n.limitWrites(10_000)
	f.Route.Pool = poolOf("web", 1024)
	n.table.SetService(keyOf("service"), datapath.Service{Frontends: []datapath.Frontend{f}})
	if _, err := n.table.Commit(); !isTooLarge(err) || n.table.Refused(keyOf("service")) {
		t.Fatalf("got error %v, and refused is %v", err, n.table.Refused(keyOf("service")))
	}
	_, err := n.table.Commit()
	must(t, err)
	if left := n.table.noted(ipv4, setBackends); len(left) != 1024 {
		t.Errorf("%d slots are left", len(left))
	}
}
